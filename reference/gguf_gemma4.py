"""Restates a GGUF file of Gemma 4 as transformers would have it."""

from typing import Any

import torch
from torch import Tensor

from gguf_blocks import layers_with, require_plain_routing
from gguf_file import GgufFile
from gguf_rope import rope_of


def settings(file: GgufFile, usual: dict[str, Any]) -> dict[str, Any]:
    widths = file.by_layer("feed_forward_length")
    tables = [it for it in file.tensors if it.name == "per_layer_token_embd.weight"]
    own = attention_of(file, usual) | {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": file.setting("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": int(tables[0].shape[1]) if tables else usual["vocab_size"],
        "final_logit_softcapping": file.setting("final_logit_softcapping", 30.0) or None,
    }
    if not layers_with(file, "ffn_gate_inp.weight"):
        return own
    require_plain_routing(file)
    return own | {
        "enable_moe_block": True,
        "num_experts": file.setting("expert_count"),
        "top_k_experts": file.setting("expert_used_count"),
        "moe_intermediate_size": file.columns("ffn_down_exps.weight"),
    }


def attention_of(file: GgufFile, usual: dict[str, Any]) -> dict[str, Any]:
    """The usual keys describe the layers without a window. Their RoPE's divisors are a tensor."""
    slides = file.by_layer("attention.sliding_window_pattern")
    kv_heads = file.by_layer("attention.head_count_kv", usual["num_attention_heads"])
    head_dim = file.setting("attention.key_length_swa")
    full = [layer for layer, it in enumerate(slides) if not it]
    file.require(not slides[-1], "a last layer that has no window")
    file.require(file.setting("attention.scale", 0) in (0, 1), "an attention scale of 1")
    file.require(
        file.setting("rope.dimension_count_swa", head_dim) == head_dim, "whole heads turned"
    )
    local = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base_swa", 0) or 1e4}
    return {
        "layer_types": ["sliding_attention" if it else "full_attention" for it in slides],
        "sliding_window": file.setting("attention.sliding_window"),
        "head_dim": head_dim,
        "num_key_value_heads": kv_heads[slides.index(True) if any(slides) else 0],
        "per_layer_config": {
            layer: {"head_dim": usual["head_dim"], "num_key_value_heads": kv_heads[layer]}
            for layer in full
        },
        "attention_k_eq_v": full[0] not in layers_with(file, "attn_v.weight"),
        "num_kv_shared_layers": file.setting("attention.shared_kv_layers", 0),
        "rope_parameters": {
            "full_attention": rope_of(file, usual["head_dim"]),
            "sliding_attention": local,
        },
    }


def restate(file: GgufFile, layer: dict[str, Tensor]) -> None:
    layer.setdefault("layer_output_scale.weight", torch.ones(1))
    if "ffn_gate_inp.weight" in layer:
        layer.setdefault("ffn_down_exps.scale", torch.ones(file.setting("expert_count")))
