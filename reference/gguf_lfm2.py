"""Restates the settings in a GGUF file of LFM2 as config.json would hold them."""

from typing import Any

from gguf_blocks import layers_with, routing_of
from gguf_file import GgufFile
from gguf_rope import require_usual_scale, rope_of


def settings(file: GgufFile, usual: dict[str, Any]) -> dict[str, Any]:
    require_usual_scale(file, usual["head_dim"])
    file.require(not file.setting("attention.sliding_window", 0), "no sliding window")
    kv_heads = file.by_layer("attention.head_count_kv")
    own = {
        "layer_types": ["full_attention" if it else "conv" for it in kv_heads],
        "conv_L_cache": file.setting("shortconv.l_cache"),
        "norm_eps": usual["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": len(layers_with(file, "ffn_down.weight")),
        "rope_parameters": rope_of(file, usual["head_dim"]),
    }
    if not layers_with(file, "ffn_gate_inp.weight"):
        return own
    routing = routing_of(file, True)
    file.require(file.setting("expert_gating_func", 2) == 2, "a sigmoid in its router")
    file.require(routing["n_group"] == 1, "one group of experts")
    own["num_experts"] = routing.pop("n_routed_experts")
    return own | routing | {"use_expert_bias": bool(layers_with(file, "exp_probs_b.bias"))}
