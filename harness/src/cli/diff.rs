use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Outcome;
use super::options::VerdictOutput;
use super::other_engine::{Against, OtherEngine};
use super::verify::logprobs::diff_outputs;
use tokscope_trace::Trace;
use tokscope_trace::dump::Dump;
use tokscope_trace::foreign::Known;
use tokscope_verify::known_of_trace;
use tokscope_verify::reference::Recording;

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
    let paths = [&*arguments.reference, &*arguments.candidate];
    if let Some(report) = diff_outputs(paths, arguments.other.precision, arguments.limit)? {
        arguments.output.prepare()?;
        return arguments.output.deliver(&report);
    }
    let other = &arguments.other;
    other.prepare()?;
    let [reference, candidate] = [Dump::open(paths[0])?, Dump::open(paths[1])?];
    let reference = match reference.is_trace() {
        true => Trace::of_own_dump(&reference)?,
        false => {
            other.open(&reference, &|| Ok(known_of(&reference, &candidate, !other.has_a_map())))?
        }
    };
    arguments.output.prepare()?;
    let known = || Ok(known_of_trace(&reference));
    let against =
        Against { reference: &mut Recording::new(&reference), known: &known, has_our_hooks: true };
    let report = other.judge(&candidate, against, |_, trace| {
        let mut reference = reference.without(|hook| other.ignores(hook));
        if reference.tokens() == trace.tokens() {
            reference.fill_tails(trace)?;
        }
        crate::verdict::diff(&reference, trace, arguments.limit)
    })?;
    arguments.output.deliver(&report)
}

/// The candidate, if it is in our own format, may say which model the reference is of.
fn known_of(reference: &Dump, candidate: &Dump, keeps_its_names: bool) -> Known {
    let mut known = Trace::of_own_dump(candidate).map(|it| known_of_trace(&it)).unwrap_or_default();
    if keeps_its_names {
        known.peer_names.extend(reference.names().map(str::to_owned));
    }
    known
}
