"""Decodes a quantized checkpoint's matrices to f32: FP8, GPTQ, AWQ and compressed-tensors.

The dump does not require the packages that write these. Tests hold this to their results.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

State = dict[str, Tensor]
Settings = dict[str, Any]

METHODS = ["fp8", "fbgemm_fp8", "modelopt", "gptq", "awq", "compressed-tensors"]
OLDER_FILES = ["quantize_config.json", "quant_config.json"]
FOR_ACTIVATIONS = re.compile(
    r"(activation_scale|input_scale|\.input_scale_ub|\.(output|q|k|v|kv|prob)_scale"
    r"|\.(input|output|k|v)_zero_point)$"
)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def settings_in(config: Settings) -> Settings:
    inner = config.get("text_config") or {}
    return config.get("quantization_config") or inner.get("quantization_config") or {}


def method_of(settings: Settings) -> str:
    unnamed = "modelopt" if "quant_algo" in settings else "awq" if "w_bit" in settings else ""
    return str(settings.get("quant_method") or unnamed).lower()


def without_quantization(config: Settings) -> Settings:
    """The settings of the model that holds the decoded weights."""
    if method_of(settings_in(config)) not in METHODS:
        return config
    return {
        key: without_quantization(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key != "quantization_config"
    }


def unpacked(words: Tensor, bits: int) -> Tensor:
    """Each row is a stream of numbers, low bits first."""
    stream = words.contiguous().view(torch.uint8)
    padded = torch.nn.functional.pad(stream, (0, 1))
    starts = torch.arange(stream.shape[-1] * 8 // bits) * bits
    pairs = padded[..., starts // 8].int() | padded[..., starts // 8 + 1].int() << 8
    return pairs >> (starts % 8).int() & (1 << bits) - 1


def as_scales(stored: Tensor) -> Tensor:
    return (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()


def weight_schemes(settings: Settings) -> list[Settings]:
    groups = (settings.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if group.get("weights")]


def blocks_of(settings: Settings) -> list[list[int]]:
    if method_of(settings) == "fp8":
        return [settings.get("weight_block_size") or [128, 128]]
    blocks = []
    for scheme in weight_schemes(settings):
        block = scheme.get("block_structure") or [1, scheme.get("group_size") or -1]
        blocks.append([int(it) for it in block.split("x")] if isinstance(block, str) else block)
    return [block for block in blocks if min(block) > 0]


def spread(grid: Tensor, shape: torch.Size, blocks: list[list[int]]) -> Tensor:
    """The entry of `grid` for each weight."""
    if grid.numel() == 1:
        return grid.reshape(1, 1).expand(shape)
    rows, columns = shape[-2:]
    grid = grid.reshape(*grid.shape, *[1] * (len(shape) - grid.ndim))
    for height, width in [*blocks, [1, columns], [rows, columns]]:
        if grid.shape[-2:] == (-(-rows // height), -(-columns // width)):
            return grid[..., torch.arange(rows) // height, :][..., torch.arange(columns) // width]
    raise ValueError(f"scales of {list(grid.shape)} fit no block of weights of {list(shape)}")


def take_bytes(name: str, state: State, settings: Settings) -> Tensor:
    codes, blocks = state.pop(name), blocks_of(settings)
    names = [f"{name}_scale_inv", f"{name}_scale", name.removesuffix("weight") + "scale"]
    scales = state.pop(next(filter(state.__contains__, names), names[0]))
    if (zeros := state.pop(f"{name}_zero_point", None)) is not None and zeros.float().any():
        raise ValueError(f"{name} has zero points, which are not implemented")
    if codes.dtype in FLOAT8 or (codes.dtype == torch.int8 and method_of(settings) != "fp8"):
        values = codes.float()
    else:
        values, blocks = torch.cat([E2M1, -E2M1])[unpacked(codes.view(torch.uint8), 4)], [[1, 32]]
    return values * spread(as_scales(scales), values.shape, blocks)


def take_qweight(module: str, state: State, settings: Settings) -> Tensor:
    words, zeros, scales = (state.pop(f"{module}.{it}") for it in ["qweight", "qzeros", "scales"])
    bits = settings.get("w_bit") or settings["bits"]
    if method_of(settings) == "awq":
        codes, zeros = (
            unpacked(it, 4).unflatten(1, (-1, 8))[..., AWQ_PLACES].flatten(1)
            for it in [words, zeros]
        )
    else:
        codes = unpacked(words.T, bits).T
        if (settings.get("checkpoint_format") or settings.get("format") or "").lower() == "gptq_v2":
            zeros = unpacked(zeros, bits)
        elif bits == 3:
            zeros = unpacked(zeros, bits) + 1 & 7
        else:
            # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next.
            zeros = unpacked(zeros + 0xFFFFFFFF // ((1 << bits) - 1), bits)
    size = settings.get("q_group_size") or settings.get("group_size") or 128
    in_order = torch.arange(len(codes)) // (size if size > 0 else len(codes))
    groups = state.pop(f"{module}.g_idx", in_order).long()
    weights: Tensor = (codes - zeros[groups, : codes.shape[1]]) * as_scales(scales)[groups]
    return weights.T.contiguous()


def take_packed(module: str, state: State, settings: Settings) -> Tensor:
    words, scales = state.pop(f"{module}.weight_packed"), state.pop(f"{module}.weight_scale")
    rows, columns = state.pop(f"{module}.weight_shape").tolist()
    widths = {scheme["num_bits"] for scheme in weight_schemes(settings)}
    (bits,) = (it for it in widths if -(-columns * it // 32) == words.shape[1])
    codes = unpacked(words, bits)[:, :columns]
    zeros = state.pop(f"{module}.weight_zero_point", None)
    if zeros is None or (zeros.dtype != torch.int32 and not zeros.any()):
        zeros = torch.full(scales.shape, 1 << bits - 1)
    else:
        zeros = unpacked(zeros.T, bits).T[:rows]
    groups = state.pop(f"{module}.weight_g_idx", None)
    zeros, scales = (
        spread(it, codes.shape, blocks_of(settings))
        if groups is None or (groups == -1).all()
        else it[:, groups.long()]
        for it in [zeros, as_scales(scales)]
    )
    return (codes - zeros) * scales


def decoded(stored: State, config: Settings, older_file: Callable[[], Settings]) -> State:
    """`older_file` gives the settings of a GPTQ or AWQ checkpoint whose `config` has none."""
    state, matrices, settings = dict(stored), {}, settings_in(config)
    if not settings and any(name.endswith(".qweight") for name in stored):
        settings = older_file()
    for name, tensor in stored.items():
        module, _, last = name.rpartition(".")
        if last == "qweight":
            matrices[f"{module}.weight"] = take_qweight(module, state, settings)
        elif last == "weight_packed":
            matrices[f"{module}.weight"] = take_packed(module, state, settings)
        elif tensor.dtype in (*FLOAT8, torch.int8, torch.float4_e2m1fn_x2) and not re.search(
            r"(zero_point|scale|scale_inv)$", name
        ):
            matrices[name] = take_bytes(name, state, settings)
    if not matrices:
        return stored
    return matrices | {name: it for name, it in state.items() if not FOR_ACTIVATIONS.search(name)}


def forgive_zero_biases(state: State, report: Any) -> None:
    """AutoGPTQ saved a bias of zeros for each layer that has none."""
    for name in list(report["unexpected_keys"]):
        if name.endswith(".bias") and name in state and not state[name].any():
            report["unexpected_keys"].remove(name)
