"""The arithmetic that the ports share. Everything is float32."""

import math

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]


def f32(x: object) -> Array:
    return np.asarray(x, dtype=np.float32)


def bf16(x: Array) -> Array:
    """Rounds to the nearest bfloat16, and ties to even."""
    bits = np.ascontiguousarray(x, dtype=np.float32).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)


def f16_range(x: Array) -> Array:
    """The overflow of float16 without its rounding, so that a case has one fault and not two."""
    return f32(np.where(np.abs(x) > 65504, np.copysign(np.inf, x), x))


def sigmoid(x: Array) -> Array:
    return f32(1 / (1 + np.exp(-x)))


def activate(kind: str, x: Array) -> Array:
    match kind:
        case "relu":
            return f32(np.maximum(x, 0))
        case "silu":
            return x * sigmoid(x)
        case "gelu":
            return f32(0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))))
        case "gelu_tanh":
            return f32(0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
        case "gelu_quick":
            return x * sigmoid(1.702 * x)
    raise ValueError(f"no activation is called {kind}")


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return f32(powers / powers.sum(-1, keepdims=True))


def split_heads(x: Array, size: int) -> Array:
    """[tokens, heads * size] to [heads, tokens, size]."""
    return x.reshape(len(x), -1, size).transpose(1, 0, 2)


def merge_heads(x: Array) -> Array:
    return x.transpose(1, 0, 2).reshape(x.shape[1], -1)


def interleave(x: Array, size: int) -> Array:
    """Puts the channels that RoPE pairs side by side, as converting to Meta's layout does."""
    return x.reshape(len(x), -1, 2, size // 2).swapaxes(2, 3).reshape(x.shape)


def rope_angles(positions: Ids, rotated: int, base: float) -> Array:
    return f32(np.outer(f32(positions), f32(base ** (-np.arange(0, rotated, 2) / rotated))))


def rotate(x: Array, size: int, cos: Array, sin: Array, neighbours: bool) -> Array:
    """RoPE on [tokens, heads * size]. Channels beyond the tables' reach pass through."""
    half = cos.shape[1]
    first = slice(0, 2 * half, 2) if neighbours else slice(0, half)
    second = slice(1, 2 * half, 2) if neighbours else slice(half, 2 * half)
    heads = split_heads(x, size)
    out = heads.copy()
    out[..., first] = heads[..., first] * cos - heads[..., second] * sin
    out[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return merge_heads(out)


def alibi_slopes(heads: int) -> Array:
    whole = 2 ** int(math.log2(heads))
    between = np.arange(heads - whole) + 0.5
    return f32(2 ** (-8 / whole * np.concatenate([np.arange(1, whole + 1), between])))
