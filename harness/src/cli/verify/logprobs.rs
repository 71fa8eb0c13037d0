//! `verify` on dumps that hold only outputs, and on tokens generated after a prompt.

use anyhow::Result;
use tokscope_trace::Trace;
use tokscope_trace::dump::Dump;
use tokscope_verify::Report;
use tokscope_verify::logprobs::{LogitSource, Outputs, judge_continuation, judge_outputs};

use crate::cli::other_engine::OtherEngine;
use crate::verdict::with_flags;

/// `None` unless the dump holds only outputs, in a form that no trace has.
pub fn outputs_in(
    dump: &Dump,
    vocab_size: usize,
    other: &OtherEngine,
    tokens: impl FnOnce() -> Result<Option<Vec<u32>>>,
) -> Result<Option<Outputs>> {
    let dump = dump.with_inputs_of(&other.map()?);
    let outputs = Outputs::read(&dump, vocab_size, other.precision, tokens)?;
    outputs.map(|outputs| other.allow_only_outputs().map(|()| outputs)).transpose()
}

/// `prompt` is what the dump's tokens should be, or should start with.
pub fn check_outputs(
    source: &mut dyn LogitSource,
    title: &str,
    outputs: Outputs,
    prompt: Option<&[u32]>,
) -> Result<Report> {
    let title = format!("{title} against {}", outputs.name);
    Ok(with_flags(judge_outputs(source, outputs, prompt)?).with_title(&title))
}

/// Adds to the trace's report whether greedy decoding gives its tokens after `prompt`.
pub fn check_continuation(
    source: &mut dyn LogitSource,
    trace: &Trace,
    prompt: &[u32],
    report: &mut Report,
) -> Result<()> {
    judge_continuation(source, &trace.sequence, prompt.len(), trace.precision()?, report)
}
