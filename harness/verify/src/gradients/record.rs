//! Writes the trainer's own outputs and gradients as a trace.

use anyhow::Result;
use tokscope_engine::{EngineOptions, Model, Node};
use tokscope_trace::{Sequence, TraceWriter};
use tokscope_train::{Backprop, Shown};

use super::run::{Hook, Hooks, parameters_of, run};
use crate::record::in_exact_mode;

/// In exact mode. A node that `is_wanted` brings its gradient and its parameters'.
/// Returns how many arrays it wrote.
pub fn record(
    model: &Model,
    options: &EngineOptions,
    sequence: &Sequence,
    is_wanted: impl Fn(&Node) -> bool,
    writer: &mut TraceWriter,
) -> Result<usize> {
    Backprop::check(model)?;
    let mut backprop = Backprop::new(model, parameters_of(model), &in_exact_mode(options))?;
    let (hooks, mut count) = (run(&mut backprop, sequence, &Hooks::new(), |_, _| ())?, 0);
    for node in model.graph().nodes().iter().filter(|node| is_wanted(node)) {
        for (hook, shown) in [
            (Hook::Output(node.id), Shown::Output(node)),
            (Hook::Gradient(node.id), Shown::Gradient(node)),
        ] {
            let Some(rows) = hooks.get(&hook) else { continue };
            writer.append_named(&shown.name(), node.width, rows)?;
            count += 1;
        }
    }
    for (parameter, gradient) in backprop.parameters().all().iter().zip(backprop.gradients()) {
        if is_wanted(&model.graph()[parameter.users[0].0]) {
            writer.add_matrix(
                &Shown::ParameterGradient(parameter).name(),
                parameter.columns,
                gradient,
            )?;
            count += 1;
        }
    }
    Ok(count)
}
