"""Holds attention on each type of KV cache against the same format, written again in PyTorch.

The formats are those of docs/kv-cache.md. The codebooks are computed here, by Lloyd's algorithm.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from scripts.common import SAMPLE_TEXT, build, run, run_json

TYPES = ["f32", "f16", "q8_0", *(f"tq{bits}{form}" for form in ["", "-ip"] for bits in "4321")]
# Kernels that multiply tq4 in integers read its levels as 127ths of the largest.
ROUNDED_TQ4 = "tq4 with int8 levels"
LIMIT = 1e-4
# A value that lies on the edge between two codes may get either, which moves what follows it.
LEAST_SHARE = 0.9


def lloyd_max(bits: int) -> Tensor:
    normal = torch.distributions.Normal(0.0, 1.0)
    levels, ends = torch.linspace(-2, 2, 2**bits).double(), torch.tensor([40.0]).double()
    for _ in range(2000):
        edges = torch.cat([-ends, (levels[1:] + levels[:-1]) / 2, ends])
        levels = -normal.log_prob(edges).exp().diff() / normal.cdf(edges).diff()
    return levels


def split_mix(state: int) -> Iterator[int]:
    while True:
        state = (state + 0x9E3779B97F4A7C15) % 2**64
        mixed = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
        yield mixed ^ mixed >> 31


def rotation(dim: int, seed: int, rounds: int) -> Tensor:
    """The matrix that a row is multiplied by."""
    matrix, numbers = torch.ones(1, 1).double(), split_mix(seed)
    while len(matrix) < dim:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]).double(), matrix)
    if len(matrix) != dim:
        raise SystemExit(f"found heads of {dim} channels, expected a power of two")
    product = torch.eye(dim).double()
    for _ in range(rounds):
        signs = torch.tensor([1 - 2 * (next(numbers) >> 63) for _ in range(dim)])
        product = (product * signs) @ matrix / math.sqrt(dim)
    return product


def through_codebooks(
    heads: Tensor, books: list[tuple[Tensor, int]], seed: int = 1, in_int8: bool = False
) -> Tensor:
    """A book is its levels, and the rounds of the rotation before it."""
    if not books:
        return torch.zeros_like(heads)
    levels, matrix = books[0][0], rotation(heads.shape[-1], seed, books[0][1])
    rotated = heads @ matrix
    size = rotated.square().mean(-1, keepdim=True).sqrt()
    codes = torch.bucketize((rotated / size).contiguous(), (levels[1:] + levels[:-1]) / 2)
    if in_int8:
        levels = (levels * 127 / levels[-1]).round() * levels[-1] / 127
    found = levels[codes] * size.half()
    return (found + through_codebooks(rotated - found, books[1:], seed + 1)) @ matrix.T


def stored(heads: Tensor, name: str) -> Tensor:
    if name in ("f32", "f16"):
        return (heads.half() if name == "f16" else heads).double()
    if name == "q8_0":
        blocks = [(it, it.abs().amax(-1, keepdim=True)) for it in heads.split(32, -1)]
        parts = [(it * (127 / peak)).round() * (peak / 127).half() for it, peak in blocks]
        return torch.cat(parts, -1).double()
    dim, is_unbiased = heads.shape[-1], name.endswith("-ip")
    books = [(lloyd_max(bits), 1)] if (bits := int(name[2]) - is_unbiased) else []
    # The mean size of a coordinate of a random unit vector.
    mean = math.exp(math.lgamma(dim / 2) - math.lgamma((dim + 1) / 2)) / math.sqrt(math.pi)
    signs = torch.tensor([-1.0, 1.0]).double() / (mean * math.sqrt(dim))
    return through_codebooks(
        heads.double(), books + [(signs, 2)] * is_unbiased, in_int8=name == ROUNDED_TQ4
    )


def errors(hooks: dict[str, Tensor], layer: int, name: str, dim: int) -> Tensor:
    """One for each token and head."""
    q, k, v, found = (
        torch.unflatten(hooks[f"layers.{layer}.{point}"], 1, (-1, dim)).transpose(0, 1)
        for point in ["q_rope", "k_rope", "v", "attn"]
    )
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), stored(k, name), stored(v, name), is_causal=True, enable_gqa=True
    )
    gaps: Tensor = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    return gaps.flatten()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", help="a model without windows or caps (default: built in)")
    model = ["-m", name] if (name := parser.parse_args().model) else []
    tokscope, passed = build(), True
    config = run_json(tokscope, "inspect", *model)["config"]
    with tempfile.TemporaryDirectory() as folder:
        trace, prompt = Path(folder, "trace.safetensors"), SAMPLE_TEXT.read_text()[:400]
        for name in TYPES:
            run(tokscope, "trace", *model, "-p", prompt, "--kv-type", name, "-o", trace)
            hooks, layers = load_file(trace), range(0, config["layers"], config["layers"] // 4 + 1)
            by_form = {
                form: torch.cat([errors(hooks, it, form, config["head_dim"]) for it in layers])
                for form in [name] + [ROUNDED_TQ4] * (name == "tq4")
            }
            form, found = min(by_form.items(), key=lambda it: float(it[1].median()))
            share = float((found <= LIMIT).double().mean())
            passed &= share >= LEAST_SHARE
            print(f"{form}: {share:.1%} of heads within {LIMIT}; median {found.median():.1e}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
