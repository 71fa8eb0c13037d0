"""Restates a GGUF file's experts and state-space layers as config.json would hold them."""

import re
from typing import Any

from gguf_file import GgufFile
from problems import InputError


def layers_with(file: GgufFile, name: str) -> list[int]:
    return sorted(int(it.name.split(".")[1]) for it in file.tensors if it.name.endswith(f".{name}"))


def experts_of(file: GgufFile) -> dict[str, Any]:
    routers = layers_with(file, "ffn_gate_inp.weight")
    if not routers:
        layers = [*range(file.setting("block_count"))]
        return {"mlp_only_layers": layers} if file.family == "qwen3moe" else {}
    used = file.setting("expert_used_count")
    counts = {"num_local_experts": file.setting("expert_count"), "num_experts_per_tok": used}
    if file.family == "llama":
        return counts | {"model_type": "mixtral"}
    down = next(it for it in file.tensors if re.search(r"ffn_down(_exps|\.\d+)\.weight", it.name))
    return counts | {
        "moe_intermediate_size": int(down.shape[0]),
        "norm_topk_prob": bool(file.setting("expert_weights_norm", True)),
        "mlp_only_layers": [it for it in range(file.setting("block_count")) if it not in routers],
    }


def routing_of(file: GgufFile, is_normalized: bool) -> dict[str, Any]:
    """Under DeepSeek's keys. `is_normalized` is what a file that does not say means."""
    groups = max(file.setting("expert_group_count", 0), 1)
    return {
        "n_routed_experts": file.setting("expert_count"),
        "num_experts_per_tok": file.setting("expert_used_count"),
        "moe_intermediate_size": file.columns("ffn_down_exps.weight"),
        "n_group": groups,
        "topk_group": file.setting("expert_group_used_count") if groups > 1 else 1,
        "norm_topk_prob": bool(file.setting("expert_weights_norm", is_normalized)),
        "routed_scaling_factor": file.setting("expert_weights_scale", 0) or 1.0,
    }


def require_plain_routing(file: GgufFile, is_always_normalized: bool = True) -> None:
    routing = routing_of(file, True)
    file.require(routing["n_group"] == 1, "one group of experts")
    file.require(routing["routed_scaling_factor"] == 1, "unscaled weights for its experts")
    file.require(
        routing["norm_topk_prob"] or not is_always_normalized, "experts' weights that sum to 1"
    )


def mamba_of(file: GgufFile) -> dict[str, Any]:
    if file.setting("ssm.dt_b_c_rms", False):
        raise InputError(f"{file.path}: this is a Falcon Mamba, which is not implemented")
    return {
        "layer_norm_epsilon": file.setting("attention.layer_norm_rms_epsilon"),
        "intermediate_size": file.setting("ssm.inner_size"),
        "state_size": file.setting("ssm.state_size"),
        "conv_kernel": file.setting("ssm.conv_kernel"),
        "time_step_rank": file.setting("ssm.time_step_rank"),
        "use_bias": bool(layers_with(file, "ssm_in.bias")),
        "use_conv_bias": bool(layers_with(file, "ssm_conv1d.bias")),
    }


def jamba_of(file: GgufFile) -> dict[str, Any]:
    layers = file.setting("block_count")
    settings = {
        "num_experts": max(file.setting("expert_count", 0), 1),
        "num_experts_per_tok": max(file.setting("expert_used_count", 0), 1),
    }
    for kind, tensor in [("attn", "attn_output.weight"), ("expert", "ffn_gate_inp.weight")]:
        found = layers_with(file, tensor)
        offset = found[0] if found else layers
        period = found[1] - offset if len(found) > 1 else layers + 1
        if found != [layer for layer in range(layers) if layer % period == offset]:
            raise InputError(f"{file.path}: transformers needs a period in the layers {found}")
        settings |= {f"{kind}_layer_period": period, f"{kind}_layer_offset": offset}
    if not layers_with(file, "ssm_a"):
        return settings
    mamba = mamba_of(file)
    return settings | {
        "mamba_expand": mamba["intermediate_size"] // file.setting("embedding_length"),
        "mamba_d_state": mamba["state_size"],
        "mamba_d_conv": mamba["conv_kernel"],
        "mamba_dt_rank": mamba["time_step_rank"],
        "mamba_proj_bias": mamba["use_bias"],
        "mamba_conv_bias": mamba["use_conv_bias"],
    }
