//! Text or messages in, streamed text out, for one request or many at once.

mod budget;
mod checkpoints;
mod embedding;
mod guide;
mod hooks;
mod in_flight;
mod output;
mod prefix_cache;
mod request;
mod scheduler;
mod sequence;
mod speculation;
mod step;
mod stop_strings;

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use tokscope_base::{Error, Result};

use crate::backend::feed::Feed;
use crate::backend::taps::Taps;
use crate::engine::Engine;
use crate::text::chat::{ChatTemplate, Message};
use crate::text::tokenizer::Tokenizer;
use budget::Budget;
pub use embedding::Pooling;
use hooks::{Dispatch, OwnedHooks};
use in_flight::InFlight;
pub use request::{
    Event, Finish, GenerateOptions, Generation, LogProbabilities, Prompt, RequestId, Token,
};
use scheduler::Scheduler;
use sequence::Sequence;
pub use speculation::Draft;
use speculation::Speculator;

/// How a [`Session`] shares time and memory. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SessionOptions {
    /// The most tokens in one sequence. The default is the model's context length.
    pub context: Option<usize>,
    /// The most memory for keys and values. The default is what one full context would take without
    /// sliding windows, and a recurrent state for each request and checkpoint. Less than
    /// [`Config::cache_bytes`](crate::Config::cache_bytes) shortens the context.
    pub cache_bytes: Option<usize>,
    /// The most requests in one step; the rest wait. The default is 16.
    pub max_batch: usize,
    /// The most prompt tokens in one step. Fewer keep other requests' tokens coming more evenly.
    /// The default is [`Engine::prefill_chunk`].
    pub step_tokens: Option<usize>,
    /// The chat template. The default is the model's own.
    pub template: Option<ChatTemplate>,
    /// Decode speculatively whenever a request runs alone. Its tokens stay the same.
    pub draft: Option<Draft>,
    /// Always draft this many tokens. By default the number adapts to what drafting gains.
    pub draft_tokens: Option<usize>,
    /// Whether a recurrent model pauses in a prompt to keep its state for later ones. The default
    /// is true. A session for one prompt is a little quicker without.
    pub checkpoints: bool,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            context: None,
            cache_bytes: None,
            max_batch: 16,
            step_tokens: None,
            template: None,
            draft: None,
            draft_tokens: None,
            checkpoints: true,
        }
    }
}

/// What a [`Session`] holds. A page has the keys and values of 64 tokens in all layers. Once
/// sliding windows have freed their part of it, the rest counts as a fraction, and sums are
/// rounded up. A sequence's state in state-space layers counts for as many pages as it would fill,
/// or without attention for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Requests in the batch.
    pub running: usize,
    /// Requests that wait for a place or for memory.
    pub waiting: usize,
    /// Pages that exist, other than the cached ones. A shared page counts once.
    pub used_pages: usize,
    /// Pages of finished requests, kept until their memory is needed.
    pub cached_pages: usize,
    /// The most that `used_pages` and `cached_pages` add up to.
    pub page_limit: usize,
    /// The size of a page.
    pub page_bytes: usize,
    /// How often a request has given up its pages, to compute them again later.
    pub preemptions: u64,
}

/// An engine that takes prompts.
///
/// A request's tokens are the same alone or among others. Whatever start a prompt shares with a
/// running or a recent request is not computed again, so a conversation pays only for what is new.
/// A recurrent model goes on from the last checkpoint of its state within that start.
pub struct Session {
    engine: Engine,
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    context: usize,
    /// The most tokens that the memory lets a sequence feed at once.
    longest_step: usize,
    checkpoints: bool,
    scheduler: Scheduler,
    speculator: Option<Speculator>,
    hooks: OwnedHooks,
    in_flight: InFlight,
    submitted: u64,
}

