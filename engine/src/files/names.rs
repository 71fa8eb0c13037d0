//! What each file format calls each tensor.

use crate::kernels::tensor::RowOrder;
use crate::model::hook::Point;
use crate::model::network::Slot;

/// The hook that a tensor serves, its name in GGUF, and its name in transformers.
const NAMES: [(Point, &str, &str); 12] = [
    (Point::Embed, "token_embd", "model.embed_tokens"),
    (Point::AttnNorm, "attn_norm", "input_layernorm"),
    (Point::Q, "attn_q", "self_attn.q_proj"),
    (Point::K, "attn_k", "self_attn.k_proj"),
    (Point::V, "attn_v", "self_attn.v_proj"),
    (Point::AttnOut, "attn_output", "self_attn.o_proj"),
    (Point::FfnNorm, "ffn_norm", "post_attention_layernorm"),
    (Point::FfnGate, "ffn_gate", "mlp.gate_proj"),
    (Point::FfnUp, "ffn_up", "mlp.up_proj"),
    (Point::FfnOut, "ffn_down", "mlp.down_proj"),
    (Point::FinalNorm, "output_norm", "model.norm"),
    (Point::Logits, "output", "lm_head"),
];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Naming {
    Gguf,
    Transformers,
}

impl Naming {
    pub fn name(self, slot: Slot) -> String {
        let row = NAMES.iter().find(|(point, ..)| *point == slot.hook.point());
        let (_, gguf, transformers) = row.expect("only operations with weights have slots");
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
    pub fn row_order(self, slot: Slot, head_dim: usize) -> RowOrder {
        match (self, slot.hook.point()) {
            (Self::Gguf, Point::Q | Point::K) => RowOrder::InterleavedHalves(head_dim),
            _ => RowOrder::Natural,
        }
    }
}
