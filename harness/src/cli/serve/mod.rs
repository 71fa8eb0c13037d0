mod allocator;
mod log;
mod signals;

use std::net::TcpListener;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokscope_engine::{ChatFormat, Engine, Message, Pooling, Session, SessionOptions};
use tokscope_server::{LogEntry, Origin, Server, SettingNames, Settings};

use super::Outcome;
use super::options::{Compute, ContextChoice, DraftChoice, ModelChoice, compute_flags, within};
use super::parallel::{Parallel, Pools};
use super::sampling::{SamplingChoice, token_count};
use super::template::{TextChoice, render};
use crate::api::KEY_VARIABLE;
use crate::cluster::Part;
use crate::linux::Linux;
use crate::models::{self, Located};
use crate::{cluster, console, shutdown};

/// Where the free memory is unknown.
const USUAL_CACHE_BYTES: usize = 1 << 30;
const LEAST_CACHE_BYTES: usize = 32 << 20;
/// Copies of a recurrent state that a session may keep beside its batch.
const MOST_CHECKPOINTS: usize = 32;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelChoice,
    /// The address to listen on; 0.0.0.0 opens the server to the network
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The model's name in the API; requests for another are then refused [default: any will do]
    #[arg(long)]
    name: Option<String>,
    /// Require this bearer token for everything but /health
    #[arg(long, value_name = "KEY", env = KEY_VARIABLE, hide_env_values = true)]
    api_key: Option<String>,
    /// Let pages from this origin, or * for all, call the server; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    cors: Vec<Origin>,
    /// Log no line for each request
    #[arg(short, long)]
    quiet: bool,
    /// Leave reasoning in a chat's content, with its tags
    #[arg(long)]
    reasoning_as_content: bool,
    /// Which tokens make an embedding
    #[arg(long, value_parser = ["mean", "last"], default_value = "mean")]
    pooling: String,
    #[command(flatten)]
    text: TextChoice,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    draft: DraftChoice,
    #[command(flatten, next_help_heading = "Defaults for requests")]
    sampling: SamplingChoice,
    #[command(flatten, next_help_heading = "Limits")]
    context: ContextChoice,
    /// The longest answer, whatever a request asks for [default: what the context has room for]
    #[arg(short = 'n', long, value_name = "N", value_parser = token_count, allow_negative_numbers = true)]
    max_tokens: Option<usize>,
    /// The most memory for the KV cache [default: half of what is free beside the weights, and no
    /// more than a full batch can use]
    #[arg(long, value_name = "MIB", value_parser = within(1..=1 << 30))]
    kv_memory: Option<usize>,
    /// The most sequences that run together
    #[arg(long, value_name = "N", value_parser = within(1..=1024), default_value_t = SessionOptions::default().max_batch)]
    max_batch: usize,
    /// The most requests beyond those; more get 429
    #[arg(long, value_name = "N", value_parser = within(0..=1 << 16), default_value_t = 64)]
    max_queue: usize,
    /// The largest request body; more gets 413
    #[arg(long, value_name = "KIB", value_parser = within(1..=1 << 20), default_value_t = Settings::DEFAULT_BODY_BYTES >> 10)]
    max_body: usize,
    /// The most prompt tokens in one step. Fewer keep running streams smoother [default: 128, or up
    /// to 512 with experts]
    #[arg(long, value_name = "N", value_parser = within(1..=1 << 16))]
    step_tokens: Option<usize>,
    #[command(flatten, next_help_heading = "Several ranks, under mpirun")]
    parallel: Parallel,
    #[command(flatten)]
    pools: Pools,
}

impl Arguments {
    pub fn part_in_job(&self) -> Result<Option<Part>> {
        self.parallel.part(
            self.pools.applied_to(self.parallel.layout()),
            &self.model,
            &self.compute,
        )
    }

    fn settings(&self, model: &Located) -> Result<Settings> {
        let default_name = format!("{}:{}", model.name, model.model.quant_label());
        let mut settings = Settings::new(self.name.clone().unwrap_or(default_name));
        settings.requires_name = self.name.is_some();
        settings.api_key = self.api_key.clone();
        settings.origins = self.cors.clone();
        settings.max_requests = self.max_batch + self.max_queue;
        settings.max_body_bytes = self.max_body << 10;
        settings.max_tokens = self.max_tokens.unwrap_or(usize::MAX);
        self.sampling.apply(&mut settings.sampling, model)?;
        settings.pooling = if self.pooling == "last" { Pooling::Last } else { Pooling::Mean };
        settings.separates_reasoning = !self.reasoning_as_content;
        let log = (!self.quiet).then(log::to_standard_error);
        settings.logger = Some(Arc::new(move |request: &LogEntry| {
            log.iter().for_each(|log| log(request));
            allocator::trim_after(request);
        }));
        // No answer may come from weights that were overwritten meanwhile.
        settings.on_finish = shutdown::mapped_files::check;
        settings.names = SettingNames {
            api_key: "--api-key",
            origins: "--cors",
            max_body: "--max-body",
            context: "-c",
        };
        Ok(settings)
    }