impl Session {
    /// Checks the options. Memory is taken as requests need it.
    pub fn new(engine: Engine, tokenizer: Tokenizer, options: &SessionOptions) -> Result<Self> {
        let SessionOptions { max_batch, draft_tokens, .. } = *options;
        let step_tokens = options.step_tokens.unwrap_or(engine.prefill_chunk());
        let context = options.context.unwrap_or(engine.model().config().context_length);
        if [context, max_batch, step_tokens].contains(&0) {
            let problem = "a context, a batch or a step of 0 holds nothing; expected at least 1";
            return Err(Error::Argument(problem.into()));
        }
        engine.model().check_reach(context)?;
        let Budget { bytes, context, longest_step } =
            Budget::new(&engine, options, context, step_tokens)?;
        let speculator = |draft| Speculator::new(draft, draft_tokens, &engine, &tokenizer);
        Ok(Self {
            context,
            longest_step,
            checkpoints: options.checkpoints,
            speculator: options.draft.as_ref().map(speculator).transpose()?,
            template: options.template.clone(),
            scheduler: Scheduler::new(max_batch, step_tokens.min(longest_step), bytes),
            hooks: OwnedHooks::new(),
            in_flight: InFlight::default(),
            submitted: 0,
            engine,
            tokenizer,
        })
    }

