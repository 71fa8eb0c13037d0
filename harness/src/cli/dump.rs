use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::Outcome;
use super::options::{ModelChoice, TokenizerChoice};
use crate::models;
use crate::python;
use crate::pytorch::Checkpoint;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct Arguments {
    #[command(flatten)]
    model: ModelChoice,
    /// The text to run
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Token ids instead, which need no tokenizer
    #[arg(long, value_name = "1,2,3", group = "input", value_delimiter = ',')]
    tokens: Vec<u32>,
    /// Positions for the last few tokens, so that a short trace reaches far ones
    #[arg(long, value_name = "4000,4001", value_delimiter = ',')]
    last_positions: Vec<u32>,
    #[command(flatten)]
    tokenizer: TokenizerChoice,
    /// The trace to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The type that PyTorch computes in
    #[arg(long, default_value = "f32", value_parser = ["f64", "f32", "f16", "bf16"])]
    precision: String,
    /// Record under PyTorch's module names, as is done for models that tokscope does not run
    #[arg(long)]
    modules: bool,
    /// Run Python code that comes with the model. Read it first
    #[arg(long)]
    trust_remote_code: bool,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let spec = arguments.model.spec()?;
    let mut words: Vec<OsString> = match Checkpoint::find(&spec, arguments.trust_remote_code)? {
        Some(checkpoint) => checkpoint.arguments()?,
        None => {
            ensure!(
                !arguments.modules && !arguments.trust_remote_code,
                "{}: --modules and --trust-remote-code need a Hugging Face folder or hub id, without :QUANT",
                spec.name()
            );
            vec!["-m".into(), models::path_on_disk(&models::locate(&spec)?)?.into()]
        }
    };
    let list = |numbers: &[u32]| numbers.iter().join(",");
    let options = [
        Some(format!("--title={}", spec.name())),
        Some(format!("--precision={}", arguments.precision)),
        arguments.modules.then(|| "--modules".into()),
        arguments.prompt.as_ref().map(|text| format!("--prompt={text}")),
        (!arguments.tokens.is_empty()).then(|| format!("--tokens={}", list(&arguments.tokens))),
        (!arguments.last_positions.is_empty())
            .then(|| format!("--last-positions={}", list(&arguments.last_positions))),
    ];
    words.extend(options.into_iter().flatten().map(OsString::from));
    if let Some(name) = &arguments.tokenizer.tokenizer {
        words.extend(["--tokenizer".into(), models::HUB.tokenizer_file(name)?.into()]);
    }
    words.extend(["-o".into(), std::path::absolute(&arguments.output)?.into()]);
    python::run_script("dump.py", words)?;
    Ok(Outcome::Passed)
}
