mod board;
mod gradients;
mod logprobs;
mod replayed;
mod request;
mod server;

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use tokscope_trace::Trace;
use tokscope_trace::dump::Dump;
use tokscope_verify::logprobs::EngineSource;
use tokscope_verify::reference::EngineReference;
use tokscope_verify::{OtherWeights, Report, Verifier, known_of_model};

use super::Outcome;
use super::options::{Compute, ModelChoice, TokenizerChoice, VerdictOutput};
use super::other_engine::{Against, OtherEngine};
use super::parallel::Parallel;
use crate::api::Api;
use crate::board::binary::Binary;
use crate::board::{Board, LOCAL};
use crate::cluster::Part;
use crate::models::{self, Located, builtin};
use crate::pytorch::Checkpoint;
use crate::verdict::{verify, with_flags};
pub use request::default_reference;
use request::dump_command;
use server::{Expected, ServerChoice};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelChoice,
    /// A trace to check against, from PyTorch or any other engine, an .npz file or a folder of .npy files [default: have PyTorch dump one]
    #[arg(long, value_name = "FILE")]
    reference: Option<PathBuf>,
    #[command(flatten)]
    other: OtherEngine,
    #[command(flatten)]
    server: ServerChoice,
    /// Check the backward pass too: every gradient of the mean next-token loss, or with an adapter
    /// those that lead to it
    #[arg(long, conflicts_with_all = ["pytorch", "trust_remote_code", "base", "board", "url", "kv_type"])]
    gradients: bool,
    /// Replay the model in PyTorch, as is done for models that tokscope does not run
    #[arg(long)]
    pytorch: bool,
    /// Run Python code that comes with the model, in PyTorch. Read it first
    #[arg(long)]
    trust_remote_code: bool,
    /// The model that this file was converted from, to check the conversion too
    #[arg(long, value_name = "MODEL")]
    base: Option<String>,
    /// The text to run, or that the trace was made from [default: a probe that suits the model]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Token ids instead, which need no tokenizer
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', conflicts_with = "prompt")]
    tokens: Vec<u32>,
    #[command(flatten)]
    tokenizer: TokenizerChoice,
    /// Run the checks there, through ssh. The reference is still made here
    #[arg(long, value_name = "HOST", conflicts_with_all = ["names", "save_names", "ignore"])]
    board: Option<String>,
    /// tokscope built for the board's CPU, as `cargo build-pi` makes it
    #[arg(long, value_name = "FILE", requires = "board")]
    board_binary: Option<PathBuf>,
    #[command(flatten)]
    output: VerdictOutput,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten, next_help_heading = "Several ranks, under mpirun")]
    parallel: Parallel,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let describes_a_trace =
        arguments.other.describes_names() || arguments.other.precision.is_some();
    let api = arguments.server.api()?;
    ensure!(
        arguments.reference.is_some() || api.is_some() || !describes_a_trace,
        "--names, --ignore and --precision describe a trace; give it with --reference"
    );
    arguments.other.prepare()?;
    arguments.output.prepare()?;
    let board = arguments.remote_board();
    let given = arguments.reference.as_deref().map(Dump::open).transpose()?;
    board.and(given.as_ref()).map(board::check_format).transpose()?;
    let board = board
        .map(|host| Board::at(host, Binary::candidates(arguments.board_binary.as_slice())?))
        .transpose()?;
    let connection = board.as_ref().map(Board::connect).transpose()?;
    if board.is_none() {
        let options = arguments.compute.options()?;
        if arguments.gradients {
            tokscope_train::Backprop::check_device(&options)?;
        }
        options.device.adapter()?.and_then(|it| it.caveat()).inspect(|it| crate::console::warn(it));
    }
    if arguments.gradients {
        return arguments
            .output
            .deliver(&arguments.check_gradients(&arguments.model.locate()?, given)?);
    }
    let located = match arguments.runner(api.is_some())? {
        Runner::Engine(located) => located,
        Runner::PyTorch(model) => {
            return arguments.output.deliver(&arguments.by_replay(&model, api, given.as_ref())?);
        }
    };
    if let Some(report) = arguments.by_outputs(&located, api, given.as_ref())? {
        return arguments.output.deliver(&report);
    }
    let named_base = arguments.base.as_deref().map(models::open).transpose()?;
    let base = named_base.as_ref().or(located.base.as_deref());

    let is_default = arguments.probe().is_default();
    let has_builtin_trace =
        is_default && located.path().is_none() && located.model.adapter().is_none();
    if let Some((link, machine)) = connection {
        let reference = match &arguments.reference {
            Some(path) => path.clone(),
            None if has_builtin_trace => builtin::trace_on_disk()?,
            None => arguments.probe().reference(&located, base)?,
        };
        return arguments.run_on(&link, &machine, &located, named_base.as_ref(), &reference);
    }
    let Some(dump) = given else {
        let trace = match has_builtin_trace {
            true => builtin::trace()?,
            false => Trace::open(arguments.probe().reference(&located, base)?)?,
        };
        let report = arguments.check(&located, base, &trace)?;
        let title = format!("{} against PyTorch", located.title());
        return arguments.output.deliver(&report.with_title(&title));
    };
    let options = arguments.compute.options_for(&located.model)?;
    let against = Against {
        reference: &mut EngineReference::new(&located.model, &options),
        known: &|| Ok(known_of_model(&located.model, arguments.given_tokens(&located)?)),
        has_our_hooks: true,
    };
    let outputs = arguments.other.outputs_beside_hooks(&dump)?;
    let (mut report, sequence) =
        arguments.other.judge(&outputs.hooks(), against, |matcher, trace| {
            matcher.release();
            arguments.check(&located, base, trace)
        })?;
    if !outputs.is_empty() {
        let mut source = EngineSource::new(&located.model, &options)?;
        outputs.judge(&mut source, &sequence, &mut report)?;
    }
    let title = format!("{} against {}", located.title(), dump.name);
    arguments.output.deliver(&with_flags(report).with_title(&title))
}

