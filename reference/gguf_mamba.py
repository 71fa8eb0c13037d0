"""Restates a GGUF file of Mamba-2, Granite, Nemotron-H or Mamba-3 as transformers would have it."""

import math
from typing import Any

from torch import Tensor

from gguf_blocks import layers_with, require_plain_routing, routing_of
from gguf_file import EPSILON, GgufFile
from gguf_rope import require_usual_scale, rope_of


def mixer_of(file: GgufFile, *keys: str) -> dict[str, Any]:
    """Under the family's keys for the heads, their size, the groups, the state and the kernel."""
    heads = file.setting("ssm.time_step_rank")
    sizes = [heads, file.setting("ssm.inner_size") // heads]
    sizes += [file.setting(f"ssm.{it}") for it in ["group_count", "state_size", "conv_kernel"]]
    limit = [file.setting("ssm.time_step_min", 0.0), file.setting("ssm.time_step_max", math.inf)]
    return dict(zip(keys, sizes, strict=True)) | {"time_step_limit": limit}


def expansion_of(file: GgufFile) -> int:
    expansion, rest = divmod(file.setting("ssm.inner_size"), file.setting("embedding_length"))
    file.require(not rest, "an ssm.inner_size that is a multiple of embedding_length")
    return int(expansion)


def latent_experts_of(file: GgufFile) -> dict[str, Any]:
    routing = routing_of(file, False)
    return routing | {
        "moe_shared_expert_intermediate_size": file.columns("ffn_down_shexp.weight"),
        "moe_latent_size": file.columns("ffn_latent_up.weight") or None,
    }


def second(file: GgufFile) -> dict[str, Any]:
    mixer = mixer_of(file, "num_heads", "head_dim", "n_groups", "state_size", "conv_kernel")
    return mixer | {"expand": expansion_of(file), "layer_norm_epsilon": file.setting(EPSILON)}


def granite(file: GgufFile, usual: dict[str, Any]) -> dict[str, Any]:
    kv_heads = file.by_layer("attention.head_count_kv", usual["num_attention_heads"])
    has_experts = bool(layers_with(file, "ffn_gate_inp.weight"))
    has_rope = file.setting("rope.scaling.finetuned", True)
    shared = "ffn_down_shexp.weight" if has_experts else "ffn_down.weight"
    own = {
        "layer_types": ["full_attention" if it else "linear_attention" for it in kv_heads],
        "position_embedding_type": "rope" if has_rope else "nope",
        "attention_multiplier": file.setting("attention.scale", 0) or usual["head_dim"] ** -0.5,
        "embedding_multiplier": file.setting("embedding_scale", 0) or 1.0,
        "residual_multiplier": file.setting("residual_scale", 0) or 1.0,
        "logits_scaling": file.setting("logit_scale", 0) or 1.0,
        "num_local_experts": file.setting("expert_count") if has_experts else 0,
        "num_experts_per_tok": file.setting("expert_used_count") if has_experts else 0,
        "shared_intermediate_size": file.columns(shared),
        # transformers checks this even where no layer needs it.
        "mamba_n_heads": 1,
    }
    if has_rope:
        own["rope_parameters"] = rope_of(file, usual["head_dim"])
    if has_experts:
        require_plain_routing(file)
    if all(kv_heads):
        return own
    keys = [f"mamba_{it}" for it in ["n_heads", "d_head", "n_groups", "d_state", "d_conv"]]
    return own | mixer_of(file, *keys) | {"mamba_expand": expansion_of(file)}


def restate_granite(file: GgufFile, layer: dict[str, Tensor]) -> None:
    """transformers' hybrid always has a shared expert, which may be of no width."""
    router = layer.get("ffn_gate_inp.weight")
    if router is not None and file.layout.name == "granitehybrid":
        layer.setdefault("ffn_up_shexp.weight", router[:0])
        layer.setdefault("ffn_down_shexp.weight", router[:0].T)


def nemotron(file: GgufFile, usual: dict[str, Any]) -> dict[str, Any]:
    require_usual_scale(file, usual["head_dim"])
    tensors = {"M": "ssm_a", "*": "attn_output.weight", "E": "ffn_gate_inp.weight"}
    kinds = {layer: kind for kind, name in tensors.items() for layer in layers_with(file, name)}
    pattern = "".join(kinds.get(layer, "-") for layer in range(usual["num_hidden_layers"]))
    own = {
        "hybrid_override_pattern": pattern,
        "layer_norm_epsilon": usual["rms_norm_eps"],
        "intermediate_size": file.columns("ffn_down.weight") or 1,
    }
    if "M" in pattern:
        keys = ["mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"]
        own |= mixer_of(file, *keys)
    return own | (latent_experts_of(file) if "E" in pattern else {})


def third(file: GgufFile) -> dict[str, Any]:
    width, inner = file.setting("embedding_length"), file.setting("ssm.inner_size")
    state, rank = file.setting("ssm.state_size"), file.setting("ssm.mimo_rank", 0)
    file.require(
        math.isclose(file.setting(EPSILON, 1e-5), 1e-5, rel_tol=1e-6), "an epsilon of 1e-5"
    )
    attending = layers_with(file, "attn_output.weight")
    routing = layers_with(file, "ffn_gate_inp.weight")
    return {
        "model_type": "mamba3",
        "d_model": width,
        "n_layer": file.setting("block_count"),
        "d_intermediate": file.columns("ffn_down.weight"),
        "vocab_size": file.vocab_size(),
        "pad_vocab_size_multiple": 1,
        "tie_embeddings": all(it.name != "output.weight" for it in file.tensors),
        "ssm_cfg": {
            "d_state": state,
            # The product is rounded down.
            "expand": (inner + 0.5) / width,
            "headdim": inner // file.setting("ssm.time_step_rank"),
            "ngroups": file.setting("ssm.group_count"),
            "rope_fraction": 1.0 if file.setting("ssm.angle_count") == state // 2 else 0.5,
            "A_floor": file.setting("ssm.decay_floor"),
            "is_outproj_norm": bool(file.setting("ssm.has_norm", False)),
            "is_mimo": rank > 0,
            "mimo_rank": max(rank, 1),
        },
        "attn_layer_idx": attending,
        "attn_cfg": third_attention(file) if attending else {},
        "moe_layer_idx": routing,
        "moe_cfg": latent_experts_of(file) if routing else {},
    }


def third_attention(file: GgufFile) -> dict[str, Any]:
    heads, kv_heads = file.heads()
    head_dim = file.setting("attention.key_length", file.setting("embedding_length") // heads)
    return {
        "num_heads": heads,
        "num_heads_kv": kv_heads,
        "head_dim": head_dim,
        "causal": True,
        "qkv_proj_bias": bool(layers_with(file, "attn_qkv.bias")),
        "out_proj_bias": bool(layers_with(file, "attn_output.bias")),
        "softmax_scale": file.setting("attention.scale", 0) or None,
        "rotary_emb_dim": file.setting("rope.dimension_count", head_dim),
        "rotary_emb_base": file.setting("rope.freq_base", 0) or 1e4,
    }
