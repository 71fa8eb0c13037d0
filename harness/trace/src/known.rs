//! What is known of a model apart from its dump.

use std::collections::BTreeSet;

/// A token's row of a matrix, if it has one.
pub type RowOfToken = Box<dyn Fn(u32) -> Option<Vec<f32>>>;

/// What the caller knows and a dump may lack.
#[derive(Default)]
pub struct Known {
    /// The names of the model's hooks, including those that have no typed form.
    pub hooks: BTreeSet<String>,
    /// The names in another trace of the model. They may be hooks, or anything else.
    pub peer_names: BTreeSet<String>,
    /// The ids, for a dump that has none.
    pub tokens: Option<Vec<u32>>,
    /// Channels in a head.
    pub head_dim: Option<usize>,
    /// The value of `general.architecture` in GGUF.
    pub family: Option<String>,
    /// Whether llama.cpp alternates the two halves of this model's Q and K heads.
    pub interleaves_heads: Option<bool>,
    /// The soft cap on the logits.
    pub logit_cap: Option<f64>,
    /// What the model divides its logits by.
    pub logit_divisor: Option<f64>,
    /// The family has a soft cap on its logits, of a size that nothing states.
    pub has_unknown_cap: bool,
    /// The embedding, in families where transformers 4 scales its rows outside the module.
    pub embedding_scaled_later: Option<RowOfToken>,
}

impl Known {
    /// Whether the model has a hook such as `resid_mid`, in any layer. `None` without a model.
    pub(crate) fn has_role(&self, role: &str) -> Option<bool> {
        let mut roles = self.hooks.iter().map(|name| name.rsplit('.').next());
        (!self.hooks.is_empty()).then(|| roles.any(|it| it == Some(role)))
    }
}
