"""Restates a GGUF file of DeepSeek V2, V3 or V4 as transformers would have it."""

import math
from typing import Any

import torch
from torch import Tensor

from gguf_blocks import layers_with, routing_of
from gguf_file import GgufFile
from gguf_rope import require_usual_scale, rope_of, with_amplitude, yarn_gain

SOFTMAX, SIGMOID, ROOT_OF_SOFTPLUS = 1, 2, 4
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"


def second(file: GgufFile, usual: dict[str, Any]) -> dict[str, Any]:
    """V2 and V3. In the newer form, the usual keys describe the latent, and not the heads."""
    keys, values = (
        file.setting(f"attention.{it}_length_mla", 0) or file.setting(f"attention.{it}_length")
        for it in ["key", "value"]
    )
    turned = file.setting("rope.dimension_count")
    gating = file.setting("expert_gating_func", 0) or SOFTMAX
    has_neighbours = bool(file.setting("rope.neighbours", True))
    has_experts = bool(layers_with(file, "ffn_gate_inp.weight"))
    is_third = gating == SIGMOID or not has_experts
    file.require(gating in (SOFTMAX, SIGMOID), "a softmax or a sigmoid in its router")
    file.require(is_third or has_neighbours, "RoPE on neighbours if its router has a softmax")
    file.require(not file.setting("attention.temperature_scale", 0), "no temperature")
    own = {
        "model_type": "deepseek_v3" if is_third else "deepseek_v2",
        "num_key_value_heads": usual["num_attention_heads"],
        "q_lora_rank": file.columns("attn_q_b.weight") or None,
        "kv_lora_rank": file.setting("attention.kv_lora_rank"),
        "head_dim": turned,
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": keys - turned,
        "v_head_dim": values,
        "rope_interleave": has_neighbours,
        "rope_parameters": latent_rope(file, turned, keys),
        "first_k_dense_replace": len(layers_with(file, "ffn_down.weight")),
    }
    if not has_experts:
        return own
    routing = routing_of(file, False)
    file.require(
        is_third or not routing["norm_topk_prob"], "a softmax that is not normalized again"
    )
    shared = file.columns("ffn_down_shexp.weight") // routing["moe_intermediate_size"]
    method = "group_limited_greedy" if routing["n_group"] > 1 else "greedy"
    return own | routing | {"n_shared_experts": shared, "topk_method": method}


def latent_rope(file: GgufFile, turned: int, keys: int) -> dict[str, Any]:
    """transformers multiplies the attention's scale by the square of `mscale_all_dim`'s gain."""
    rope = rope_of(file, turned)
    factor = rope.get("factor", 1)
    if factor <= 1:
        require_usual_scale(file, keys)
        return with_amplitude(file, rope, 1.0)
    multiplier = file.setting("rope.scaling.yarn_log_multiplier", 0) / 0.1
    rope = with_amplitude(file, rope, 1.0 if multiplier else yarn_gain(factor))
    if scale := file.setting("attention.scale", 0):
        multiplier = (math.sqrt(scale * math.sqrt(keys)) - 1) / (yarn_gain(factor) - 1)
    return rope | {"mscale_all_dim": multiplier}


def restate_second(file: GgufFile, layer: dict[str, Tensor]) -> None:
    to_keys, to_values = (layer.pop(f"attn_{it}_b.weight", None) for it in "kv")
    if to_keys is not None and to_values is not None and "attn_kv_b.weight" not in layer:
        heads, rank = file.heads()[0], file.setting("attention.kv_lora_rank")
        parts = [to_keys.view(heads, rank, -1).mT, to_values.view(heads, -1, rank)]
        layer["attn_kv_b.weight"] = torch.cat(parts, 1).flatten(0, 1)
    if (router := layer.get("ffn_gate_inp.weight")) is None:
        return
    if file.setting("expert_gating_func", 0) == SIGMOID:
        layer.setdefault("exp_probs_b.bias", torch.zeros(len(router)))
    # transformers always has a shared expert, which may be of no width.
    for kind, empty in [("gate", router[:0]), ("up", router[:0]), ("down", router[:0].T)]:
        layer.setdefault(f"ffn_{kind}_shexp.weight", empty)


def fourth(file: GgufFile, usual: dict[str, Any]) -> dict[str, Any]:
    routing = routing_of(file, True)
    scores = {SIGMOID: "sigmoid", ROOT_OF_SOFTPLUS: "sqrtsoftplus"}
    gating = file.setting("expert_gating_func", ROOT_OF_SOFTPLUS)
    limits = file.by_layer("swiglu_clamp_exp")
    limits += file.by_layer("swiglu_clamp_shexp", limits)
    file.require(gating in scores, "a sigmoid or the root of a softplus in its router")
    file.require(routing["norm_topk_prob"], "experts' weights that sum to 1")
    file.require(routing["n_group"] == 1, "one group of experts")
    file.require(len(set(limits)) == 1, "one swiglu_clamp for all layers and experts")
    require_usual_scale(file, usual["head_dim"])
    own = {
        # transformers takes this for another name of the experts' width.
        "intermediate_size": routing["moe_intermediate_size"],
        "scoring_func": scores[gating],
        "swiglu_limit": limits[0] or math.inf,
        "num_hash_layers": file.setting("hash_layer_count", 0),
        "hc_mult": file.setting("hyper_connection.count"),
        "hc_sinkhorn_iters": file.setting("hyper_connection.sinkhorn_iterations"),
        "hc_eps": file.setting("hyper_connection.epsilon"),
    }
    return routing | own | compressed_attention(file, usual["head_dim"])


def compressed_attention(file: GgufFile, head_dim: int) -> dict[str, Any]:
    ratios = file.by_layer("attention.compress_ratios")
    indexed = file.by_layer("attention.indexer.layers", [it == 4 for it in ratios])
    kinds = [
        SPARSE if has_indexer else HEAVY if ratio else "sliding_attention"
        for ratio, has_indexer in zip(ratios, indexed, strict=True)
    ]
    rates = {kind: ratio for kind, ratio in zip(kinds, ratios, strict=True) if ratio}
    file.require([rates.get(it, 0) for it in kinds] == ratios, "one ratio for each kind of layer")
    rope = {"partial_rotary_factor": 1.0} | with_amplitude(file, rope_of(file, head_dim), 1.0)
    plain = {key: rope[key] for key in ["rope_theta", "partial_rotary_factor"]}
    compressed = rope | {"rope_theta": file.setting("attention.compress_rope_freq_base")}
    keys = {
        "q_lora_rank": "q_lora_rank",
        "sliding_window": "sliding_window",
        "o_groups": "output_group_count",
        "o_lora_rank": "output_lora_rank",
        "index_n_heads": "indexer.head_count",
        "index_head_dim": "indexer.key_length",
        "index_topk": "indexer.top_k",
    }
    return {ours: file.setting(f"attention.{key}") for ours, key in keys.items()} | {
        "layer_types": kinds,
        "compress_rates": {SPARSE: 4, HEAVY: 128} | rates,
        "partial_rotary_factor": rope["partial_rotary_factor"],
        "rope_parameters": {"main": plain | {"rope_type": "default"}, "compress": compressed},
    }


def restate_fourth(_: GgufFile, layer: dict[str, Tensor]) -> None:
    if (name := "ffn_gate_tid2eid.weight") in layer:
        layer[name] = layer[name].long()