/// What computes the values that are expected.
enum Runner {
    Engine(Located),
    PyTorch(Checkpoint),
}

/// Whether the engine lacks the model itself. Its refusal of an adapter or a quantization has the fix.
fn is_for_pytorch(refusal: &anyhow::Error) -> bool {
    let text = format!("{refusal:#}").to_lowercase();
    let has_a_fix = ["found a quantized checkpoint", "merge_and_unload"];
    text.contains("not implemented") && !has_a_fix.iter().any(|words| text.contains(words))
}

impl Arguments {
    pub fn part_in_job(&self) -> Result<Option<Part>> {
        self.parallel.refuse_with(self.gradients, "--gradients")?;
        self.parallel.refuse_with(self.board.is_some(), "--board")?;
        self.parallel.refuse_with(self.pytorch || self.trust_remote_code, "PyTorch")?;
        self.parallel.part(self.parallel.layout(), &self.model, &self.compute)
    }

    fn remote_board(&self) -> Option<&str> {
        self.board.as_deref().filter(|host| *host != LOCAL)
    }

    /// The engine, unless it lacks the model and there is another engine to judge.
    fn runner(&self, has_server: bool) -> Result<Runner> {
        let spec = self.model.spec()?;
        let checkpoint = || Checkpoint::find(&spec, self.trust_remote_code);
        if self.pytorch || self.trust_remote_code {
            return checkpoint()?.map(Runner::PyTorch).ok_or_else(|| {
                anyhow!(
                    "{}: PyTorch needs a Hugging Face folder or hub id, without :QUANT",
                    spec.name()
                )
            });
        }
        let refusal = match models::locate(&spec) {
            Ok(located) => return Ok(Runner::Engine(located)),
            Err(refusal) if is_for_pytorch(&refusal) => refusal,
            Err(damage) => return Err(damage),
        };
        match (
            checkpoint()?.filter(|it| !it.is_quantized()),
            has_server || self.reference.is_some(),
        ) {
            (Some(checkpoint), true) => Ok(Runner::PyTorch(checkpoint)),
            (Some(_), false) => Err(anyhow!(
                "{refusal:#}; to check another engine's port of it, give its dump with --reference"
            )),
            (None, _) => Err(refusal),
        }
    }

