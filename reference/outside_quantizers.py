"""Packs a matrix with the package that publishers use, and decodes it with the same, in f32.

Besides the dump's requirements it needs gptqmodel, autoawq and compressed-tensors.
"""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils import model as gptq_formats
from torch import Tensor
from transformers import FineGrainedFP8Config
from transformers.integrations import finegrained_fp8

# A matrix's tensors, by what follows its module's name, and its decoded weights.
Packed = tuple[dict[str, Tensor], Tensor]


@dataclass
class Quantizer:
    settings: dict[str, Any]
    pack: Callable[[Tensor], Packed]


def blocks_of(weight: Tensor, height: int, width: int) -> Tensor:
    """[..., blocks down, blocks across, values], where zeros fill short blocks."""
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    tiles: Tensor = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
    return tiles.transpose(-3, -2).flatten(-2)


def grids(weight: Tensor, bits: int, group: int, sym: bool) -> tuple[Tensor, Tensor]:
    """Scales and zero points that span each group. The choice is ours; no format fixes it."""
    groups, top = blocks_of(weight, 1, group), 2**bits - 1
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    if sym:
        scales = (torch.maximum(-low, high) / (top // 2)).half().float()
        return scales, torch.full_like(scales, 2 ** (bits - 1))
    scales = ((high - low) / top).half().float()
    return scales, (-low / scales).round().clamp(0, top)


def on_grid(weight: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> Any:
    """The packers expect a layer whose weights have been rounded already."""
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight.data = ((weight / scales + zeros).round().clamp(0, 2**bits - 1) - zeros) * scales
    return linear


def gptq(bits: int, group: int, sym: bool, desc_act: bool = False, v2: bool = False) -> Quantizer:
    def pack(weight: Tensor) -> Packed:
        rows, columns = weight.shape
        size = group if group > 0 else columns
        order = torch.randperm(columns) if desc_act else torch.arange(columns)
        g_idx = (order.argsort() // size).int()
        scales, zeros = grids(weight[:, order], bits, size, sym)
        if not sym:
            # The one zero point that the first format cannot store plainly.
            zeros[3, 0] = 0
        layer = TorchLinear(bits, group, sym, desc_act, columns, rows)
        layer.pack_original(
            on_grid(weight, scales[:, g_idx], zeros[:, g_idx], bits), scales, zeros, g_idx
        )
        if not v2:
            config = SimpleNamespace(bits=bits, pack_dtype=torch.int32)
            gptq_formats.convert_gptq_v2_to_v1_format_module(layer, config)
        parts = {it: getattr(layer, it).clone() for it in ["qweight", "qzeros", "scales", "g_idx"]}
        if not v2:
            gptq_formats.convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
        layer.scales = layer.scales.float()
        return parts, super(TorchLinear, layer).dequantize_weight().T

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    format_name = "gptq_v2" if v2 else "gptq"
    return Quantizer(settings | {"desc_act": desc_act, "checkpoint_format": format_name}, pack)


def awq(group: int) -> Quantizer:
    # Its `__init__` imports models that transformers no longer has.
    for package in ["awq", "awq.modules.linear"]:
        if package not in sys.modules and (spec := importlib.util.find_spec(package)):
            sys.modules[package] = importlib.util.module_from_spec(spec)
    gemm = importlib.import_module("awq.modules.linear.gemm")

    def pack(weight: Tensor) -> Packed:
        scales, zeros = grids(weight, 4, group, sym=False)
        each = [it.repeat_interleave(group, 1) for it in [scales, zeros]]
        layer = gemm.WQLinear_GEMM.from_linear(
            on_grid(weight, each[0], each[1], 4), 4, group, scales=scales.T, zeros=zeros.T
        )
        values = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
        return {it: getattr(layer, it) for it in ["qweight", "qzeros", "scales"]}, values.T

    settings = {"quant_method": "awq", "bits": 4, "group_size": group}
    return Quantizer(settings | {"version": "gemm", "zero_point": True}, pack)


def compressed(format_name: str, **weights: Any) -> Quantizer:
    args = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(format_name)

    def pack(weight: Tensor) -> Packed:
        rows, columns = weight.shape
        block = [rows if args.strategy == "tensor" else 1, args.group_size or columns]
        blocks = blocks_of(weight, *(args.block_structure or block))
        scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), args)
        if args.strategy == "tensor":
            scale, zero = scale.reshape(1), zero.reshape(1)
        layer = {"weight": weight, "weight_scale": scale.bfloat16(), "weight_zero_point": zero}
        parts = compressor.compress(layer, scheme)
        widened = parts | {"weight_scale": parts["weight_scale"].float()}
        return parts, compressor.decompress(widened, scheme)["weight"]

    group = scheme.model_dump(mode="json", exclude_none=True)
    settings = {"quant_method": "compressed-tensors", "format": format_name}
    return Quantizer(settings | {"config_groups": {"group_0": group}}, pack)


def dequantized(codes: Tensor, scales: Tensor) -> Tensor:
    return finegrained_fp8.Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def fp8(block: tuple[int, int] | None, scale_fmt: str = "float") -> Quantizer:
    """DeepSeek's and Qwen's form, or without a block Ministral 3's."""
    scheme = "dynamic" if block else "static"
    sizes: Any = block
    config = FineGrainedFP8Config(scheme, weight_block_size=sizes, scale_fmt=scale_fmt)
    quantizer = finegrained_fp8.Fp8Quantize(SimpleNamespace(quantization_config=config))

    def pack(weight: Tensor) -> Packed:
        rows, columns = weight.shape[-2:]
        height, width = block or (rows, columns)
        # transformers quantizes whole blocks only, but decodes short ones too.
        padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
        codes, scales = quantizer._quantize_one("layer.weight", padded).values()
        codes = codes[..., :rows, :columns].contiguous()
        if block is None:
            scales = scales.reshape(()).bfloat16()
            parts = {"weight_scale_inv": scales, "activation_scale": scales.clone()}
            return parts | {"weight": codes}, dequantized(codes, scales)
        values = finegrained_fp8._dequantize_fp8_weight(codes, scales, list(block), torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, values

    return Quantizer(config.to_dict(), pack)


def deepseek_v4(block: tuple[int, int]) -> Quantizer:
    """Square matrices are FP8. The others are random FP4 codes, two in each byte."""
    dense = fp8(block, "ue8m0")

    def pack(weight: Tensor) -> Packed:
        rows, columns = weight.shape
        if rows == columns:
            parts, values = dense.pack(weight)
            return {"weight": parts["weight"], "scale": parts["weight_scale_inv"]}, values
        codes = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
        scales = torch.randint(120, 123, (rows, columns // 32), dtype=torch.uint8)
        scales = scales.view(torch.float8_e8m0fnu)
        return {"weight": codes, "scale": scales}, dequantized(codes, scales)

    return Quantizer(dense.settings | {"expert_dtype": "fp4"}, pack)


def every_code(dtype: torch.dtype, settings: dict[str, Any]) -> Quantizer:
    """Random finite codes with a scale for each row, named as fbgemm and ModelOpt name them."""

    def pack(weight: Tensor) -> Packed:
        codes = torch.randint(256, weight.shape, dtype=torch.uint8)
        codes[~codes.view(dtype).float().isfinite()] = 0
        scales = (1 + torch.rand(len(weight), 1)) / 2 / torch.finfo(dtype).max
        parts = {"weight": codes.view(dtype), "weight_scale": scales, "input_scale": torch.ones(())}
        return parts, dequantized(codes.view(dtype), scales)

    return Quantizer(settings, pack)
