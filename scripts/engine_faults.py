"""Faults patched into a copy of the engine's source. $PLANTED_FAULT switches one on."""

from dataclasses import dataclass
from pathlib import Path

from common import build_patched
from fault import Fault

SWITCH = """
fn planted(index: usize) -> bool {
    static CHOSEN: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
    *CHOSEN.get_or_init(|| std::env::var("PLANTED_FAULT").ok()?.parse().ok()) == Some(index)
}
"""


@dataclass
class EngineFault(Fault):
    file: str
    # An expression of the source, and the one to put in its place.
    right: str
    wrong: str
    kernels: str = "avx2"


PRODUCTS = ["layers.0.q", "*[.qkv]", "*_out", "*ffn_gate", "*ffn_up"]

# fmt: off
ENGINE_FAULTS = [
    EngineFault("The Q8_0 kernel 0.1% too large", "SmolLM2 Q8_0", [*PRODUCTS, "logits"],
                "scale of 1.001$", "kernels/avx2/panels.rs", "_mm256_set1_ps(input.scale)",
                "_mm256_set1_ps(input.scale * if B::SCHEME.bits == 8 { 1.001 } else { 1.0 })"),
    EngineFault("Q4_K minimums left out of the kernel", "SmolLM2 Q4_K_M",
                ["layers.3.ffn_out", "*.ffn_out"], "minimums are left out",
                "kernels/avx2/panels.rs", "_mm256_set1_ps(input.sum)", "_mm256_setzero_ps()"),
    EngineFault("Q4_K scales unpacked wrongly for the kernel", "built-in Q4_K_M", PRODUCTS,
                "without their top two bits", "kernels/panel.rs", "from.run_scales[index] as u8",
                "(from.run_scales[index] as u8) & if index < 4 { 63 } else { 15 }"),
    EngineFault("Activations truncated, not rounded", "mixed", [*PRODUCTS, "logits"], None,
                "kernels/scalar.rs", "nearest(value * inverse, -127.0, 127.0)",
                "(value * inverse).trunc()", kernels="scalar"),
    EngineFault("The float kernel's tail dropped", "odd", [*PRODUCTS, "logits"],
                "last 2 input channels", "kernels/lanes/floats.rs", "whole..columns", "0..0"),
    EngineFault("Decode forgets the cache's first page", "SmolLM2", ["layers.0.attn", "*.attn"],
                None, "kernels/attention.rs", "common.clone()",
                "(if tokens == 1 && segment == 0 && common.end > 64 { 64 } else { 0 })"
                "..common.end"),
    EngineFault("Segments of attention merged without rescaling", "built-in", ["*.attn"], None,
                "kernels/attention.rs", "(-(*peak - new_peak).abs()).exp()", "1.0"),
    EngineFault("The rotation turns the wrong way", "SmolLM2", ["*.q_rope", "*.k_rope"],
                "engine matches when the rotation turns the wrong way", "model/rope.rs",
                "angle.sin()", "-angle.sin()"),
    EngineFault("The configured epsilon ignored", "biased", ["layers.0.attn_norm", "*_norm"],
                "engine matches when the norm's epsilon is 1e-5", "model/pass/mod.rs",
                "self.network.config.norm_epsilon", "1e-5"),
    EngineFault("GGUF's order of Q and K rows ignored", "mixed", ["layers.0.q", "*.[qk]"],
                "layout", "files/names.rs", "RowOrder::InterleavedHalves(head_dim)",
                "RowOrder::Natural"),
    EngineFault("Grouped tokens not put back in order", "mixtral",
                ["layers.0.expert_gate", "*.expert_up", "*.expert_out", "*.expert_gate"], None,
                "kernels/routed.rs", "places[choice] * rows", "choice * rows"),
    EngineFault("The scan kernel's softplus cut short", "mamba", ["*.ssm_scan"], None,
                "kernels/lanes/scan.rs", "2.0 / odd", "if odd > 5.0 { 0.0 } else { 2.0 / odd }"),
]
# fmt: on


def build_faulty_engine() -> Path:
    edits = [("lib.rs", "mod blocks;", SWITCH + "mod blocks;")]
    for index, fault in enumerate(ENGINE_FAULTS):
        switched = f"(if crate::planted({index}) {{ {fault.wrong} }} else {{ {fault.right} }})"
        edits.append((fault.file, fault.right, switched))
    return build_patched(edits)
