//! What each file format calls each tensor, and which it stacks in one.

use crate::kernels::tensor::RowOrder;
use crate::model::config::Config;
use crate::model::family::Family;
use crate::model::hook::Point::{self, *};
use crate::model::network::Slot;

/// The hook that a tensor serves, its name in GGUF, and its name in transformers.
const NAMES: [(Point, &str, &str); 23] = [
    (Embed, "token_embd", "model.embed_tokens"),
    (AttnNorm, "attn_norm", "input_layernorm"),
    (Q, "attn_q", "self_attn.q_proj"),
    (K, "attn_k", "self_attn.k_proj"),
    (V, "attn_v", "self_attn.v_proj"),
    (QNorm, "attn_q_norm", "self_attn.q_norm"),
    (KNorm, "attn_k_norm", "self_attn.k_norm"),
    (AttnOut, "attn_output", "self_attn.o_proj"),
    (AttnOutNorm, "post_attention_norm", "post_attention_layernorm"),
    (SsmConv, "ssm_conv1d", "mamba.conv1d"),
    (SsmDtNorm, "ssm_dt_norm", "mamba.dt_layernorm"),
    (SsmBNorm, "ssm_b_norm", "mamba.b_layernorm"),
    (SsmCNorm, "ssm_c_norm", "mamba.c_layernorm"),
    (SsmDt, "ssm_dt", "mamba.dt_proj"),
    (SsmOut, "ssm_out", "mamba.out_proj"),
    (FfnNorm, "ffn_norm", "post_attention_layernorm"),
    (FfnGate, "ffn_gate", "mlp.gate_proj"),
    (FfnUp, "ffn_up", "mlp.up_proj"),
    (Router, "ffn_gate_inp", "mlp.gate"),
    (FfnOut, "ffn_down", "mlp.down_proj"),
    (FfnOutNorm, "post_ffw_norm", "post_feedforward_layernorm"),
    (FinalNorm, "output_norm", "model.norm"),
    (Logits, "output", "lm_head"),
];

/// Projections that a file may stack in one tensor, in their order, with its two names.
const STACKS: [(&[Point], &str, &str); 4] = [
    (&[Q, K, V], "attn_qkv", "self_attn.qkv_proj"),
    (&[FfnGate, FfnUp], "ffn_up", "mlp.gate_up_proj"),
    (&[SsmIn, SsmGate], "ssm_in", "mamba.in_proj"),
    (&[SsmDtLow, SsmB, SsmC], "ssm_x", "mamba.x_proj"),
];

/// Where a family's names in transformers differ from those above, in the order of replacement.
fn respellings(family: Family) -> &'static [(&'static str, &'static str)] {
    match family {
        Family::Mamba => &[
            ("model.embed_tokens", "backbone.embeddings"),
            ("model.norm", "backbone.norm_f"),
            ("model.", "backbone."),
            ("input_layernorm", "norm"),
            ("mamba.", "mixer."),
        ],
        Family::Jamba => &[
            ("model.norm", "model.final_layernorm"),
            ("post_attention_layernorm", "pre_ff_layernorm"),
            ("mlp.gate.", "mlp.router."),
            ("mlp.", "feed_forward."),
        ],
        _ => &[],
    }
}

/// Some consecutive rows of a stored tensor, or elements of a stored vector.
pub(crate) struct Place {
    pub name: String,
    /// Of the whole tensor.
    pub shape: Vec<usize>,
    pub first: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Naming {
    Gguf,
    Transformers,
}

impl Naming {
    /// Where files may keep a slot of this shape, the usual place first.
    pub fn places(self, slot: Slot, shape: &[usize], config: &Config) -> Vec<Place> {
        let (point, family) = (slot.hook.point(), config.family);
        let whole = |name| Place { name, shape: shape.into(), first: 0 };
        if point.is_per_expert() {
            return self.places_of_expert(slot, [shape[0], shape[1]], config);
        }
        let Some((parts, gguf, transformers)) = STACKS.iter().find(|it| it.0.contains(&point))
        else {
            let mut place = whole(self.name(slot, family));
            if (self, point, slot.is_bias) == (Self::Transformers, SsmConv, false) {
                place.shape.insert(1, 1);
            }
            return vec![place];
        };
        let rows_in = |parts: &[Point]| parts.iter().map(|&part| config.width(part)).sum::<usize>();
        let stacked = Place {
            name: self.in_full(slot, family, [gguf, transformers]),
            shape: [&[rows_in(parts)], &shape[1..]].concat(),
            first: rows_in(&parts[..parts.partition_point(|&part| part < point)]),
        };
        match (parts[0], family.fuses_projections()) {
            (Q, true) => vec![stacked, whole(self.name(slot, family))],
            (Q, false) => vec![whole(self.name(slot, family)), stacked],
            // In GGUF, stacked gate and up have the name that up has elsewhere.
            (FfnGate, false) => vec![whole(self.name(slot, family))],
            _ => vec![stacked],
        }
    }

