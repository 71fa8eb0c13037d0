//! A model as a list of steps that can be run again on another engine's values.

mod engine;
mod recording;

use anyhow::{Result, bail};
use tokscope_trace::Trace;

use crate::verdict::kinds::role_of;
pub use engine::{EngineReference, isolate};
pub use recording::Recording;

/// What is known of one hook without running the model.
#[derive(Clone, Debug, Default, serde::Deserialize)]
pub struct Step {
    pub name: String,
    /// Other names of the same values.
    pub aliases: Vec<String>,
    pub width: usize,
    /// The indices of earlier steps.
    pub inputs: Vec<usize>,
    pub head_size: Option<usize>,
    pub operand: Option<Operand>,
    /// For queries and keys, the numbers of channels that RoPE may turn in a head.
    pub rotated: Vec<usize>,
    /// For queries and keys, the scale of their product.
    pub scale: Option<f64>,
    /// The key heads and the value heads of each, where GGUF has the first of every group, then the
    /// second of every group, and so on.
    pub tiled_heads: Option<[usize; 2]>,
    /// Engines lay it out in too many ways for its values to identify it.
    pub needs_a_name: bool,
    /// It only selects some of its input's values.
    pub is_part: bool,
    pub has_matrix: bool,
    /// Its row is each head's weight for each key.
    pub is_attention_weights: bool,
    /// This and the rest serve a reference that [judges by replay](crate::replayed). The longest sum that it may hold.
    pub terms: usize,
    /// The sliding window of its attention, in tokens.
    pub window: Option<usize>,
    /// What the reference can do wrongly here, on request. Each completes "… matches when".
    pub mistakes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operand {
    Queries,
    Keys,
}

impl Step {
    pub fn role(&self) -> (String, Option<usize>) {
        role_of(&self.name)
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.name == name || self.aliases.iter().any(|alias| alias == name)
    }
}

pub trait Reference {
    /// In the order of execution.
    fn steps(&self) -> &[Step];

    /// Every step's own output, when those that `values` holds are replaced as they are made.
    fn replay(&mut self, values: &Trace) -> Result<Trace>;

    /// False for a recording, which ignores the values.
    fn can_replace(&self) -> bool {
        true
    }
}

/// Gives a trace the rows that it has only for the last tokens. Against a recording they are zeros.
pub fn fill_tails(trace: &mut Trace, reference: &mut dyn Reference) -> Result<()> {
    if trace.tails().is_empty() {
        return Ok(());
    }
    if !reference.can_replace() {
        trace.pad_tails();
        return Ok(());
    }
    let width_of =
        |name: &str| reference.steps().iter().find(|it| it.name == name).map(|it| it.width);
    let values = trace.keeping(|name| width_of(name) == trace.width(name));
    trace.fill_tails(&reference.replay(&values)?)
}

/// Refuses ids that a model of this size lacks. `name` is the file's.
pub(crate) fn check_ids<'a>(
    name: &str,
    ids: impl IntoIterator<Item = &'a u32>,
    vocab_size: usize,
) -> Result<()> {
    match ids.into_iter().find(|&&id| id as usize >= vocab_size) {
        Some(id) => bail!(
            "{name}: found token {id}, expected ids below {vocab_size}; use a dump of this model"
        ),
        None => Ok(()),
    }
}
