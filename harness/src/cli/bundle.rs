use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde_json::json;
use tokscope_engine::internal::AtomicFile;
use tokscope_hub::internal::Bundled;
use tokscope_trace::Trace;
use tokscope_verify::Verifier;

use super::Outcome;
use super::verify::default_reference;
use crate::bundle::model::{self, Packed};
use crate::bundle::{Arch, Bundle, binary, wheel};
use crate::models::{self, Located, ModelSpec};
use crate::{console, inputs, verdict};

#[derive(clap::Args)]
#[command(after_help = "Example:
  tokscope bundle HuggingFaceTB/SmolLM2-135M-Instruct:Q4_K_M -o smol.run
  sh smol.run    # on the board")]
pub struct Arguments {
    #[command(flatten)]
    models: super::options::ModelList,
    /// The board's CPU
    #[arg(long, default_value = "aarch64")]
    arch: Arch,
    /// tokscope built for the board [default: what `cargo build-pi` or `cargo build-x86` made, or
    /// else this program]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// The Python wheel for the board [default: the newest that fits in target/wheels or dist]
    #[arg(long, value_name = "FILE")]
    wheel: Option<PathBuf>,
    /// Leave the Python wheel out
    #[arg(long, conflicts_with = "wheel")]
    no_wheel: bool,
    /// PyTorch's trace, once for each model and in their order [default: have PyTorch dump them]
    #[arg(long, value_name = "FILE")]
    reference: Vec<PathBuf>,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let Arguments { arch, output, .. } = arguments;
    let chosen = arguments.chosen()?;
    let binary = binary::choose(arguments.binary.as_deref(), *arch)?;
    let wheel = (!arguments.no_wheel).then(|| wheel::choose(arguments.wheel.as_deref(), *arch));
    let wheel = wheel.transpose()?;
    let file = AtomicFile::create(output)?;

    let mut models = Vec::new();
    for (index, (spec, description)) in chosen.into_iter().enumerate() {
        models.push(pack(&spec, description, arguments.reference.get(index))?);
    }
    let titles = models.iter().map(|model| model.title.clone()).collect_vec();
    let sum = Bundle { arch: *arch, binary, wheel, models }.write(file, output)?;

    let (path, bytes) = (output.to_string_lossy(), output.metadata()?.len());
    if arguments.json {
        let arch = arch.to_string();
        console::print_json(
            &json!({"path": path, "bytes": bytes, "sha256": sum, "arch": arch, "models": titles}),
        )?;
    } else {
        let name = console::shell_word(&output.file_name().unwrap_or_default().to_string_lossy());
        let size = console::size(bytes as usize);
        console::note(format_args!("wrote {path} ({arch}, {size}); on the board, run: sh {name}"));
        console::print_line(format_args!("{sum}  {path}"))?;
    }
    Ok(Outcome::Passed)
}

impl Arguments {
    fn chosen(&self) -> Result<Vec<(ModelSpec, Bundled)>> {
        let mut chosen = Vec::new();
        // The binary holds the built-in model and its trace.
        for name in self.models.names().iter().unique().filter(|it| *it != models::BUILTIN_NAME) {
            let spec = name.parse()?;
            let description = model::describe(&spec)?;
            chosen.push((spec, description));
        }
        if let Some(title) = chosen.iter().map(|(_, it)| it.title()).duplicates().next() {
            bail!("two of the models would be called {title} on the board; rename or drop one");
        }
        ensure!(
            [0, chosen.len()].contains(&self.reference.len()),
            "found --reference {} times for {} models; give it once for each, or not at all",
            self.reference.len(),
            chosen.len()
        );
        Ok(chosen)
    }
}

fn pack(spec: &ModelSpec, description: Bundled, given: Option<&PathBuf>) -> Result<Packed> {
    let located = models::locate(spec)?;
    model::check_tokenizer(&located)?;
    let reference = match given {
        Some(path) => check_reference(&located, path).map(|()| path.clone())?,
        None => default_reference(&located)?,
    };
    inputs::note(&reference)?;
    model::pack(description, &located, &reference)
}

/// A mix-up would otherwise show only on the board.
fn check_reference(model: &Located, path: &Path) -> Result<()> {
    let fix = || format!("{} cannot be the reference of {}", path.display(), model.title());
    let trace = Trace::open(path)?;
    let report = verdict::verify(&Verifier::new(&model.model), &trace).with_context(fix)?;
    ensure!(report.passed(), "{}: `verify --reference` fails on it, and says where", fix());
    Ok(())
}
