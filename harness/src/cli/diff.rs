use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Outcome;
use super::options::VerdictOutput;
use crate::trace::{Precision, Trace};

#[derive(clap::Args)]
pub struct Arguments {
    /// The trace that is taken to be right
    reference: PathBuf,
    /// The trace to judge
    candidate: PathBuf,
    /// How the candidate's engine rounds: f64, f32, f16, bf16, int8, f16-cache or llama.cpp
    /// [default: as its metadata or its tensors' type says]
    #[arg(long)]
    precision: Option<Precision>,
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
    let (reference, mut candidate) =
        (Trace::open(&arguments.reference)?, Trace::open(&arguments.candidate)?);
    if let Some(precision) = arguments.precision {
        candidate = candidate.with_precision(precision);
    }
    arguments.output.prepare()?;
    arguments.output.deliver(&crate::diff(&reference, &candidate, arguments.limit)?)
}
