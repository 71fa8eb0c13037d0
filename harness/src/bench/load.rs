//! Measures a server under load: a wave of requests at once, each with a prompt of its own.

use std::net::TcpListener;
use std::time::Instant;

use anyhow::Result;
use itertools::Itertools;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use serde_json::{Value, json};
use tokscope_engine::{Engine, Session, SessionOptions};
use tokscope_server::{Server, Settings};

use super::cell::Cell;
use super::measurement::{Measurement, Method, Sample};
use crate::api::{Api, Refused, Streamed};
use crate::{models, shutdown};

/// Each is one token in the usual vocabularies.
const WORDS: &str = "time year people way day man thing world life hand part child eye place work \
    week case point number group problem fact water room mother area money story month book job word \
    side kind head house friend father power hour game line end law car city name team idea body";
const WARM_UP_TOKENS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub concurrency: usize,
    pub prompt_tokens: usize,
    pub tokens: usize,
}

pub struct Loader {
    pub api: Api,
    /// Every field of a request but its prompt and its length.
    body: Value,
    /// If it is known, prompts are token ids. Otherwise they are words.
    vocab_size: Option<u32>,
    random: Pcg64,
}

impl Loader {
    pub fn new(api: Api, model: &str, vocab_size: Option<u32>) -> Self {
        let body = json!({"model": model, "temperature": 0, "stream": true,
            "stream_options": {"include_usage": true}, "ignore_eos": true});
        // A server may remember the prompts of an earlier run.
        let clock = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { api, body, vocab_size, random: Pcg64::seed_from_u64(clock.as_nanos() as u64) }
    }

    /// Drops what the server refuses: plain completions, and the fields that not all servers know.
    pub fn adapt(&mut self) -> Result<()> {
        let full = self.body.clone();
        let mut tried = 0;
        let droppable: [&[&str]; 4] =
            [&[], &["ignore_eos"], &["stream_options"], &["ignore_eos", "stream_options"]];
        loop {
            let kept = full.as_object().into_iter().flatten();
            let kept = kept.filter(|(name, _)| !droppable[tried].contains(&name.as_str()));
            self.body = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
            let probe = Load { concurrency: 1, prompt_tokens: 8, tokens: WARM_UP_TOKENS };
            let Err(cause) = self.wave(probe) else { return Ok(()) };
            match cause.downcast_ref() {
                Some(Refused(404 | 405 | 501, _)) if !self.api.is_chat => self.api.is_chat = true,
                Some(Refused(400 | 422, _)) if tried + 1 < droppable.len() => tried += 1,
                _ => return Err(cause),
            }
        }
    }

    fn prompt(&mut self, len: usize) -> Value {
        let (words, random): (Vec<_>, _) = (WORDS.split(' ').collect(), &mut self.random);
        match self.vocab_size {
            Some(size) => (0..len).map(|_| random.random_range(0..size)).collect(),
            None => Vec::from_iter((0..len).filter_map(|_| words.choose(random).copied()))
                .join(" ")
                .into(),
        }
    }

    fn wave(&mut self, load: Load) -> Result<(Vec<Streamed>, f64)> {
        self.body["max_tokens"] = load.tokens.into();
        let prompts: Vec<_> =
            (0..load.concurrency).map(|_| self.prompt(load.prompt_tokens)).collect();
        let (Self { api, body, .. }, started) = (&*self, Instant::now());
        let answers: Result<Vec<_>> = std::thread::scope(|scope| {
            let ask = |prompt| scope.spawn(move || api.stream(body.clone(), prompt));
            let clients: Vec<_> = prompts.into_iter().map(ask).collect();
            clients.into_iter().map(|client| client.join().expect("it does not panic")).collect()
        });
        Ok((answers?, started.elapsed().as_secs_f64()))
    }

    /// What is odd about the answers goes into `warnings`.
    fn sample(&mut self, load: Load, warnings: &mut Vec<String>) -> Result<Sample> {
        let (answers, seconds) = self.wave(load)?;
        let tokens = answers.iter().map(|it| it.tokens.unwrap_or(it.arrivals.len())).sum();
        let chunks: usize = answers.iter().map(|it| it.arrivals.len()).sum();
        let is_off =
            |count: usize| count.abs_diff(load.prompt_tokens) > 2 + load.prompt_tokens / 10;
        let oddities = [
            (
                answers.iter().any(|it| it.tokens.is_none()),
                "it gave no usage, so a chunk counts as a token",
            ),
            (tokens < load.tokens * load.concurrency, "some answers ended early"),
            (
                10 * chunks < 9 * tokens,
                "its chunks hold several tokens, so the gaps are between chunks",
            ),
            (
                answers.iter().any(|it| it.prompt_tokens.is_some_and(is_off)),
                "its prompts are over 10% off the length asked for",
            ),
        ];
        warnings
            .extend(oddities.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.into()));
        let gaps = answers.iter().flat_map(|it| it.arrivals.array_windows().map(|[a, b]| b - a));
        Ok(Sample {
            tok_s: tokens as f64 / seconds,
            tokens,
            first_token_seconds: answers.iter().map(|it| it.arrivals[0]).collect(),
            step_seconds: gaps.collect(),
            ..Sample::default()
        })
    }

    /// This machine's sensors say nothing about another's server, so only `is_local` asks them.
    pub fn measure(&mut self, load: Load, method: Method, is_local: bool) -> Result<Measurement> {
        let started = Instant::now();
        let mut warnings = Vec::new();
        self.api.restart_clock();
        let short = |count: usize| count.min(WARM_UP_TOKENS);
        self.wave(Load {
            prompt_tokens: short(load.prompt_tokens),
            tokens: short(load.tokens),
            ..load
        })?;
        let mut found = Measurement::default();
        found.take_samples(method, started, is_local, || self.sample(load, &mut warnings))?;
        found.warnings.extend(warnings.into_iter().unique());
        Ok(found)
    }
}

/// Runs the real server in this process, on a loopback port, and loads it.
pub fn measure_own(engine: Engine, cell: &Cell, concurrency: usize) -> Result<Measurement> {
    let model = engine.model().clone();
    let mut options = SessionOptions::default();
    let load = Load { concurrency, prompt_tokens: cell.depth, tokens: cell.tokens };
    let context = cell.depth + cell.tokens;
    options.context = Some(context);
    options.max_batch = concurrency;
    options.cache_bytes =
        Some(model.config().cache_bytes(engine.options().kv_type, context) * concurrency);
    // Nobody reads the text, so a model without a tokenizer can borrow one.
    let borrowed = |_| models::open(models::BUILTIN_NAME)?.tokenizer();
    let tokenizer = model.tokenizer().or_else(borrowed)?;
    let session = Session::new(engine, tokenizer.clone(), &options)?;
    let mut settings = Settings::new("");
    settings.max_requests = concurrency;
    settings.max_body_bytes += 8 * context;
    settings.on_finish = shutdown::mapped_files::check;
    let server = Server::new(session, tokenizer, model.chat_template()?, settings)?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let api =
        Api::new(&format!("http://{}", listener.local_addr()?), None, cell.method.time_limit())?;
    let stopper = server.stopper();
    let serving = std::thread::spawn(move || server.run(listener));
    let mut loader = Loader::new(api, "", Some(model.config().vocab_size as u32));
    let found = loader.measure(load, cell.method, true);
    drop(loader);
    stopper.stop();
    serving.join().expect("it does not panic").and(found)
}
