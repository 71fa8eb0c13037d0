mod array;
mod dump;
mod indices;
mod model;
mod statistics;
mod text;
mod values;

use std::path::Path;

use anyhow::{Result, bail};
use tokscope_trace::dump::Dump;

use super::Outcome;
use super::options::{ModelChoice, TokenizerChoice};
use indices::Indices;

const OF_TRACES: &str = "For a trace or another engine's dump, named as the model";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelChoice,
    /// List every tensor, not only one of each kind
    #[arg(long)]
    all: bool,
    /// Print one JSON object, with every tensor
    #[arg(long)]
    json: bool,
    /// Only tensors that match, such as 'layers.0.*' or '*.{q,k}'; may be repeated, or list several with commas
    #[arg(long, visible_alias = "tensors", value_name = "GLOB", help_heading = OF_TRACES)]
    hooks: Vec<String>,
    /// Print the values at these tokens, counted from 0
    #[arg(long, value_name = "0,16-20", help_heading = OF_TRACES)]
    token: Option<Indices>,
    /// Print the values in these channels [default with --token: the first 8]
    #[arg(long, value_name = "0-7,64", help_heading = OF_TRACES)]
    channel: Option<Indices>,
    #[command(flatten, next_help_heading = OF_TRACES)]
    tokenizer: TokenizerChoice,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let spec = arguments.model.spec()?;
    let path = spec.local_path().filter(|_| spec.quant().is_none());
    let wants_dump = !arguments.hooks.is_empty() || arguments.wants_values();
    match path.map(|path| open_dump(path, wants_dump)).transpose()?.flatten() {
        Some(found) => dump::show(&found, arguments)?,
        None if wants_dump || arguments.tokenizer.tokenizer.is_some() => bail!(
            "{} is not a trace or a dump, which --hooks, --token, --channel and --tokenizer are for; record one with `tokscope trace`",
            spec.name()
        ),
        None => model::show(arguments)?,
    }
    Ok(Outcome::Passed)
}

impl Arguments {
    fn wants_values(&self) -> bool {
        self.token.is_some() || self.channel.is_some()
    }
}

/// `None` for what is to be read as a model, whose reader also explains a file of no known kind.
fn open_dump(path: &Path, is_wanted: bool) -> Result<Option<Dump>> {
    let ends_in = |ending: &str| path.extension().is_some_and(|it| it == ending);
    if path.is_dir() {
        let is_model = path.join("config.json").exists() && !is_wanted;
        let found = Dump::open(path).ok().filter(|_| !is_model);
        return Ok(found.filter(|dump| dump.names().next().is_some()));
    }
    if ends_in("npy") {
        bail!(
            "{}: found one array, expected a dump; name its folder, and choose it with --hooks",
            path.display()
        );
    }
    match Dump::open(path) {
        Ok(found) => {
            let has_weights = found.names().any(|name| name.ends_with(".weight"));
            let has_tokens = found.is_trace() || dump::token_ids(&found).is_some();
            Ok((is_wanted || has_tokens || !has_weights).then_some(found))
        }
        Err(error) if ends_in("npz") || (ends_in("safetensors") && is_wanted) => Err(error),
        Err(_) => Ok(None),
    }
}