    /// Experts lie in one tensor or each in its own, and gate and up together or apart.
    fn places_of_expert(
        self,
        slot: Slot,
        [rows, columns]: [usize; 2],
        config: &Config,
    ) -> Vec<Place> {
        let (expert, count, family) = (slot.expert, config.width(Router), config.family);
        let (stem, in_mixtral, half) = match slot.hook.point() {
            ExpertGate => ("gate", "w1", Some(0)),
            ExpertUp => ("up", "w3", Some(1)),
            _ => ("down", "w2", None),
        };
        let name = |stem: &str| self.in_full(slot, family, [stem; 2]);
        let own = |stem: String| Place { name: name(&stem), shape: vec![rows, columns], first: 0 };
        let shared = |name: String, half: Option<usize>| {
            let each = rows * half.map_or(1, |_| 2);
            Place {
                name,
                shape: vec![count, each, columns],
                first: expert * each + half.unwrap_or(0) * rows,
            }
        };
        let together = if half.is_some() { "gate_up" } else { stem };
        match self {
            Self::Gguf => vec![
                shared(name(&format!("ffn_{stem}_exps")), None),
                shared(name(&format!("ffn_{together}_exps")), half),
                own(format!("ffn_{stem}.{expert}")),
            ],
            Self::Transformers => vec![
                own(format!(
                    "mlp.experts.{expert}.{}",
                    if family == Family::Llama {
                        in_mixtral.into()
                    } else {
                        format!("{stem}_proj")
                    }
                )),
                shared(name(&format!("mlp.experts.{together}_proj")).replace(".weight", ""), half),
            ],
        }
    }

    /// For a slot that has a tensor to itself.
    pub fn name(self, slot: Slot, family: Family) -> String {
        let point = slot.hook.point();
        if point == SsmScan {
            let names = if slot.is_bias { ["ssm_d", "mamba.D"] } else { ["ssm_a", "mamba.A_log"] };
            return self
                .in_full(Slot { is_bias: false, ..slot }, family, names)
                .replace(".weight", "");
        }
        let row = NAMES.iter().find(|(known, ..)| *known == point);
        let &(_, gguf, mut transformers) = row.expect("only operations with weights have slots");
        if point == FfnNorm && family.norms_outputs() {
            transformers = "pre_feedforward_layernorm";
        }
        self.in_full(slot, family, [gguf, transformers])
    }

    fn in_full(self, slot: Slot, family: Family, [gguf, transformers]: [&str; 2]) -> String {
        let (layers, stem, respellings) = match self {
            Self::Gguf => ("blk", gguf, &[][..]),
            Self::Transformers => ("model.layers", transformers, respellings(family)),
        };
        let part = if slot.is_bias { "bias" } else { "weight" };
        let name = match slot.hook.layer() {
            Some(layer) => format!("{layers}.{layer}.{stem}.{part}"),
            None => format!("{stem}.{part}"),
        };
        respellings.iter().fold(name, |name, (old, new)| name.replace(old, new))
    }

    /// The name that the tables above know a stored tensor by.
    pub fn usual_spelling(name: &str) -> String {
        name.replace(".block_sparse_moe.", ".mlp.")
            .replace("backbone.embedding.", "backbone.embeddings.")
    }

    /// llama.cpp rotates neighbouring channels of a Llama's head, so its files reorder Q and K.
    pub fn row_order(self, slot: Slot, config: &Config) -> RowOrder {
        let head_dim = config.head_dim;
        match (self, slot.hook.point()) {
            (Self::Gguf, Q | K) if config.family.interleaves_heads() => {
                RowOrder::InterleavedHalves(head_dim)
            }
            _ => RowOrder::Natural,
        }
    }
}
