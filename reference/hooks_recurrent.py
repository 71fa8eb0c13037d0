"""The hooks of the layers that carry a state from token to token."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from recorder import Recorder, source_of


def on_mamba(recorder: Recorder, prefix: str, mixer: Any) -> None:
    inner, size = mixer.A_log.shape
    selectors = {"ssm_dt_low": mixer.dt_proj.in_features, "ssm_b": size, "ssm_c": size}
    recorder.on_parts(prefix, {"ssm_in": inner, "ssm_gate": inner}, mixer.in_proj)
    recorder.on_input(prefix + "ssm_conv", mixer.x_proj)
    recorder.on_parts(prefix, selectors, mixer.x_proj)
    for name in ["dt", "b", "c"]:
        if norm := getattr(mixer, f"{name}_layernorm", None):
            recorder.on_output(f"{prefix}ssm_{name}_norm", norm)
    recorder.on_input(prefix + "ssm_scan", mixer.out_proj)
    recorder.on_output(prefix + "ssm_out", mixer.out_proj)

    def hear(_: Tensor, steps: Tensor) -> None:
        by_channel = steps.shape[1] == inner
        recorder.keep(prefix + "ssm_dt", steps.transpose(1, 2) if by_channel else steps)

    recorder.on_calls(mixer, torch.nn.functional, "softplus", hear)


def on_convolved(recorder: Recorder, prefix: str, widths: dict[str, int], mixer: Any) -> None:
    def hear(channels: Any, *_: Any) -> None:
        for name, part in zip(widths, channels.split([*widths.values()], 1), strict=True):
            recorder.keep(prefix + name, part.transpose(1, 2))

    recorder.on_calls(mixer, source_of(mixer), "causal_conv1d_forward", hear)


def on_mamba2(recorder: Recorder, prefix: str, mixer: Any) -> None:
    parts = {"ssm_gate": mixer.intermediate_size, "ssm_in": mixer.conv_dim}
    recorder.on_parts(prefix, parts | {"ssm_step": mixer.num_heads}, mixer.in_proj)
    on_convolved(recorder, prefix, {"ssm_conv": mixer.conv_dim}, mixer)
    recorder.on_input(prefix + "ssm_scan", mixer.norm)
    recorder.derive(prefix, "ssm_gated", lambda y, z: y * silu(z.float()), "ssm_scan", "ssm_gate")
    recorder.on_input(prefix + "ssm_norm", mixer.out_proj)
    recorder.on_output(prefix + "ssm_out", mixer.out_proj)


def on_mamba3(recorder: Recorder, prefix: str, mixer: Any) -> None:
    names = ["gate", "in", "b", "c", "step", "decay", "trap", "angles"]
    parts = dict(zip(names, mixer.parts.values(), strict=True))
    recorder.on_parts(prefix + "ssm_", parts, mixer.in_proj)
    recorder.on_output(prefix + "ssm_b_norm", mixer.B_norm)
    recorder.on_output(prefix + "ssm_c_norm", mixer.C_norm)
    recorder.on_input(prefix + "ssm_scan", mixer.out_proj)
    recorder.on_output(prefix + "ssm_out", mixer.out_proj)


def on_delta_net(recorder: Recorder, prefix: str, mixer: Any) -> None:
    parts = {"ssm_q": mixer.key_dim, "ssm_k": mixer.key_dim, "ssm_v": mixer.value_dim}
    norm, size = mixer.norm, mixer.head_v_dim

    def hear(ordered: Any, *_: Any) -> None:
        for name, part in zip([*parts, "ssm_gate", "ssm_beta", "ssm_alpha"], ordered, strict=True):
            recorder.keep(prefix + name, part)

    def normed(scan: Tensor) -> Any:
        heads = rms_norm(scan.float().view(-1, size), [size], eps=norm.variance_epsilon)
        return norm.weight * heads.to(scan.dtype)

    def tiled(gated: Tensor) -> Tensor:
        return gated.view(len(gated), mixer.num_k_heads, -1, size).transpose(1, 2)

    if hasattr(mixer, "in_proj_ba"):
        recorder.on_output(prefix + "ssm_ba", mixer.in_proj_ba)
        recorder.on_calls(mixer, mixer, "fix_query_key_value_ordering", hear)
    else:
        recorder.on_parts(prefix, parts, mixer.in_proj_qkv)
        recorder.on_output(prefix + "ssm_gate", mixer.in_proj_z)
        recorder.on_output(prefix + "ssm_beta", mixer.in_proj_b)
        recorder.on_output(prefix + "ssm_alpha", mixer.in_proj_a)
        if mixer.num_k_heads < mixer.num_v_heads:
            recorder.derive(prefix, "ssm_tiled", tiled, "ssm_gated")
    on_convolved(recorder, prefix, {f"{name}_conv": it for name, it in parts.items()}, mixer)
    recorder.on_input(prefix + "ssm_scan", norm)
    recorder.derive(prefix, "ssm_norm", normed, "ssm_scan")
    recorder.on_input(prefix + "ssm_gated", mixer.out_proj)
    recorder.on_output(prefix + "ssm_out", mixer.out_proj)


def on_convolution(recorder: Recorder, prefix: str, mixer: Any) -> None:
    def hear(convolved: Tensor, _: Any, channels: Tensor, *__: Any) -> None:
        recorder.keep(prefix + "conv_in", channels.transpose(1, 2))
        recorder.keep(prefix + "conv", convolved.transpose(1, 2))

    parts = dict.fromkeys(["conv_b", "conv_c", "conv_x"], mixer.out_proj.in_features)
    recorder.on_parts(prefix, parts, mixer.in_proj)
    recorder.on_calls(mixer, source_of(mixer), "causal_conv1d_forward", hear)
    recorder.on_input(prefix + "conv_gated", mixer.out_proj)
    recorder.on_output(prefix + "conv_out", mixer.out_proj)


# By a family's `recurrence`: the function, and a module that the mixer holds.
RECURRENCES = {
    "mamba": (on_mamba, "ssm_out"),
    "mamba2": (on_mamba2, "ssm_out"),
    "mamba3": (on_mamba3, "ssm_out"),
    "delta_net": (on_delta_net, "ssm_out"),
    "convolution": (on_convolution, "shortconv.conv"),
}
