//! `verify` and `diff` on dumps that hold only outputs, and on tokens generated after a prompt.

use std::path::Path;

use anyhow::Result;
use tokscope_trace::dump::Dump;
use tokscope_trace::{Precision, Trace};
use tokscope_verify::Report;
use tokscope_verify::logprobs::{LogitSource, Outputs, judge_continuation, judge_outputs};

use crate::verdict::with_flags;

/// `None` unless `path` holds only outputs, in a form that no trace has. A file that cannot be
/// opened is left to the reader of traces, which says why.
pub fn outputs_in(
    path: &Path,
    vocab_size: usize,
    precision: Option<Precision>,
    tokens: impl FnOnce() -> Result<Option<Vec<u32>>>,
) -> Result<Option<Outputs>> {
    let Ok(dump) = Dump::open(path) else { return Ok(None) };
    Outputs::read(&dump, vocab_size, precision, tokens)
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

/// Whether a trace's tokens go on past `prompt`. They are then for [`check_continuation`] to judge.
pub fn continues(trace: &Trace, prompt: &[u32]) -> bool {
    (1..trace.tokens().len()).contains(&prompt.len()) && trace.tokens().starts_with(prompt)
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

/// `diff`, if the reference or the candidate holds only outputs. The other may be any dump that
/// has `logits`. `precision` is the candidate's.
pub fn diff_outputs(
    paths: [&Path; 2],
    precision: Option<Precision>,
    limit: Option<f64>,
) -> Result<Option<Report>> {
    let [Ok(reference), Ok(candidate)] = paths.map(Dump::open) else { return Ok(None) };
    let Some(sides) = Outputs::pair([&reference, &candidate], precision)? else { return Ok(None) };
    tokscope_verify::diff_outputs(sides, limit).map(with_flags).map(Some)
}
