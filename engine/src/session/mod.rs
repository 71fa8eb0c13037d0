//! Text or messages in, streamed text out, for one request or many at once.

mod request;
mod scheduler;
mod sequence;
mod speculation;
mod stop_strings;

use std::ops::ControlFlow;

use crate::chat::ChatTemplate;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::model::feed::{Feed, Logits};
use crate::tokenizer::Tokenizer;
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
    /// The most memory for keys and values. The default is what one full context takes, and less
    /// than that shortens the context.
    pub cache_bytes: Option<usize>,
    /// The most requests in one step; the rest wait. The default is 16.
    pub max_batch: usize,
    /// The most prompt tokens in one step. Fewer keep other requests' tokens coming more evenly.
    /// The default is [`Engine::prefill_chunk`].
    pub step_tokens: Option<usize>,
    /// The default is the model's own.
    pub template: Option<ChatTemplate>,
    /// Decode speculatively whenever a request runs alone. Its tokens stay the same.
    pub draft: Option<Draft>,
    /// Always guess this many tokens. By default the number adapts to what guessing gains.
    pub draft_tokens: Option<usize>,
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
        }
    }
}

/// What a [`Session`] holds. A page has the keys and values of 64 tokens. A sequence's state
/// in state-space layers counts for as many pages as it would fill, or without attention for one.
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
    /// The most that those two add up to.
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
pub struct Session {
    engine: Engine,
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    context: usize,
    scheduler: Scheduler,
    speculator: Option<Speculator>,
    submitted: u64,
}

impl Session {
    /// Checks the options. Memory is taken as requests need it.
    pub fn new(engine: Engine, tokenizer: Tokenizer, options: &SessionOptions) -> Result<Self> {
        let SessionOptions { max_batch, cache_bytes, draft_tokens, .. } = *options;
        let step_tokens = options.step_tokens.unwrap_or(engine.prefill_chunk());
        let context = options.context.unwrap_or(engine.model().config().context_length);
        if [context, max_batch, step_tokens].contains(&0) {
            let problem = "a context, a batch or a step of 0 holds nothing; expected at least 1";
            return Err(Error::Argument(problem.into()));
        }
        engine.model().config().check_reach(context)?;
        let cache = engine.new_cache();
        let (page_bytes, states) = (cache.page_bytes(), cache.states.pages);
        let usual =
            cache.pages.needed_for(context).saturating_add(states.saturating_mul(max_batch));
        let page_limit = cache_bytes.map_or(usual, |bytes| bytes / page_bytes);
        if cache.capacity(page_limit) == 0 {
            let least = cache.pages_to_reach(1) * page_bytes;
            return Err(Error::Argument(format!(
                "the KV cache needs at least {least} bytes; give it more memory"
            )));
        }
        let speculator = |draft| Speculator::new(draft, draft_tokens, &engine, &tokenizer);
        Ok(Self {
            context: context.min(cache.capacity(page_limit)),
            speculator: options.draft.as_ref().map(speculator).transpose()?,
            template: options.template.clone(),
            scheduler: Scheduler::new(max_batch, step_tokens, page_limit),
            submitted: 0,
            engine,
            tokenizer,
        })
    }

