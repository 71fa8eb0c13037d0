use std::path::PathBuf;

use anyhow::{Result, ensure};
use tokscope_trace::Trace;
use tokscope_trace::dump::Dump;
use tokscope_trace::foreign::Known;
use tokscope_verify::BesideHooks;
use tokscope_verify::logprobs::Outputs;
use tokscope_verify::reference::Recording;
use tokscope_verify::{Report, diff_outputs, known_of_trace};

use super::Outcome;
use super::options::VerdictOutput;
use super::other_engine::{Against, OtherEngine};
use crate::verdict::with_flags;

#[derive(clap::Args)]
pub struct Arguments {
    /// The trace that is taken to be right
    reference: PathBuf,
    /// The trace to judge, or another engine's dump
    candidate: PathBuf,
    #[command(flatten)]
    other: OtherEngine,
    /// The largest relative error of a token's row [default: from the traces' precision]
    #[arg(long, value_name = "X")]
    limit: Option<f64>,
    #[command(flatten)]
    output: VerdictOutput,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    if let Some(limit) = arguments.limit {
        ensure!((0.0..=1e6).contains(&limit), "--limit is {limit}, expected 0 to 1e6");
    }
    let other = &arguments.other;
    other.prepare()?;
    let dumps = [Dump::open(&arguments.reference)?, Dump::open(&arguments.candidate)?];
    arguments.output.prepare()?;
    let map = other.map()?;
    let with_inputs = dumps.each_ref().map(|dump| dump.with_inputs_of(&map));
    let report = match Outputs::pair(with_inputs.each_ref(), other.precision)? {
        Some(sides) => {
            other.allow_only_outputs()?;
            diff_outputs(sides, arguments.limit)?
        }
        None => diff_hooks(&dumps, other, arguments.limit)?,
    };
    arguments.output.deliver(&with_flags(report))
}

fn diff_hooks(dumps: &[Dump; 2], other: &OtherEngine, limit: Option<f64>) -> Result<Report> {
    let outputs = [other.outputs_beside_hooks(&dumps[0])?, other.outputs_beside_hooks(&dumps[1])?];
    let [reference, candidate] = outputs.each_ref().map(BesideHooks::hooks);
    let mut reference = match reference.is_trace() {
        true => Trace::of_own_dump(&reference)?,
        false => {
            other.open(&reference, &|| Ok(known_of(&reference, &candidate, !other.has_a_map())))?
        }
    };
    reference.pad_tails();
    let known = || Ok(known_of_trace(&reference));
    let against =
        Against { reference: &mut Recording::new(&reference), known: &known, has_our_hooks: true };
    let (mut report, sequence) = other.judge(&candidate, against, |_, trace| {
        crate::verdict::diff(&reference.without(|hook| other.ignores(hook)), trace, limit)
    })?;
    BesideHooks::compare(outputs.each_ref(), [&reference.sequence, &sequence], limit, &mut report);
    Ok(report)
}

/// The candidate, if it is in our own format, may say which model the reference is of.
fn known_of(reference: &Dump, candidate: &Dump, keeps_its_names: bool) -> Known {
    let mut known = Trace::of_own_dump(candidate).map(|it| known_of_trace(&it)).unwrap_or_default();
    if keeps_its_names {
        known.peer_names.extend(reference.names().map(str::to_owned));
    }
    known
}
