//! What a trace file calls things.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use indexmap::IndexSet;

pub const FORMAT: &str = "tokscope-trace";
pub const VERSION: &str = "1";
/// The tensors that hold a trace's input rather than activations.
pub const INPUTS: [&str; 2] = ["tokens", "positions"];
/// As in NumPy.
const MOST_DIMENSIONS: usize = 64;

pub type Metadata = BTreeMap<String, String>;

/// The names in the order of execution, if the metadata lists them.
pub fn recorded_order(metadata: &Metadata) -> Option<IndexSet<String>> {
    serde_json::from_str::<Vec<String>>(metadata.get("order")?).ok().map(IndexSet::from_iter)
}

/// Refuses a name under which a file could not hold activations.
pub fn check_hook_name(name: &str) -> Result<()> {
    let example = "use a name such as embed, layers.0.q or logits";
    ensure!(!name.is_empty(), "a hook's name is empty; {example}");
    ensure!(
        !INPUTS.contains(&name) && name != "__metadata__",
        "the name {name:?} is reserved by the trace format; {example}"
    );
    Ok(())
}

pub fn check_rank(rank: usize) -> Result<(), String> {
    match rank {
        ..=MOST_DIMENSIONS => Ok(()),
        _ => Err(format!(
            "has {rank} dimensions, expected at most {MOST_DIMENSIONS}; it is damaged, so write it again"
        )),
    }
}
