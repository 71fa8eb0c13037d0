"""Restates a GGUF file of Qwen3.5 or Qwen3-Next as transformers would have it."""

from typing import Any

import torch
from torch import Tensor

from gguf_blocks import layers_with, require_plain_routing
from gguf_file import GgufFile
from gguf_rope import require_usual_scale, rope_of

# The tensors that have something for each value head, and along which axis.
BY_VALUE_HEAD = {"attn_gate.weight": 0, "ssm_alpha.weight": 0, "ssm_beta.weight": 0}
BY_VALUE_HEAD |= {"ssm_a": 0, "ssm_dt.bias": 0, "ssm_out.weight": 1}


def settings(file: GgufFile, usual: dict[str, Any]) -> dict[str, Any]:
    layers = range(usual["num_hidden_layers"])
    interval = file.setting("full_attention_interval", 0) or 4
    recurs = file.by_layer("attention.recurrent_layers", [(it + 1) % interval > 0 for it in layers])
    value_heads = file.setting("ssm.time_step_rank")
    require_usual_scale(file, usual["head_dim"])
    own = {
        "layer_types": ["linear_attention" if it else "full_attention" for it in recurs],
        "linear_conv_kernel_dim": file.setting("ssm.conv_kernel"),
        "linear_num_key_heads": file.setting("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": file.setting("ssm.state_size"),
        "linear_value_head_dim": file.setting("ssm.inner_size") // value_heads,
        # Left unsaid, transformers would rotate a quarter of each head.
        "rope_parameters": {"partial_rotary_factor": 1.0} | rope_of(file, usual["head_dim"]),
    }
    routers = layers_with(file, "ffn_gate_inp.weight")
    own["mlp_only_layers"] = [layer for layer in layers if layer not in routers]
    if not routers:
        return own
    require_plain_routing(file, is_always_normalized=file.family != "qwen3next")
    return own | {
        "num_experts": file.setting("expert_count"),
        "num_experts_per_tok": file.setting("expert_used_count"),
        "moe_intermediate_size": file.columns("ffn_down_exps.weight"),
        "shared_expert_intermediate_size": file.columns("ffn_down_shexp.weight"),
        "norm_topk_prob": bool(file.setting("expert_weights_norm", True)),
    }


def restate(file: GgufFile, layer: dict[str, Tensor]) -> None:
    # An attention layer has no such matrix, and an old Qwen3-Next file has transformers' own.
    if "attn_gate.weight" not in layer:
        return
    key_heads, value_heads = file.setting("ssm.group_count"), file.setting("ssm.time_step_rank")
    keys = key_heads * file.setting("ssm.state_size")
    if file.family == "qwen3next":
        parts = [*layer.pop("attn_qkv.weight").tensor_split([keys, 2 * keys])]
        parts.append(layer.pop("attn_gate.weight"))
        by_key_head = [torch.unflatten(it, 0, (key_heads, -1)) for it in parts]
        layer["ssm_in.weight"] = torch.cat(by_key_head, 1).flatten(0, 1)
        return

    def grouped(tiled: Tensor, axis: int) -> Tensor:
        """The file has one value head of each key head, then the next of each, and so on."""
        heads = torch.unflatten(tiled, axis, (value_heads // key_heads, key_heads, -1))
        return heads.transpose(axis, axis + 1).flatten(axis, axis + 2)

    for name, axis in BY_VALUE_HEAD.items():
        layer[name] = grouped(layer[name], axis)
    for name in ["attn_qkv.weight", "ssm_conv1d.weight"]:
        layer[name] = torch.cat([layer[name][: 2 * keys], grouped(layer[name][2 * keys :], 0)])
