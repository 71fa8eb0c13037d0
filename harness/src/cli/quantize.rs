use std::path::PathBuf;

use anyhow::Result;
use tokscope_engine::Quant;

use super::Outcome;
use super::options::ModelChoice;
use crate::{console, models};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelChoice,
    /// A recipe such as F16, Q8_0, Q4_K_M or IQ4_XS; a wrong name lists them all
    #[arg(short, long)]
    quant: Quant,
    /// The GGUF file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn run(Arguments { model, quant, output }: &Arguments) -> Result<Outcome> {
    let model = model.locate()?.model;
    models::HUB.write_gguf(&model, *quant, output)?;
    let size = console::size(output.metadata()?.len() as usize);
    console::print_line(format_args!("wrote {} ({quant}, {size})", output.display()))?;
    Ok(Outcome::Passed)
}