    fn check(&self, model: &Located, base: Option<&Located>, trace: &Trace) -> Result<Report> {
        let mut verifier =
            Verifier::new(&model.model).options(self.compute.options_for(&model.model)?);
        if let Some(base) = base {
            verifier = verifier.base(&base.model);
        }
        let expected = self.expected_tokens(model, trace)?;
        let continued = expected.clone().filter(|prompt| trace.sequence.continues(prompt));
        if let Some(tokens) = expected.filter(|_| continued.is_none()) {
            verifier = verifier.expected_tokens(tokens);
        }
        let mut report =
            verify(&verifier, trace).map_err(|error| match error.is::<OtherWeights>() {
                true if model.reference.is_some() && self.reference.is_none() => {
                    anyhow!("{error}, so the bundled model is damaged; run its bundle again")
                }
                true => anyhow!(
                    "{error}; leave out --reference, or dump one from these weights: {}",
                    dump_command(model, base, trace)
                ),
                false => error,
            })?;
        if let Some(prompt) = continued {
            let mut source =
                EngineSource::new(&model.model, &self.compute.options_for(&model.model)?)?;
            logprobs::check_continuation(&mut source, trace, &prompt, &mut report)?;
        }
        Ok(match self.tokenizer.tokenizer {
            Some(_) => report.with_tokens(trace.tokens(), Some(&self.tokenizer.of(model)?)),
            None => report,
        })
    }

    /// The verdict on a server, or on a dump that holds only outputs. `None` for any other job.
    fn by_outputs(
        &self,
        model: &Located,
        api: Option<Api>,
        dump: Option<&Dump>,
    ) -> Result<Option<Report>> {
        let new_source =
            || EngineSource::new(&model.model, &self.compute.options_for(&model.model)?);
        let (title, precision) = (&model.title(), self.other.precision);
        if let Some(api) = api {
            let expected = Expected {
                name: &model.name,
                title,
                source: &mut new_source()?,
                tokenizer: &self.tokenizer.of(model)?,
                template: model.chat_template(),
            };
            return self.server.check(api, expected, self.prompt.as_deref(), precision).map(Some);
        }
        let Some(dump) = dump else { return Ok(None) };
        let vocab_size = model.model.config().vocab_size;
        let outputs =
            logprobs::outputs_in(dump, vocab_size, &self.other, || self.given_tokens(model))?;
        let Some(outputs) = outputs else { return Ok(None) };
        ensure!(
            self.remote_board().is_none() && self.base.is_none(),
            "{} holds only outputs, and --board and --base need a trace; leave them out",
            outputs.name
        );
        let from_its_text = || self.encode(model, outputs.prompt.as_ref()?).ok();
        let prompt = self.given_tokens(model)?.or_else(from_its_text);
        logprobs::check_outputs(&mut new_source()?, title, outputs, prompt.as_deref()).map(Some)
    }

    /// By the tokenizer in the model's own file, since that is the one being checked.
    fn encode(&self, model: &Located, text: &str) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer.or_else(|| Ok(model.model.tokenizer()?))?;
        Ok(tokenizer.encode(text)?)
    }

    fn given_tokens(&self, model: &Located) -> Result<Option<Vec<u32>>> {
        match &self.prompt {
            Some(text) => self.encode(model, text).map(Some),
            None => Ok(Some(self.tokens.clone()).filter(|tokens| !tokens.is_empty())),
        }
    }

    /// What the trace's tokens should be. A model without a tokenizer is still checked from the ids.
    fn expected_tokens(&self, model: &Located, trace: &Trace) -> Result<Option<Vec<u32>>> {
        let from_its_text = || self.encode(model, trace.metadata().get("prompt")?).ok();
        Ok(self.given_tokens(model)?.or_else(from_its_text))
    }
}
