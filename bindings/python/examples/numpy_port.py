"""Finds the bug in a NumPy port of Llama.

pip install huggingface_hub safetensors ml_dtypes
python numpy_port.py [--fixed] [MODEL]
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the checkpoint's bf16.
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

import tokscope

Array = NDArray[Any]
TEXT = "A port can write fluent text and still be wrong, so compare its activations instead."


class Port:
    def __init__(self, folder: Path, is_fixed: bool) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        weights = load_file(folder / "model.safetensors")
        self.weights = {name: array.astype(np.float32) for name, array in weights.items()}
        self.is_fixed = is_fixed

    def linear(self, name: str, x: Array) -> Array:
        return np.asarray(
            x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)
        )

    def norm(self, name: str, x: Array) -> Array:
        scale = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return np.asarray(x / scale * self.weights[f"{name}.weight"])

    def rope(self, x: Array) -> Array:
        """`x` is [heads, tokens, head size]."""
        half = x.shape[-1] // 2
        theta = self.config.get("rope_parameters", self.config)["rope_theta"]
        angles = np.outer(np.arange(x.shape[1]), theta ** (-np.arange(half) / half))
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        first, second = x[..., :half], x[..., half:]
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        group = len(q) // len(k)
        if self.is_fixed:
            k, v = np.repeat(k, group, axis=0), np.repeat(v, group, axis=0)
        else:
            # The bug: the heads go 0 1 2 0 1 2, where they should go 0 0 1 1 2 2.
            k, v = np.tile(k, (group, 1, 1)), np.tile(v, (group, 1, 1))
        scores = q @ k.transpose(0, 2, 1) * q.shape[-1] ** -0.5
        scores = np.where(np.tri(q.shape[1], dtype=bool), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        heads = shares / shares.sum(-1, keepdims=True) @ v
        return np.asarray(heads.transpose(1, 0, 2).reshape(q.shape[1], -1))

    def run(self, tokens: list[int]) -> dict[str, Array]:
        """Returns what it computed on the way, under names and in layouts of its own."""
        seen: dict[str, Array] = {}

        def keep(name: str, x: Array) -> Array:
            seen[name] = x
            return x

        def split(x: Array, heads: str) -> Array:
            return x.reshape(len(tokens), self.config[heads], -1).transpose(1, 0, 2)

        x = keep("x", self.weights["model.embed_tokens.weight"][tokens])
        for n in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{n}"
            h = keep(f"b{n}_in", self.norm(f"{layer}.input_layernorm", x))
            q, k, v = (
                keep(f"b{n}_{it}", self.linear(f"{layer}.self_attn.{it}_proj", h)) for it in "qkv"
            )
            q = keep(f"b{n}_q_turned", self.rope(split(q, "num_attention_heads")))
            k = keep(f"b{n}_k_turned", self.rope(split(k, "num_key_value_heads")))
            h = keep(f"b{n}_context", self.attend(q, k, split(v, "num_key_value_heads")))
            x = keep(f"b{n}_middle", x + self.linear(f"{layer}.self_attn.o_proj", h))
            h = self.norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self.linear(f"{layer}.mlp.{it}_proj", h) for it in ["gate", "up"])
            h = keep(f"b{n}_hidden", gate * (1 + np.tanh(gate / 2)) / 2 * up)
            x = keep(f"b{n}_out", x + self.linear(f"{layer}.mlp.down_proj", h))
        head = "lm_head" if "lm_head.weight" in self.weights else "model.embed_tokens"
        keep("scores", self.linear(head, self.norm("model.norm", x)))
        return seen


def check(model: str, is_fixed: bool) -> tokscope.Report:
    files = ["config.json", "model.safetensors"]
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files)
    llm = tokscope.LLM(model)
    tokens = llm.tokenize(TEXT)
    return tokscope.verify(llm, Port(Path(folder), is_fixed).run(tokens), tokens=tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--fixed", action="store_true", help="run the port without its bug")
    arguments = parser.parse_args()
    print(check(arguments.model, arguments.fixed))
