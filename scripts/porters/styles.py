"""Each porter's habits: layouts, rounding, what gets dumped and how it is named."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Style:
    container: Literal["npy", "npz", "safetensors"]
    # A pattern with {role} and {layer} or {ordinal}. None gives opaque names in a shuffled order.
    naming: str | None
    # Where bf16 rounds. eager: also inside norms and attention. kernel: each operation's output.
    # stream: the same, but the residual stream stays in f32.
    rounding: Literal["eager", "kernel", "stream"] = "kernel"
    round_weights: bool = True
    # flat: [tokens, heads * d]. split: [tokens, heads, d]. first: [heads, tokens, d].
    heads: Literal["flat", "split", "first"] = "flat"
    fused_qkv: bool = False
    fused_gate_up: bool = False
    interleaved: bool = False
    scale_in_q: bool = False
    last_logits: bool = False
    fortran: bool = False
    batch_axis: bool = False
    pad_tokens: int = 1
    pad_vocabulary: int = 1
    # Roles that this porter leaves out, and those of OPTIONAL that this porter adds.
    skips: tuple[str, ...] = ()
    adds: tuple[str, ...] = ()


# No fault is blamed on these.
EXTRAS = ("mask", "cos", "sin", "slopes", "positions", "expert_ids")
OPTIONAL = (*EXTRAS, "probabilities")

STYLES = {
    "opt": Style("npy", "{role}_{layer}", "eager", heads="first", scale_in_q=True, adds=("mask",)),
    "bloom": Style(
        "npz", "h{layer}.{role}", "eager", fused_qkv=True, batch_axis=True, adds=("slopes",)
    ),
    "gptj": Style("safetensors", None, heads="split", pad_vocabulary=64, adds=("cos", "sin")),
    "falcon": Style(
        "npy", "L{layer:02}-{role}", "stream", heads="first", fused_qkv=True, last_logits=True
    ),
    "phi": Style(
        "npz",
        "{role}.{ordinal}",
        round_weights=False,
        heads="first",
        adds=("probabilities", "mask"),
    ),
    "olmo2": Style("safetensors", "blk.{layer}.{role}", "eager", fused_gate_up=True, pad_tokens=8),
    "cohere": Style("npy", None, round_weights=False, heads="split", fortran=True),
    "starcoder2": Style(
        "npz", "{role}-{layer}", "stream", interleaved=True, last_logits=True, adds=("positions",)
    ),
    "stablelm": Style(
        "safetensors",
        "net.{layer}.{role}.out",
        "eager",
        heads="first",
        batch_axis=True,
        skips=("q", "k", "gate", "up", "attn_out", "ffn_out"),
    ),
    "granite": Style(
        "npy",
        "{layer}_{role}",
        fused_qkv=True,
        fused_gate_up=True,
        interleaved=True,
        scale_in_q=True,
        pad_vocabulary=128,
    ),
    "mpt": Style("npz", None, "stream", False, fused_qkv=True, fortran=True, skips=("up",)),
    "olmoe": Style(
        "safetensors", "{role}_l{layer}", heads="split", adds=("expert_ids", "cos", "sin")
    ),
}

LLAMA_STYLES = [
    Style("npy", "{role}-{layer}", heads="first", adds=("positions",)),
    Style("npz", "b{layer}.{role}", fused_qkv=True, fused_gate_up=True, last_logits=True),
    Style("safetensors", "{role}.{layer}", heads="split", interleaved=True),
    Style("npz", None, scale_in_q=True, fortran=True, pad_vocabulary=64),
]
