use std::net::TcpListener;

use anyhow::{Context, Result, ensure};
use axum::http::HeaderValue;
use tokscope_engine::{Model, Session, SessionOptions};

use super::Outcome;
use super::options::{Compute, ContextChoice, DraftChoice, ModelChoice, compute_flags, within};
use super::template::TextChoice;
use crate::sensors::linux::Linux;
use crate::serve::{self, Server, Settings};
use crate::{console, models};

/// Where the free memory is unknown.
const USUAL_CACHE_BYTES: usize = 1 << 30;
const LEAST_CACHE_BYTES: usize = 32 << 20;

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
    #[arg(long, value_name = "KEY", env = serve::KEY_VARIABLE, hide_env_values = true)]
    api_key: Option<String>,
    /// Let pages from this origin, or * for all, call the server; may be repeated
    #[arg(long, value_name = "ORIGIN", value_parser = serve::origin::parse)]
    cors: Vec<HeaderValue>,
    #[command(flatten)]
    text: TextChoice,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    draft: DraftChoice,
    #[command(flatten, next_help_heading = "Limits")]
    context: ContextChoice,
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
    #[arg(long, value_name = "KIB", value_parser = within(1..=1 << 20), default_value_t = serve::USUAL_BODY_BYTES >> 10)]
    max_body: usize,
    /// The most prompt tokens in one step. Fewer keep running streams smoother [default: 128, or up
    /// to 512 with experts]
    #[arg(long, value_name = "N", value_parser = within(1..=1 << 16))]
    step_tokens: Option<usize>,
}

impl Arguments {
    fn cache_bytes(&self, model: &Model, context: usize) -> Result<usize> {
        let free = Linux::default().available_memory();
        let share = free.map(|free| free.saturating_sub(models::weight_bytes(model)) / 2);
        let one = model.config().cache_bytes(self.compute.options()?.kv_type, context);
        let usable = one.saturating_mul(self.max_batch);
        let usual = share.unwrap_or(USUAL_CACHE_BYTES).max(LEAST_CACHE_BYTES).min(usable);
        Ok(self.kv_memory.map_or(usual, |mib| mib << 20))
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let Arguments { host, port, api_key, name, max_batch, .. } = arguments;
    arguments.compute.check()?;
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
    let (address, located) = (listener.local_addr()?, arguments.model.locate()?);
    let tokenizer = arguments.text.tokenizer(&located)?;
    let template = arguments.text.template(&located, &tokenizer)?;

    let (context, mut options) = (arguments.context.of(&located.model), SessionOptions::default());
    (options.context, options.max_batch, options.step_tokens) =
        (Some(context), *max_batch, arguments.step_tokens);
    options.cache_bytes = Some(arguments.cache_bytes(&located.model, context)?);
    arguments.draft.apply(&mut options)?;
    let session =
        Session::new(arguments.compute.engine(&located.model)?, tokenizer.clone(), &options)?;
    if session.context() < context {
        console::warn(format_args!(
            "the KV cache holds only {} of the context's {context} tokens; raise --kv-memory for more",
            session.context()
        ));
    }
    if api_key.is_none() && !address.ip().is_loopback() {
        console::warn(format_args!("anyone who can reach {address} can use it; set --api-key"));
    }
    let settings = Settings {
        name: name
            .clone()
            .unwrap_or_else(|| format!("{}:{}", located.name, located.model.quant_label())),
        insists_on_name: name.is_some(),
        api_key: api_key.clone(),
        origins: arguments.cors.clone(),
        most_requests: max_batch + arguments.max_queue,
        body_bytes: arguments.max_body << 10,
    };
    let (usage, engine) = (session.usage(), session.engine());
    let greeting = format!(
        "serving {} at http://{address}/v1 (-c {} --kv-memory {} {})",
        console::printable(&settings.name),
        session.context(),
        (usage.page_limit * usage.page_bytes).div_ceil(1 << 20),
        compute_flags(engine)
    );
    let server = Server::new(session, tokenizer, template, settings)?;
    server.run(listener, || {
        let signal = serve::signals::listen()?;
        console::note(greeting);
        Ok(signal)
    })?;
    Ok(Outcome::Passed)
}
