use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Outcome;
use super::options::{OtherEngine, VerdictOutput};
use super::verify::logprobs::diff_outputs;
use tokscope_trace::Trace;
use tokscope_verify::known_of_trace;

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
    // Either side, if it is in our own format, may say which model the other is of.
    let known_from =
        |path| Ok(Trace::open(path).map(|trace| known_of_trace(&trace)).unwrap_or_default());
    let reference = match arguments.reference.is_dir() {
        true => arguments.other.open(&arguments.reference, || known_from(&arguments.candidate))?,
        false => Trace::open(&arguments.reference)?,
    };
    let candidate =
        arguments.other.open(&arguments.candidate, || Ok(known_of_trace(&reference)))?;
    arguments.output.prepare()?;
    arguments.output.deliver(&crate::verdict::diff(&reference, &candidate, arguments.limit)?)
}
