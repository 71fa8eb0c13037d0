"""Faults in the engine. `engine/src/backend/cpu/planted_faults.rs` plants them."""

import os
from dataclasses import dataclass
from pathlib import Path

from scripts.common import ROOT, build, seeded
from scripts.faults.fault import Fault


@dataclass
class EngineFault(Fault):
    # The value of $PLANTED_FAULT.
    switch: str
    # Whether a sweep's own check must fail too. Its seven tokens show no fault in a long past.
    fails_a_sweep: bool = True


MATMULS = ["layers.0.q", "*[.qkv]", "*_out", "*ffn_gate", "*ffn_up"]

# fmt: off
ENGINE_FAULTS = [
    EngineFault("The Q8_0 kernel 0.1% too large", "SmolLM2 Q8_0", [*MATMULS, "logits"],
                "scale of 1.001$", "q8-too-large"),
    EngineFault("Q4_K minimums left out of the kernel", "SmolLM2 Q4_K_M",
                ["layers.3.ffn_out", "*.ffn_out"], "minimums are left out", "q4k-without-minimums"),
    EngineFault("Q4_K scales unpacked wrongly for the kernel", "built-in Q4_K_M", MATMULS,
                "without their top two bits", "q4k-scales-cut"),
    EngineFault("Activations truncated, not rounded", "mixed", [*MATMULS, "logits"], None,
                "activations-truncated"),
    EngineFault("The float kernel's tail dropped", "odd", [*MATMULS, "logits"],
                "last 2 input channels", "float-tail-dropped"),
    EngineFault("Decode forgets the cache's first page", "SmolLM2", ["layers.0.attn", "*.attn"],
                "dropped live tokens, 0 to 63", "first-page-forgotten", fails_a_sweep=False),
    EngineFault("Segments of attention merged without rescaling", "built-in", ["*.attn"],
                "merged without rescaling", "segments-not-rescaled", fails_a_sweep=False),
    EngineFault("The rotation turns the wrong way", "SmolLM2", ["*.q_rope", "*.k_rope"],
                "engine matches when the rotation turns the wrong way", "rope-reversed"),
    EngineFault("The configured epsilon ignored", "biased", ["layers.0.attn_norm", "*_norm"],
                "engine matches when the norm's epsilon is 1e-5", "epsilon-ignored"),
    EngineFault("GGUF's order of Q and K rows ignored", "built-in", ["layers.0.q", "*.[qk]"],
                "layout", "row-order-ignored"),
    EngineFault("Grouped tokens not put back in order", "mixtral",
                ["layers.0.expert_gate", "*.expert_up", "*.expert_out", "*.expert_gate"], None,
                "tokens-left-grouped"),
    EngineFault("The scan kernel's softplus cut short", "mamba", ["*.ssm_scan"], None,
                "softplus-cut-short"),
]
# fmt: on


def build_faulty_engine() -> Path:
    """Apart from the healthy binary. $TOKSCOPE_FAULTY names one that is built already."""
    if named := os.environ.get("TOKSCOPE_FAULTY"):
        return Path(named).resolve()
    target = seeded(ROOT / "target/planted-faults")
    return build(ROOT, "--features", "tokscope/planted-faults", "--target-dir", str(target))
