//! What a trace file calls things.

use anyhow::{Result, ensure};

pub const FORMAT: &str = "tokscope-trace";
pub const VERSION: &str = "1";
/// The tensors that hold a trace's input rather than activations.
pub const INPUTS: [&str; 2] = ["tokens", "positions"];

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
