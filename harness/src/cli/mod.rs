//! The command line: a module for each command, and for the options that they share.

mod bench;
mod bundle;
mod calibration;
mod completions;
mod demo;
mod devices;
mod diff;
mod dump;
mod eval;
mod gate;
mod generation;
pub mod hosted;
mod imatrix;
mod ingest;
mod inspect;
mod man;
mod models;
mod needs;
mod options;
mod other_engine;
mod pack;
mod parallel;
mod predict;
mod prompt;
mod pull;
mod quantize;
mod report;
mod run;
mod sampling;
mod serve;
mod shorthand;
mod tasks;
mod template;
mod tokenize;
mod trace;
mod train;
mod verify;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use tokscope_engine::internal::Mapping;

use crate::{cluster, console, inputs, shutdown, storage};

#[derive(Parser)]
#[command(
    name = "tokscope",
    version,
    about,
    override_usage = "tokscope [OPTIONS] <COMMAND>\n       \
                      tokscope <MODEL>                 (short for inspect)\n       \
                      tokscope -m <MODEL> [-p <TEXT>]  (short for run)",
    after_help = "Exit status: 0 passed; 1 a divergence, a slowdown or a failed sweep cell was found; 2 the job could not be done; 3 a measurement was too noisy to decide, or a pass was partial under --strict."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Download nothing: use cached models only, as HF_HUB_OFFLINE=1 does
    #[arg(long, global = true, display_order = 900)]
    offline: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Offline tour on the built-in model: verify it, locate a planted fault, sweep its speed
    Demo(demo::Arguments),
    /// Generate text, or chat
    Run(Box<run::Arguments>),
    /// Serve a model through an OpenAI-compatible API
    Serve(serve::Arguments),
    /// Show the tokens that `run` would start from
    Tokenize(tokenize::Arguments),
    /// Show a model's configuration, tensors and memory needs, or a trace's statistics and values
    Inspect(inspect::Arguments),
    /// List the CPU and the GPUs, or show where a model's operations would run
    Devices(devices::Arguments),
    /// Convert a model to GGUF, quantizing it to a recipe or a size
    Quantize(quantize::Arguments),
    /// Write an importance matrix, for `quantize --imatrix` or llama-quantize
    Imatrix(imatrix::Arguments),
    /// Write a quantized model in the kernels' layout, so that it takes disk space only once
    Pack(pack::PackArguments),
    /// Turn a packed model back into its GGUF file
    Unpack(pack::UnpackArguments),
    /// Turn documents, code, tables or a hub data set into JSON Lines to train on
    Ingest(ingest::Arguments),
    /// Write seeded questions with their answers, for `eval --tasks` and `train --method grpo`
    Tasks(tasks::Arguments),
    /// Fine-tune a model on your data: LoRA, over quantized weights too, every weight, or by rewards
    Train(Box<train::Arguments>),
    /// Record the engine's activations
    Trace(trace::Arguments),
    /// Record the activations of any causal language model in PyTorch
    Dump(dump::Arguments),
    /// Compare two traces, from any engines
    Diff(diff::Arguments),
    /// Check the engine against PyTorch, or another engine's trace against the model
    Verify(verify::Arguments),
    /// Bits per byte and perplexity; KL divergence against a base model; or accuracy on tasks
    Eval(Box<eval::Arguments>),
    /// Measure speed over models, quantizations and thread counts, here or on boards
    Bench(bench::Arguments),
    /// Say which model suits each board, and merge results, ours or llama-bench's, into one page
    Report(report::Arguments),
    /// Predict speed and fit on a board that you have not measured
    Predict(predict::Arguments),
    /// Fail when a kernel, criterion bench or command became slower than in another revision or binary
    Gate(gate::Arguments),
    /// Download a model ahead of time, or update it
    Pull(pull::Arguments),
    /// List downloaded models and the files made from them, or remove those files
    Models(models::Arguments),
    /// Write one file that installs tokscope, models and their traces on a board with no network
    Bundle(bundle::Arguments),
    /// Print a script that completes commands, options and files in a shell
    Completions(completions::Arguments),
    /// Print a man page, or write all of them into a folder
    Man(man::Arguments),
    /// One job that `bench` or `verify` starts in a process of its own
    #[command(hide = true)]
    Worker,
    /// The samples that `gate` asks of a build
    #[command(hide = true, name = tokscope_gate::protocol::COMMAND)]
    Sampler,
}

/// The end of a job that could be done.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Passed = 0,
    Failed = 1,
    Inconclusive = 3,
}

