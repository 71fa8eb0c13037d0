//! What each file format calls each tensor.

use crate::kernels::tensor::RowOrder;
use crate::model::config::Config;
use crate::model::family::Family;
use crate::model::hook::Point;
use crate::model::network::Slot;

/// The hook that a tensor serves, its name in GGUF, and its name in transformers.
const NAMES: [(Point, &str, &str); 16] = [
    (Point::Embed, "token_embd", "model.embed_tokens"),
    (Point::AttnNorm, "attn_norm", "input_layernorm"),
    (Point::Q, "attn_q", "self_attn.q_proj"),
    (Point::K, "attn_k", "self_attn.k_proj"),
    (Point::V, "attn_v", "self_attn.v_proj"),
    (Point::QNorm, "attn_q_norm", "self_attn.q_norm"),
    (Point::KNorm, "attn_k_norm", "self_attn.k_norm"),
    (Point::AttnOut, "attn_output", "self_attn.o_proj"),
    (Point::AttnOutNorm, "post_attention_norm", "post_attention_layernorm"),
    (Point::FfnNorm, "ffn_norm", "post_attention_layernorm"),
    (Point::FfnGate, "ffn_gate", "mlp.gate_proj"),
    (Point::FfnUp, "ffn_up", "mlp.up_proj"),
    (Point::FfnOut, "ffn_down", "mlp.down_proj"),
    (Point::FfnOutNorm, "post_ffw_norm", "post_feedforward_layernorm"),
    (Point::FinalNorm, "output_norm", "model.norm"),
    (Point::Logits, "output", "lm_head"),
];

/// Projections that a file may stack in one tensor, in their order, with its two names.
const FUSED: [(&[Point], &str, &str); 2] = [
    (&[Point::Q, Point::K, Point::V], "attn_qkv", "self_attn.qkv_proj"),
    (&[Point::FfnGate, Point::FfnUp], "ffn_up", "mlp.gate_up_proj"),
];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Naming {
    Gguf,
    Transformers,
}

impl Naming {
    pub fn name(self, slot: Slot, family: Family) -> String {
        let row = NAMES.iter().find(|(point, ..)| *point == slot.hook.point());
        let &(point, gguf, mut transformers) =
            row.expect("only operations with weights have slots");
        if point == Point::FfnNorm && family.norms_outputs() {
            transformers = "pre_feedforward_layernorm";
        }
        self.in_full(slot, gguf, transformers)
    }

    /// The name of the stacked tensor that would hold a slot, and all its parts.
    pub fn fused(self, slot: Slot) -> Option<(String, &'static [Point])> {
        let (parts, gguf, transformers) =
            FUSED.iter().find(|it| it.0.contains(&slot.hook.point()))?;
        Some((self.in_full(slot, gguf, transformers), parts))
    }

    fn in_full(self, slot: Slot, gguf: &str, transformers: &str) -> String {
        let (layers, stem) = match self {
            Self::Gguf => ("blk", gguf),
            Self::Transformers => ("model.layers", transformers),
        };
        let part = if slot.is_bias { "bias" } else { "weight" };
        match slot.hook.layer() {
            Some(layer) => format!("{layers}.{layer}.{stem}.{part}"),
            None => format!("{stem}.{part}"),
        }
    }

    /// llama.cpp rotates neighbouring channels of a Llama's head, so its files reorder Q and K.
    pub fn row_order(self, slot: Slot, config: &Config) -> RowOrder {
        let head_dim = config.head_dim;
        match (self, slot.hook.point()) {
            (Self::Gguf, Point::Q | Point::K) if config.family.interleaves_heads() => {
                RowOrder::InterleavedHalves(head_dim)
            }
            _ => RowOrder::Natural,
        }
    }
}