    /// The engine inside.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The most tokens in a prompt, or in a prompt and its continuation.
    pub fn context(&self) -> usize {
        self.context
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
        mut on_token: impl FnMut(&Token) -> ControlFlow<()>,
    ) -> Result<Generation> {
        if !self.is_idle() {
            let problem = "other requests are under way; finish or cancel them, or use `submit`";
            return Err(Error::Argument(problem.into()));
        }
        let id = self.submit(prompt, options)?;
        let (mut tokens, mut text_len) = (0, 0);
        loop {
            let (mut is_cancelled, mut outcome) = (false, None);
            for (_, event) in self.step() {
                match event {
                    Event::Token(_) if is_cancelled => {}
                    Event::Token(token) => {
                        (tokens, text_len) = (tokens + 1, text_len + token.text.len());
                        is_cancelled = on_token(&token).is_break();
                    }
                    Event::Finished(finished) => outcome = Some(finished?),
                }
            }
            let Some(mut generation) = outcome.or_else(|| is_cancelled.then(|| self.cancel(id))?)
            else {
                continue;
            };
            // A step that guessed may have gone on past the token that cancelled.
            if generation.tokens.len() > tokens {
                generation.tokens.truncate(tokens);
                generation.text.truncate(text_len);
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
        options.check()?;
        let mut options = options.clone();
        let tokens = match prompt.into() {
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
        self.scheduler.waiting.push_back(Sequence::new(
            id,
            tokens,
            cache,
            options,
            &self.tokenizer,
        )?);
        self.submitted += 1;
        Ok(id)
    }

    /// Runs one pass over the batch: a token for each request that is generating, or several with a
    /// draft, and a chunk of the prompts that are still being read.
    pub fn step(&mut self) -> Vec<(RequestId, Event)> {
        let counts = self.scheduler.plan(&self.engine);
        match (self.speculator.take(), &counts[..]) {
            (Some(mut speculator), &[count]) => {
                self.advance_with_guess(&mut speculator, count);
                self.speculator = Some(speculator);
            }
            (speculator, _) => {
                self.speculator = speculator;
                self.advance(&counts);
            }
        }
        let mut over = self.scheduler.retire();
        let sequences = over.iter_mut().chain(&mut self.scheduler.running);
        sequences.flat_map(|Sequence { id, news, .. }| news.drain(..).map(|it| (*id, it))).collect()
    }

    /// Feeds each running sequence so many of its tokens.
    fn advance(&mut self, counts: &[usize]) {
        self.scheduler.make_room(&self.engine, counts);
        let running = &mut self.scheduler.running;
        let fed = running.iter_mut().zip(counts).filter(|(_, count)| **count > 0);
        let feeds = fed.map(|(Sequence { cache, tokens, .. }, &count)| {
            let unseen = &tokens[cache.len()..];
            let logits = if count == unseen.len() { Logits::Last } else { Logits::None };
            Feed::new(cache, &unseen[..count]).logits(logits)
        });
        self.engine.step(&mut feeds.collect::<Vec<_>>()).expect("the prompts were validated");
        let ready = running.iter_mut().filter(|sequence| sequence.pending() == 0).collect();
        self.engine.with_each_row(ready, Sequence::accept);
    }

    /// The same for a sequence that runs alone.
    fn advance_with_guess(&mut self, speculator: &mut Speculator, count: usize) {
        let guess = speculator.guess(&self.scheduler.running[0], count, &self.engine);
        let before = self.scheduler.running[0].generated();
        if guess.is_empty() {
            self.advance(&[count]);
        } else {
            self.scheduler.make_room(&self.engine, &[count + guess.len()]);
            self.scheduler.running[0].check_guess(&mut self.engine, &guess);
        }
        let sequence = &self.scheduler.running[0];
        speculator.learn(sequence, count, guess.len(), sequence.generated() - before);
    }

    /// Ends a request and frees its pages. `None` if it is over already.
    pub fn cancel(&mut self, id: RequestId) -> Option<Generation> {
        Some(self.scheduler.remove(id)?.generation(Finish::Cancelled))
    }

    /// Whether no request is running or waiting.
    pub fn is_idle(&self) -> bool {
        self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty()
    }

    /// Requests and memory, as they are now.
    pub fn usage(&self) -> Usage {
        let Scheduler { running, waiting, page_limit, preemptions, .. } = &self.scheduler;
        let cached_pages = self.scheduler.kept_pages();
        Usage {
            running: running.len(),
            waiting: waiting.len(),
            used_pages: self.engine.census.pages() - cached_pages,
            cached_pages,
            page_limit: *page_limit,
            page_bytes: self.engine.new_cache().page_bytes(),
            preemptions: *preemptions,
        }
    }
}

fn common_start(first: &[u32], second: &[u32]) -> usize {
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