impl Outcome {
    fn passed_if(passed: bool) -> Self {
        if passed { Self::Passed } else { Self::Failed }
    }
}

pub fn main() -> ExitCode {
    run_words(std::env::args_os()).into()
}

fn run_words(words: impl Iterator<Item = OsString>) -> u8 {
    let matches =
        shorthand::parse(Arguments::command(), words).unwrap_or_else(|error| error.exit());
    let Arguments { command, offline } =
        Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if offline {
        crate::models::go_offline();
    }
    let is_timed = matches!(command, Command::Worker | Command::Sampler);
    if !is_timed {
        storage::sweep_cache();
    }
    let outcome = shutdown::listen(!is_timed)
        .and_then(|()| guard_files(&matches))
        .and_then(|()| execute_on_rank_0(command));
    shutdown::wait_if_ending();
    storage::clean_up();
    match outcome {
        Ok(outcome) => outcome as u8,
        Err(error) => {
            console::error(crate::verdict::naming_the_flag(error));
            2
        }
    }
}

/// Keeps any command's `--output` from being a file that it names or opens.
fn guard_files(matches: &ArgMatches) -> Result<()> {
    Mapping::observe(|path, file, mapping| {
        // An error could be taken for a missing optional file, and the command would go on.
        inputs::note(path).unwrap_or_else(|clash| shutdown::fail(clash));
        shutdown::mapped_files::watch(path, file, mapping);
    });
    let Some((_, arguments)) = matches.subcommand() else { return Ok(()) };
    let paths = |id| arguments.try_get_many::<PathBuf>(id).ok().flatten().into_iter().flatten();
    paths("output").try_for_each(|output| inputs::declare_output(output))?;
    let others = arguments.ids().map(clap::Id::as_str).filter(|id| *id != "output");
    others.flat_map(paths).try_for_each(|input| inputs::note(input))?;
    match arguments.try_get_one::<String>("tokenizer").ok().flatten().map(Path::new) {
        Some(folder) if folder.is_dir() => inputs::note_model_folder(folder),
        Some(file) => inputs::note(file),
        None => Ok(()),
    }
}

/// Any other rank of a job only does what rank 0 tells it.
fn execute_on_rank_0(command: Command) -> Result<Outcome> {
    let part = match &command {
        Command::Run(arguments) => arguments.part_in_job(),
        Command::Serve(arguments) => arguments.part_in_job(),
        Command::Trace(arguments) => arguments.part_in_job(),
        Command::Verify(arguments) => arguments.part_in_job(),
        Command::Eval(arguments) => arguments.part_in_job(),
        Command::Bench(arguments) => arguments.part_in_job(),
        _ => Ok(None),
    };
    match part? {
        Some(part) => Ok(cluster::run(part, || execute(command))?.unwrap_or(Outcome::Passed)),
        None => execute(command),
    }
}

fn execute(command: Command) -> Result<Outcome> {
    match command {
        Command::Demo(arguments) => demo::run(&arguments),
        Command::Run(arguments) => run::run(&arguments),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Tokenize(arguments) => tokenize::run(&arguments),
        Command::Inspect(arguments) => inspect::run(&arguments),
        Command::Devices(arguments) => devices::run(&arguments),
        Command::Quantize(arguments) => quantize::run(&arguments),
        Command::Imatrix(arguments) => imatrix::run(&arguments),
        Command::Pack(arguments) => pack::pack(&arguments),
        Command::Unpack(arguments) => pack::unpack(&arguments),
        Command::Ingest(arguments) => ingest::run(&arguments),
        Command::Tasks(arguments) => tasks::run(&arguments),
        Command::Train(arguments) => train::run(&arguments),
        Command::Trace(arguments) => trace::run(&arguments),
        Command::Dump(arguments) => dump::run(&arguments),
        Command::Diff(arguments) => diff::run(&arguments),
        Command::Verify(arguments) => verify::run(&arguments),
        Command::Eval(arguments) => eval::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Report(arguments) => report::run(&arguments),
        Command::Predict(arguments) => predict::run(&arguments),
        Command::Gate(arguments) => gate::run(&arguments),
        Command::Pull(arguments) => pull::run(&arguments),
        Command::Models(arguments) => models::run(&arguments),
        Command::Bundle(arguments) => bundle::run(&arguments),
        Command::Completions(arguments) => completions::run(&arguments, Arguments::command()),
        Command::Man(arguments) => man::run(&arguments, Arguments::command()),
        Command::Sampler => crate::gate::sampler::serve().map(|()| Outcome::Passed),
        Command::Worker => crate::worker::serve().map(|()| Outcome::Passed),
    }
}