    /// `free` is the memory that was free before the engine was made.
    fn cache_bytes(&self, engine: &Engine, context: usize, free: Option<usize>) -> usize {
        let model = engine.model();
        let share = match engine.spread() {
            Some(spread) => spread.cache_room,
            None => free.map(|free| free.saturating_sub(models::weight_bytes(model)) / 2),
        };
        let one = model.config().cache_bytes(engine.options().kv_type, context);
        let checkpoints = if model.config().state_space.is_some() { MOST_CHECKPOINTS } else { 0 };
        // One process can wait for room on a full GPU, but a rank cannot.
        let must_fit = engine.spread().is_some() && engine.adapter().is_some();
        let usable = one.saturating_mul(if must_fit { 1 } else { self.max_batch + checkpoints });
        let usual = share.unwrap_or(USUAL_CACHE_BYTES).max(LEAST_CACHE_BYTES).min(usable);
        self.kv_memory.map_or(usual, |mib| mib << 20)
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let Arguments { host, port, api_key, max_batch, .. } = arguments;
    arguments.compute.check()?;
    arguments.sampling.check()?;
    ensure!(
        arguments.max_tokens != Some(0),
        "--max-tokens is 0, which leaves no answer; expected at least 1"
    );
    ensure!(
        api_key
            .as_ref()
            .is_none_or(|key| !key.is_empty() && key.bytes().all(|it| it.is_ascii_graphic())),
        "the API key is empty or has spaces or other than ASCII; expected a word such as `openssl rand -hex 16` gives"
    );
    let listener =
        TcpListener::bind((host.trim_matches(['[', ']']), *port)).with_context(|| {
            format!("cannot listen on {host}:{port}; choose another --host or --port")
        })?;
    let address = listener.local_addr()?;
    crate::allocator::use_one_arena();
    let located = arguments.model.locate()?;
    let tokenizer = arguments.text.tokenizer(&located)?;
    let template = arguments.text.template(&located, &tokenizer)?;
    // Only a warning: completions need no template, and this one may want other messages.
    if let Err(error) = render(&template, &[Message::new("user", "Hello")]) {
        console::warn(format_args!("chat requests may be refused: {error:#}"));
    }

    if let Some(warning) = ChatFormat::new(template.clone(), &tokenizer)?.warning() {
        console::warn(warning);
    }

    let context = arguments.context.of(&located.model);
    let mut options = SessionOptions::default();
    options.context = Some(context);
    options.max_batch = *max_batch;
    options.step_tokens = arguments.step_tokens;
    let free = Linux::default().available_memory();
    arguments.draft.apply(&mut options)?;
    let engine = arguments.compute.engine(&located.model)?;
    options.cache_bytes = Some(arguments.cache_bytes(&engine, context, free));
    let session = Session::new(engine, tokenizer.clone(), &options)?;
    if session.context() < context {
        console::warn(format_args!(
            "the KV cache holds only {} of the context's {context} tokens; raise --kv-memory for more",
            session.context()
        ));
    }
    if api_key.is_none() && !address.ip().is_loopback() {
        console::warn(format_args!("anyone who can reach {address} can use it; set --api-key"));
    }
    let settings = arguments.settings(&located)?;
    let usage = session.usage();
    let greeting = format!(
        "serving {} at http://{address}/v1 (-c {} --kv-memory {} {})",
        console::printable(&settings.name),
        session.context(),
        (usage.page_limit * usage.page_bytes).div_ceil(1 << 20),
        compute_flags(session.engine())
    );
    let server = Server::new(session, tokenizer, template, settings)?;
    let stopper = server.stopper();
    cluster::answer_failures_through(stopper.clone());
    server.run_after(listener, || {
        signals::listen(stopper)?;
        console::note(greeting);
        Ok(())
    })?;
    Ok(Outcome::Passed)
}
