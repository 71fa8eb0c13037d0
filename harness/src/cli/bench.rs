use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tokscope_engine::EngineOptions;

use super::Outcome;
use super::options::{Arithmetic, within};
use crate::bench::Sweep;
use crate::bench::peer::Peer;
use crate::bench::results::{Phase, Row};
use crate::models::ModelSpec;
use crate::{console, report, storage};

const MOST_TOKENS: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// Models: files, folders or hub ids [default: the built-in model]
    #[arg(short, long = "model", value_name = "A,B")]
    models: Vec<String>,
    /// Quantizations to make of each [default: each model as it is]
    #[arg(short, long = "quant", value_name = "Q4_0,Q8_0", value_delimiter = ',')]
    quants: Vec<String>,
    /// Thread counts [default: the cores that this process may use]
    #[arg(short, long, value_name = "1,2", value_delimiter = ',', value_parser = within(1..=1024))]
    threads: Vec<usize>,
    /// Prompt lengths; 0 skips prefill
    #[arg(short, long, value_name = "N", value_delimiter = ',', default_value = "512", value_parser = within(0..=MOST_TOKENS))]
    prompt_tokens: Vec<usize>,
    /// Tokens to generate; 0 skips decode
    #[arg(short = 'n', long, value_name = "N", value_delimiter = ',', default_value = "128", value_parser = within(0..=MOST_TOKENS))]
    generated_tokens: Vec<usize>,
    /// Tokens already in the cache
    #[arg(short, long = "depth", value_name = "N", value_delimiter = ',', default_value = "0", value_parser = within(0..=MOST_TOKENS))]
    depths: Vec<usize>,
    /// Samples of each measurement
    #[arg(short, long, value_name = "N", default_value_t = 5, value_parser = within(1..=100_000))]
    repetitions: usize,
    /// Also measure llama.cpp, taking turns with it: llama-bench, or a program with its flags
    #[arg(long, value_name = "LLAMA_BENCH")]
    peer: Option<PathBuf>,
    /// Also time each operation
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    arithmetic: Arithmetic,
    /// The folder for the results, the plots and index.html
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
}

fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}

impl Arguments {
    fn model_specs(&self) -> Result<Vec<ModelSpec>> {
        // A path may have a comma of its own.
        let is_path = |list: &str| {
            Path::new(list).exists()
                || list.rsplit_once(':').is_some_and(|(path, _)| Path::new(path).exists())
        };
        let names = self.models.iter().flat_map(|list| {
            if is_path(list) { vec![list.as_str()] } else { list.split(',').collect() }
        });
        let names = names.map(Some).chain(self.models.is_empty().then_some(None));
        let mut specs = Vec::new();
        for spec in names.map(ModelSpec::parse) {
            match spec? {
                spec if spec.quant().is_some() || self.quants.is_empty() => specs.push(spec),
                spec => specs.extend(self.quants.iter().map(|quant| spec.with_quant(quant))),
            }
        }
        Ok(distinct(specs))
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let prefills = arguments.prompt_tokens.iter().map(|&tokens| (Phase::Prefill, tokens));
    let decodes = arguments.generated_tokens.iter().map(|&tokens| (Phase::Decode, tokens));
    let workloads = distinct(prefills.chain(decodes).filter(|(_, tokens)| *tokens > 0));
    ensure!(!workloads.is_empty(), "-p 0 and -n 0 leave nothing to measure; raise one of them");
    let all_cores = arguments.threads.is_empty().then(|| EngineOptions::default().threads);
    let sweep = Sweep {
        models: arguments.model_specs()?,
        threads: distinct(arguments.threads.iter().copied().chain(all_cores)),
        workloads,
        depths: distinct(arguments.depths.iter().copied()),
        repetitions: arguments.repetitions,
        kernels: arguments.arithmetic.kernels.unwrap_or_default(),
        exact: arguments.arithmetic.exact,
        profile: arguments.profile,
        peer: arguments.peer.as_deref().map(Peer::new).transpose()?,
    };
    run_sweep(&sweep, &arguments.output)
}

pub fn run_sweep(sweep: &Sweep, folder: &Path) -> Result<Outcome> {
    storage::prepare_folder(folder)?;
    let results = sweep.run(folder)?;
    console::print_line(report::sweep::terminal(&results))?;
    console::note(format_args!("wrote {}", folder.join("index.html").display()));
    Ok(Outcome::passed_if(results.rows.iter().all(Row::is_ok)))
}