    /// The engine inside.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// For steps beside the session's own, on caches that are dropped before its next step.
    #[doc(hidden)]
    pub fn engine_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }

    /// The most tokens in a prompt, or in a prompt and its continuation.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Whether the model would take a longer context than this session has.
    pub fn context_can_grow(&self) -> bool {
        self.engine.model().check_reach(self.context.saturating_add(1)).is_ok()
    }

    /// The most requests in one step.
    pub fn max_batch(&self) -> usize {
        self.scheduler.max_batch
    }

    /// Continues one prompt, calling `on_token` with each token as it comes. Breaking cancels it.
    /// No submitted request may be under way.
    pub fn generate<'a>(
        &mut self,
        prompt: impl Into<Prompt<'a>>,
        options: &GenerateOptions,
        on_token: impl FnMut(&Token) -> ControlFlow<()>,
    ) -> Result<Generation> {
        self.run_alone(prompt.into(), options, None, &mut |_, _| Ok(()), on_token)
    }

    fn run_alone(
        &mut self,
        prompt: Prompt<'_>,
        options: &GenerateOptions,
        taps: Option<Taps>,
        dispatch: Dispatch<'_>,
        on_token: impl FnMut(&Token) -> ControlFlow<()>,
    ) -> Result<Generation> {
        if !self.is_idle() {
            let problem = "other requests are under way; finish or cancel them, or use `submit`";
            return Err(Error::Argument(problem.into()));
        }
        let id = self.enqueue(prompt, options, taps)?;
        // The caller never learns the id, so a callback that panics must not leave the request behind.
        catch_unwind(AssertUnwindSafe(|| self.run_to_end(id, dispatch, on_token))).unwrap_or_else(
            |panic| {
                self.cancel(id);
                resume_unwind(panic)
            },
        )
    }

    fn run_to_end(
        &mut self,
        id: RequestId,
        dispatch: Dispatch<'_>,
        mut on_token: impl FnMut(&Token) -> ControlFlow<()>,
    ) -> Result<Generation> {
        let (mut tokens, mut text_len) = (0, 0);
        let mut message = Message::new("assistant", "");
        loop {
            let mut is_cancelled = false;
            let mut outcome = None;
            for (_, event) in self.step_dispatching(dispatch) {
                match event {
                    Event::Prompt(_) => {}
                    Event::Token(_) if is_cancelled => {}
                    Event::Token(token) => {
                        tokens += 1;
                        text_len += token.text.len();
                        token.parts.iter().for_each(|part| message.push(part));
                        is_cancelled = on_token(&token).is_break();
                    }
                    Event::Finished(finished) => outcome = Some(finished?),
                }
            }
            let Some(mut generation) = outcome.or_else(|| is_cancelled.then(|| self.cancel(id))?)
            else {
                continue;
            };
            // A step that drafted or skipped ahead may have gone on past the token that cancelled.
            if generation.tokens.len() > tokens {
                generation.tokens.truncate(tokens);
                generation.text.truncate(text_len);
                generation.message = message;
                generation.finish = Finish::Cancelled;
            }
            return Ok(generation);
        }
    }

    /// Adds a request, which joins the batch at the next [`step`](Self::step) that has room.
    ///
    /// ```
    /// # use tokscope_engine::*;
    /// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/builtin/model.gguf");
    /// # let model = Model::open(path)?;
    /// # let engine = Engine::new(&model, &EngineOptions::default())?;
    /// let mut session = Session::new(engine, model.tokenizer()?, &SessionOptions::default())?;
    /// session.submit("Once upon", &GenerateOptions::default())?;
    /// session.submit(&[Message::new("user", "Hello")][..], &GenerateOptions::default())?;
    /// let mut texts = Vec::new();
    /// while !session.is_idle() {
    ///     for (id, event) in session.step() {
    ///         if let Event::Finished(generation) = event {
    ///             texts.push((id, generation?.text));
    ///         }
    ///     }
    /// }
    /// assert_eq!(texts.len(), 2);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn submit<'a>(
        &mut self,
        prompt: impl Into<Prompt<'a>>,
        options: &GenerateOptions,
    ) -> Result<RequestId> {
        self.enqueue(prompt.into(), options, None)
    }

    fn enqueue(
        &mut self,
        prompt: Prompt<'_>,
        options: &GenerateOptions,
        taps: Option<Taps>,
    ) -> Result<RequestId> {
        options.check()?;
        self.check_tokens_of(options)?;
        let mut options = options.clone();
        let tokens = match prompt {
            Prompt::Text(text) => self.tokenizer.encode_within(text, self.context)?,
            Prompt::Tokens(tokens) => tokens.into(),
            Prompt::Messages(messages) => {
                let template = match &mut self.template {
                    Some(template) => template,
                    none => none.insert(self.engine.model().chat_template()?),
                };
                template.add_stops(&self.tokenizer, &mut options);
                template.encode_within(messages, &self.tokenizer, self.context)?
            }
        };
        if tokens.is_empty() {
            let problem = "the prompt has no tokens; give some text to continue";
            return Err(Error::Argument(problem.into()));
        }
        let mut cache = self.engine.new_cache().with_limit(self.context);
        self.engine.validate(&Feed::new(&mut cache, &tokens))?;
        match options.ignore_eos {
            true => options.end_tokens.clear(),
            false => options.end_tokens.extend(self.engine.model().stop_tokens()),
        }
        let id = RequestId(self.submitted);
        let mut sequence = Sequence::new(id, tokens, cache, options, &self.tokenizer)?;
        if self.checkpoints && sequence.cache.is_recurrent() && taps.is_none() {
            let (turn_ends, step) =
                (self.engine.model().stop_tokens(), self.engine.prefill_chunk());
            sequence.pauses = checkpoints::plan(&sequence.tokens, turn_ends, step);
        }
        // Drafts are checked one token at a time.
        sequence.skips_ahead &= self.speculator.is_none();
        sequence.taps = taps;
        self.scheduler.waiting.push_back(sequence);
        self.submitted += 1;
        Ok(id)
    }

    fn check_tokens_of(&self, options: &GenerateOptions) -> Result<()> {
        let vocab_size = self.engine.model().config().vocab_size;
        match options.sampling.logit_bias.iter().find(|(token, _)| *token as usize >= vocab_size) {
            Some((token, _)) => Err(Error::Argument(format!(
                "found a bias for token {token}, expected ids below {vocab_size}"
            ))),
            None => Ok(()),
        }
    }

    /// Ends a request and frees its pages. `None` if it is over already.
    pub fn cancel(&mut self, id: RequestId) -> Option<Generation> {
        self.hooks.remove(&id);
        Some(self.scheduler.remove(id)?.generation(Finish::Cancelled))
    }

    /// Whether no request is running or waiting.
    pub fn is_idle(&self) -> bool {
        self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty()
    }

    /// Requests and memory, as they are now.
    pub fn usage(&self) -> Usage {
        let Scheduler { running, waiting, byte_limit, preemptions, .. } = &self.scheduler;
        let page_bytes = self.engine.new_cache().page_bytes();
        let held = self.engine.page_counter.bytes();
        let used_pages = (held - self.scheduler.prefix_cache_bytes()).div_ceil(page_bytes);
        Usage {
            running: running.len(),
            waiting: waiting.len(),
            used_pages,
            cached_pages: held.div_ceil(page_bytes) - used_pages,
            page_limit: byte_limit / page_bytes,
            page_bytes,
            preemptions: *preemptions,
        }
    }
}

fn common_prefix_len(first: &[u32], second: &[u32]) -> usize {
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session")
            .field("engine", &self.engine)
            .field("usage", &self.usage())
            .finish()
    }
}
