"""The operations that a port is built from. Each `self.bug(...)` is a mistake to switch on."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import deserialize

from scripts.porters import ops
from scripts.porters.ops import Array, Ids, f32
from scripts.porters.styles import OPTIONAL, Style


@dataclass(frozen=True)
class Fault:
    switch: str
    description: str
    # None is every layer.
    layer: int | None = None


@dataclass
class Tensor:
    role: str
    layer: int | None
    # [tokens, width], unless it is an extra.
    values: Array
    # The width of a head, for a tensor that has heads.
    head: int


@lru_cache(maxsize=1)
def read_weights(folder: Path) -> dict[str, Array]:
    weights = {}
    for name, entry in deserialize((folder / "model.safetensors").read_bytes()):
        if entry["dtype"] == "BF16":
            bits = np.frombuffer(entry["data"], np.uint16).astype(np.uint32) << 16
        else:
            bits = np.frombuffer(entry["data"], np.uint32)
        weights[name] = bits.view(np.float32).reshape(entry["shape"])
    return weights


def setting(config: dict[str, Any], *names: str) -> Any:
    """The first of `names` in the config or its RoPE parameters."""
    merged = config | (config.get("rope_parameters") or {})
    return next((merged[name] for name in names if merged.get(name) is not None), None)


class Port:
    def __init__(self, folder: Path, style: Style, half: bool, fault: Fault | None) -> None:
        self.style, self.half, self.fault = style, half, fault
        self.config = config = json.loads((folder / "config.json").read_text())
        self.weights = read_weights(folder)
        if half and style.round_weights:
            self.weights = {name: ops.bf16(value) for name, value in self.weights.items()}
        self.width: int = setting(config, "hidden_size", "n_embd", "d_model")
        self.heads: int = setting(config, "num_attention_heads", "n_head", "n_heads")
        self.depth: int = setting(config, "num_hidden_layers", "n_layer", "n_layers")
        self.base: float = setting(config, "rope_theta") or 10000.0
        self.epsilon: float = 1e-5
        for name in ["rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"]:
            self.epsilon = config.get(name, self.epsilon)
        self.size = self.width // self.heads
        self.scale: float = config.get("attention_multiplier", self.size**-0.5)
        self.layer: int | None = None
        self.prefix = ""
        self.length = 0
        self.tensors: dict[tuple[int | None, str], Tensor] = {}

    def forward(self, ids: Ids) -> None:
        raise NotImplementedError

    def run(self, ids: Ids) -> list[Tensor]:
        """The tensors that this porter dumps, in the order of the model's operations."""
        self.length, self.tensors = len(ids), {}
        with np.errstate(all="ignore"):
            self.forward(np.pad(ids, (0, -len(ids) % self.style.pad_tokens)))
        return list(self.tensors.values())

    def bug(self, switch: str) -> bool:
        fault = self.fault
        return fault is not None and fault.switch == switch and fault.layer in (None, self.layer)

    def layers(self, prefix: str) -> Iterator[int]:
        for layer in range(self.depth):
            source = layer - 1 if self.fault_at(layer, "previous_weights") else layer
            self.layer, self.prefix = layer, f"{prefix}.{source}."
            yield layer
        self.layer, self.prefix = None, ""

    def fault_at(self, layer: int, switch: str) -> bool:
        return self.fault is not None and (self.fault.switch, self.fault.layer) == (switch, layer)

    def rounded(self, x: Array) -> Array:
        return ops.bf16(x) if self.half else f32(x)

    def inner(self, x: Array) -> Array:
        """A value inside an operation, which only an engine without fused kernels rounds."""
        return self.rounded(x) if self.style.rounding == "eager" else f32(x)

    def dump(self, role: str, x: Array, head: int = 0) -> Array:
        if role not in self.style.skips and (role not in OPTIONAL or role in self.style.adds):
            self.tensors[self.layer, role] = Tensor(role, self.layer, x, head)
        return x

    def table(self, role: str, x: object) -> None:
        """An extra that all layers share, dumped once."""
        if role in self.style.adds:
            self.tensors[None, role] = Tensor(role, None, f32(x), 0)

    def out(self, role: str, x: Array, head: int = 0) -> Array:
        return self.dump(role, self.rounded(x), head)

    def add(self, role: str, stream: Array, branch: Array) -> Array:
        total = branch if self.bug(f"no_residual:{role}") else stream + branch
        return self.dump(role, total if self.style.rounding == "stream" else self.rounded(total))

    def matmul(self, role: str, x: Array, weight: Array) -> Array:
        return x @ (weight if self.bug(f"transposed:{role}") else weight.T)

    def project(self, role: str, x: Array, name: str) -> Array:
        weight = self.weights[f"{self.prefix}{name}.weight"]
        y = self.matmul(role, self.rounded(x), weight)
        bias = self.weights.get(f"{self.prefix}{name}.bias")
        if bias is None or self.bug(f"no_bias:{role}"):
            return y
        return self.inner(y) + (2 * bias if self.bug(f"bias_twice:{role}") else bias)

    def linear(self, role: str, x: Array, name: str) -> Array:
        return self.out(role, self.project(role, x, name))

    def mean_square(self, role: str, x: Array) -> Array:
        count = x.shape[-1] - self.bug(f"unbiased:{role}")
        return f32((x * x).sum(-1, keepdims=True) / count)

    def norm(self, role: str, x: Array, name: str, centre: bool = True, head: int = 0) -> Array:
        weight = self.weights[f"{self.prefix}{name}.weight"]
        bias = self.weights.get(f"{self.prefix}{name}.bias")
        if self.bug(f"skipped:{role}"):
            return self.out(role, x, head)
        # A weight with a row for each head means that each head is normalised alone.
        by_head = (weight.ndim == 2) != self.bug(f"norm_span:{role}")
        y = x.reshape(len(x), -1, self.size) if by_head else x
        if centre != self.bug(f"centring:{role}"):
            y = y - y.mean(-1, keepdims=True)
        epsilon = 1e-6 if self.bug(f"epsilon:{role}") else self.epsilon
        if self.bug(f"epsilon_outside:{role}"):
            y = f32(y / (np.sqrt(self.mean_square(role, y)) + epsilon))
        else:
            y = f32(y / np.sqrt(self.mean_square(role, y) + epsilon))
        if self.bug(f"first_head_weight:{role}"):
            weight = np.broadcast_to(weight[0], weight.shape)
        if self.bug(f"plus_one:{role}"):
            weight = weight + 1
        y = self.inner(y).reshape(x.shape) * weight.reshape(-1)
        return self.out(role, y if bias is None or self.bug(f"no_bias:{role}") else y + bias, head)

    def embed(self, ids: Ids, name: str) -> Array:
        return self.out("embedding", self.weights[f"{name}.weight"][ids])

    def qkv(self, x: Array, prefix: str) -> list[Array]:
        q, k, v = (self.project(role, x, f"{prefix}.{role}_proj") for role in "qkv")
        if self.style.scale_in_q:
            q = q * self.scale
        if self.style.interleaved:
            q = ops.interleave(q, self.size)
            if not self.bug("k_not_permuted"):
                # With the query's head count, a key head seems narrower than it is.
                wrong = self.bug("k_permuted_by_q_heads")
                k = ops.interleave(k, k.shape[1] // self.heads if wrong else self.size)
        if self.style.fused_qkv:
            fused = self.out("qkv", np.concatenate([q, k, v], 1))
            return np.split(fused, [self.width, self.width + k.shape[1]], 1)
        return [self.out(role, y, self.size) for role, y in zip("qkv", [q, k, v], strict=True)]

    def rope(
        self, role: str, x: Array, positions: Ids, rotated: int = 0, neighbours: bool = False
    ) -> Array:
        rotated = self.size if self.bug("rope_whole_head") else rotated or self.size
        base = 10000.0 if self.bug("rope_default_base") else self.base
        angles = ops.rope_angles(positions + self.bug("rope_from_one"), rotated, base)
        if self.bug("rope_head_frequencies"):
            angles = ops.rope_angles(positions, self.size, base)[:, : rotated // 2]
        if self.bug("rope_bf16_angles"):
            angles = ops.bf16(angles)
        if self.bug("rope_backwards"):
            angles = -angles
        if self.bug(f"skipped:{role}"):
            angles = 0 * angles
        cos, sin = self.inner(np.cos(angles)), self.inner(np.sin(angles))
        self.table("cos", cos)
        self.table("sin", sin)
        neighbours = (neighbours or self.style.interleaved) != self.bug("rope_pairing")
        return self.out(role, ops.rotate(x, self.size, cos, sin, neighbours), self.size)

    def rope_both(
        self, q: Array, k: Array, rotated: int = 0, neighbours: bool = False
    ) -> tuple[Array, Array]:
        positions = np.arange(len(q))
        self.table("positions", positions)
        q = self.rope("q_rope", q, positions, rotated, neighbours)
        return q, self.rope("k_rope", k, positions, rotated, neighbours)

    def share_heads(self, x: Array) -> Array:
        """Keys or values as [query heads, tokens, d]."""
        heads = ops.split_heads(x, self.size)
        group = self.heads // len(heads)
        return np.tile(heads, (group, 1, 1)) if self.bug("kv_tiled") else heads.repeat(group, 0)

    def score_scale(self) -> float:
        if self.style.scale_in_q:
            return self.scale if self.bug("scale_twice") else 1.0
        if self.bug("scale_by_width"):
            return float(self.width**-0.5)
        return 1.0 if self.bug("no_scale") else self.scale

    def alibi(self, distance: Ids) -> Array:
        slopes = ops.alibi_slopes(self.heads)
        if self.bug("alibi_power_of_two"):
            slopes = f32(2 ** (-8 / self.heads * np.arange(1, self.heads + 1)))
        if self.bug("alibi_scaled"):
            slopes = slopes * self.scale
        if self.bug("alibi_sign"):
            slopes = -slopes
        self.table("slopes", slopes)
        return f32(-slopes[:, None, None] * distance)

    def attend(self, q: Array, k: Array, v: Array, alibi: bool = False, window: int = 0) -> Array:
        distance = np.arange(len(q))[:, None] - np.arange(len(q))
        seen = distance >= (-1 if self.bug("mask_next") else 0)
        if window and not self.bug("no_window"):
            seen &= distance < window + self.bug("window_wide")
        if self.bug("no_mask"):
            seen[:] = True
        self.table("mask", np.where(seen, 0, -np.inf))
        scores = self.inner(ops.split_heads(q, self.size) @ self.share_heads(k).swapaxes(1, 2))
        scores = self.inner(scores * self.score_scale())
        if alibi and not self.bug("no_alibi"):
            scores = self.inner(scores + self.alibi(distance))
        scores = f32(np.where(seen, scores, -np.inf))
        if self.bug("softmax_axis"):
            shares = ops.softmax(scores.swapaxes(1, 2)).swapaxes(1, 2)
        else:
            shares = ops.softmax(scores)
        shares = self.inner(shares)
        self.dump("probabilities", ops.merge_heads(shares), len(q))
        mixed = shares @ self.share_heads(v)
        merged = mixed.reshape(q.shape) if self.bug("merge_by_reshape") else ops.merge_heads(mixed)
        return self.out("attn", merged, self.size)

    def activate(self, kind: str, x: Array) -> Array:
        for other in ["relu", "silu", "gelu", "gelu_tanh", "gelu_quick"]:
            if self.bug(f"activation:{other}"):
                kind = other
        return ops.activate(kind, x)

    def mlp(self, x: Array, up: str, kind: str, down: str) -> Array:
        hidden = self.out("ffn_act", self.activate(kind, self.linear("up", x, up)))
        return self.linear("ffn_out", hidden, down)

    def gated_mlp(self, x: Array) -> Array:
        gate, up = (self.project(role, x, f"mlp.{role}_proj") for role in ["gate", "up"])
        if self.style.fused_gate_up:
            gate, up = np.split(self.out("gate_up", np.concatenate([gate, up], 1)), 2, 1)
        else:
            gate, up = self.out("gate", gate), self.out("up", up)
        if self.bug("gate_up_swapped"):
            gate, up = up, gate
        hidden = self.out("ffn_act", self.inner(self.activate("silu", gate)) * up)
        return self.linear("ffn_out", hidden, "mlp.down_proj")

    def logits(self, x: Array, embedding: str, scale: float = 1.0) -> None:
        if self.style.last_logits:
            row = min(self.length, len(x)) - 1 - self.bug("logits_row")
            x = x[row : row + 1]
        tied = "lm_head.weight" not in self.weights or self.bug("tied_head")
        y = self.inner(self.project("logits", x, embedding if tied else "lm_head"))
        y = y if self.bug("no_logit_scale") else y * scale
        self.out("logits", np.pad(y, ((0, 0), (0, -y.shape[1] % self.style.pad_vocabulary))))
