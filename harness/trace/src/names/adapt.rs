//! Adapts a preset to a model. The presets are written for Llama, and other families' graphs differ.

use anyhow::Result;

use super::{NameMap, Rule, families};
use crate::known::Known;
use crate::view::{Change, View};

/// Gemma 2 and 3 have four norms in a layer, and use one of Llama's names for another of them.
const SANDWICH_NORMS: &str = include_str!("presets/transformers-sandwich.json");
/// llama.cpp's names for the embeddings of a model such as GPT-2.
const LEARNED_POSITIONS: [(&str, &str); 4] = [
    ("embd", "token_embed"),
    ("inp_embd", "token_embed"),
    ("pos_embd", "position_embed"),
    ("inpL", "embed"),
];

impl NameMap {
    /// `found` is a dump's names.
    pub(crate) fn adapted_to(mut self, known: &Known, found: &[&str]) -> Result<Self> {
        let family = known.family.as_deref();
        let has_sandwich_norms = matches!(family, Some("gemma2" | "gemma3"))
            || found.iter().any(|name| name.contains("_feedforward_layernorm"));
        if self.is_transformers() && has_sandwich_norms {
            self.names.retain(|rule| !rule.theirs.contains("post_attention_layernorm"));
            // The model's own output has the soft cap, which its last module's lacks.
            self.names.retain(|rule| rule.theirs != "lm_head" || !found.contains(&"logits"));
            self.names.extend(Self::parse(SANDWICH_NORMS.as_bytes())?.names);
        }
        // With a parallel residual, the second norm reads the layer's input.
        if self.is_transformers() && known.has_role("resid_mid") == Some(false) {
            self.forget("resid_mid");
        }
        if self.is_transformers() {
            self.adapt_to_family(families::OF_TRANSFORMERS, known);
            self.divide_head(known.logit_divisor, found);
        }
        if self.preset == Some("llama.cpp") {
            self.adapt_llama_cpp(known, found);
        }
        Ok(self)
    }

    /// Granite divides the logits after its last module.
    fn divide_head(&mut self, divisor: Option<f64>, found: &[&str]) {
        let Some(divisor) = divisor else { return };
        self.names.retain(|rule| rule.theirs != "lm_head" || !found.contains(&"logits"));
        for rule in self.names.iter_mut().filter(|rule| rule.theirs == "lm_head") {
            rule.view = rule.view.then(Change::Divide(divisor));
        }
    }

    /// Returns whether the table has the model's family.
    fn adapt_to_family(&mut self, table: &str, known: &Known) -> bool {
        let hooks = if known.hooks.is_empty() { &known.peer_names } else { &known.hooks };
        let rules =
            known.family.as_ref().and_then(|it| families::rules(table, it, &self.names, hooks));
        rules.map(|rules| self.names = rules).is_some()
    }

    fn adapt_llama_cpp(&mut self, known: &Known, found: &[&str]) {
        if known.interleaves_heads == Some(false) {
            self.interleaved.clear();
        }
        if self.adapt_to_family(families::OF_LLAMA_CPP, known) {
            return;
        }
        let family = known.family.as_deref();
        // Where positions are added to it, the lookup is not yet the input of layer 0.
        if known.has_role("position_embed").unwrap_or(found.contains(&"pos_embd")) {
            self.forget("embed");
            self.names.extend(LEARNED_POSITIONS.map(|(theirs, ours)| Rule {
                theirs: theirs.into(),
                ours: ours.into(),
                view: View::default(),
            }));
        }
        // With a parallel residual, its last node of that name has the layer's input added.
        if known.has_role("resid_mid").map_or(family == Some("gptneox"), |has| !has) {
            self.forget("ffn_out");
        }
        match family {
            // Its node of that name holds the gate too.
            Some("phi3") => self.forget("ffn_up"),
            // Its node of that name is the mixer's output, before the residual stream is added.
            Some("jamba") => self.forget("resid_mid"),
            _ => {}
        }
    }

    /// Drops the rules that lead to this hook, in any layer.
    fn forget(&mut self, role: &str) {
        self.names.retain(|rule| rule.ours.rsplit('.').next() != Some(role));
    }
}
