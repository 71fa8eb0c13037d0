"""Makes PyTorch compute as an engine of some precision does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from listener import is_in_place, tensors_in
from problems import InputError
from steps import MATMULS

Rounding = Callable[[Tensor], Tensor]


def to_f16(values: Tensor) -> Tensor:
    return values.half().to(values.dtype)


def to_tf32(values: Tensor) -> Tensor:
    """Truncation, which errs more than the rounding that other GPU kernels do."""
    return (values.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)


def to_fp8(rows: Tensor) -> Tensor:
    scale = rows.float().abs().amax(-1, keepdim=True).clamp_min(1e-30) / 448
    return ((rows / scale).to(torch.float8_e4m3fn).float() * scale).to(rows.dtype)


def to_int8(rows: Tensor) -> Tensor:
    """In the longest blocks that engines use for such a row."""
    block = next((it for it in (256, 32) if rows.shape[-1] % it == 0), rows.shape[-1])
    blocks = rows.unflatten(-1, (-1, block))
    step = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return torch.flatten((blocks / step).round() * step, -2)


def to_int16(rows: Tensor) -> Tensor:
    """In steps twice as long as tokscope's, which stand in for its rounding of the weights too."""
    blocks = rows.unflatten(-1, (-1, 64 if rows.shape[-1] % 64 == 0 else rows.shape[-1]))
    step = blocks.norm(dim=-1, keepdim=True).clamp_min(1e-30) / 16383
    return torch.flatten((blocks / step).round() * step, -2)


# The type of the values; the rounding of what meets a weight matrix, and of attention's operands.
PRECISIONS: dict[str, tuple[torch.dtype, Rounding | None, Rounding | None]] = {
    "f64": (torch.float64, None, None),
    "f32": (torch.float32, None, None),
    "f16": (torch.float16, None, None),
    "bf16": (torch.bfloat16, None, None),
    "f16-accumulate": (torch.float16, None, None),
    "f16-cache": (torch.float32, None, to_f16),
    "int16": (torch.float32, to_int16, to_f16),
    "int8": (torch.float32, to_int8, to_f16),
    "llama.cpp": (torch.float32, to_int8, to_f16),
    "tf32": (torch.float32, to_tf32, to_tf32),
    "fp8": (torch.bfloat16, to_fp8, None),
}


def widened(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(widened, value))
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def is_weight(tensor: Tensor) -> bool:
    return any(isinstance(it, torch.nn.Parameter) for it in (tensor, tensor._base))


class Arithmetic:
    def __init__(self, precision: str) -> None:
        if precision not in PRECISIONS:
            raise InputError(f"PyTorch cannot imitate {precision}; give one of {list(PRECISIONS)}")
        self.precision = precision
        self.dtype, self.before_weights, self.in_attention = PRECISIONS[precision]

    @contextmanager
    def weights_of(self, model: Any) -> Iterator[None]:
        """Buffers, such as RoPE's frequencies, stay in f32, as they do when a model is loaded."""
        saved = [(it, it.data) for it in model.parameters() if self.dtype.itemsize < 4]
        try:
            for parameter, data in saved:
                parameter.data = data.to(self.dtype) if data.is_floating_point() else data
            # A mask is made in the default type, and filled with the least value of the model's.
            torch.set_default_dtype(torch.promote_types(self.dtype, torch.float32))
            yield
        finally:
            torch.set_default_dtype(torch.float32)
            for parameter, data in saved:
                parameter.data = data

    def compute(self, op: str, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        if self.dtype == torch.float64 and op not in ("__get__", "size", "dim"):
            # Each weight is widened as it is used, and so is all that the model keeps in f32.
            kept = 1 if is_in_place(op) else 0
            arguments = (*arguments[:kept], *widened(arguments[kept:]))
            result = function(*arguments, **{key: widened(it) for key, it in keywords.items()})
            return result if kept else widened(result)
        if op in MATMULS and (self.before_weights or self.in_attention):
            arguments = self.rounded_operands(arguments)
        types = {it.dtype for it in tensors_in((arguments, keywords))}
        if (op in MATMULS or op == "layer_norm") and len(types) > 1:
            # A model that was never run in 16 bits may leave a buffer in f32.
            arguments = [it.to(self.dtype) if isinstance(it, Tensor) else it for it in arguments]
        return function(*arguments, **keywords)

    def rounded_operands(self, arguments: Any) -> list[Any]:
        def is_matrix(value: Any) -> bool:
            # An inner size of 1 is the product of RoPE's positions and frequencies.
            return isinstance(value, Tensor) and value.ndim > 1 and value.shape[-1] > 1

        matrices = list(filter(is_matrix, arguments))
        rounding = self.before_weights if any(map(is_weight, matrices)) else self.in_attention
        if rounding is None or len(matrices) < 2:
            return list(arguments)
        rounds_weights = self.precision == "tf32"
        return [
            rounding(it) if is_matrix(it) and (rounds_weights or not is_weight(it)) else it
            for it in arguments
        ]
