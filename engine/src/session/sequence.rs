//! One request on its way: its tokens, its cache, and the turning of logits into text.

use std::time::{Duration, Instant};

use tokscope_base::Result;

use super::checkpoints::WORTH_KEEPING;
use super::embedding::{Pool, Pooling};
use super::guide::Guide;
use super::output::Output;
use super::prefix_cache::End;
use super::request::{
    Event, Finish, GenerateOptions, Generation, LogProbabilities, RequestId, Token,
};

use crate::backend::cache::KvCache;
use crate::backend::feed::{Feed, Logits};
use crate::backend::taps::Taps;
use crate::engine::Engine;
use crate::engine::ranks::Ticket;
use crate::sampler::{Sampler, ranking};
use crate::text::tokenizer::Tokenizer;

pub(super) struct Sequence {
    pub id: RequestId,
    /// The prompt, then what has been generated. The cache holds some start of it.
    pub tokens: Vec<u32>,
    pub cache: KvCache,
    /// What the last logits gave, until the step reports it.
    pub events: Vec<Event>,
    /// The hooks that the request listens to. Its cache may hold replaced values, so it is not
    /// shared.
    pub taps: Option<Taps>,
    pub prompt_len: usize,
    /// Where it parts from a cached sequence that could not go back so far; or 0.
    pub fork: usize,
    /// The lengths at which a step ends, so that a recurrent state can be kept.
    pub pauses: Vec<(usize, End)>,
    /// In a cluster, the worker that it has been placed on.
    pub worker: Option<usize>,
    /// While that is a prefill worker, the one that its cache is sent to.
    pub decoder: Option<usize>,
    /// The last step that it was in.
    pub last_step: Ticket,
    /// The step whose logits are on their way to it.
    pub awaits: Option<Ticket>,
    options: GenerateOptions,
    pub sampler: Sampler,
    guide: Option<Guide>,
    /// Whether tokens that its constraint forces are taken at once, and fed like a prompt.
    pub skips_ahead: bool,
    output: Output,
    prompt_logprobs: Vec<LogProbabilities>,
    /// Present if it is for an embedding.
    pub pool: Option<Pool>,
    submitted: Instant,
    /// When it first ran.
    started: Option<Instant>,
    /// The tokens that were in its cache when it first ran.
    cached_tokens: usize,
    prefilled: Option<Instant>,
    drafted_tokens: usize,
    accepted_tokens: usize,
}

impl Sequence {
    /// `options.end_tokens` are all that end it.
    pub fn new(
        id: RequestId,
        tokens: Vec<u32>,
        cache: KvCache,
        options: GenerateOptions,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let mut sampler = Sampler::new(&options.sampling)?;
        sampler.note_prompt(&tokens);

        Ok(Self {
            guide: Guide::new(&options)?,
            skips_ahead: options.log_probabilities.is_none(),
            output: Output::new(tokenizer, &tokens, &options)?,
            prompt_logprobs: Vec::new(),
            pool: None,
            prompt_len: tokens.len(),
            fork: 0,
            pauses: Vec::new(),
            events: Vec::new(),
            taps: None,
            worker: None,
            decoder: None,
            last_step: 0,
            awaits: None,
            submitted: Instant::now(),
            started: None,
            cached_tokens: 0,
            prefilled: None,
            drafted_tokens: 0,
            accepted_tokens: 0,
            id,
            tokens,
            cache,
            options,
            sampler,
        })
    }

    /// Tokens to compute before the next can be picked.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.cache.len()
    }

    /// Those of them that the next step may feed.
    pub fn ready(&self) -> usize {
        if self.awaits.is_some() {
            return 0;
        }
        let ahead = self.pauses.iter().map(|(len, _)| *len).filter(|&len| len > self.cache.len());
        ahead.fold(self.tokens.len(), usize::min) - self.cache.len()
    }

    /// Has a recurrent state kept at this length, where another prompt parts from this one.
    pub fn pause_at_fork(&mut self, len: usize) {
        let is_ahead = len >= self.cache.len() + WORTH_KEEPING && len < self.tokens.len();
        if self.cache.is_recurrent() && self.taps.is_none() && is_ahead {
            self.pauses.retain(|(other, _)| *other != len);
            self.pauses.push((len, End::Fork));
        }
    }

    pub fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    /// The most tokens that can still be picked.
    pub fn room(&self) -> usize {
        (self.options.max_tokens - self.generated())
            .min(self.cache.limit().saturating_add(1) - self.tokens.len())
    }

    /// If the cache is past the pause near the prompt's end, its own end stands in for that.
    pub fn with_cache(mut self, cache: KvCache) -> Self {
        for (len, _) in self.pauses.iter_mut().filter(|(_, end)| *end == End::Prompt) {
            *len = cache.len().max(*len);
        }
        Self { cache, ..self }
    }

    pub fn note_start(&mut self) {
        if self.started.is_none() {
            self.started = Some(Instant::now());
            self.cached_tokens = self.cache.len();
        }
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.events.last(), Some(Event::Finished(_)))
    }

    /// Whether its prompt's tokens still need logits, so that none may come from a cache.
    pub fn needs_every_row(&self) -> bool {
        let is_scoring =
            self.options.prompt_log_probabilities.is_some() && self.prefilled.is_none();
        is_scoring || self.pool.as_ref().is_some_and(|pool| pool.pooling == Pooling::Mean)
    }

    /// So many of its pending tokens, with the logits that it needs of them.
    pub fn feed(&mut self, count: usize) -> Feed<'_> {
        let logits = match count {
            _ if self.needs_every_row() => Logits::All,
            _ if count == self.pending() => Logits::Last,
            _ => Logits::None,
        };
        let unseen = &self.tokens[self.cache.len()..];
        Feed::new(&mut self.cache, &unseen[..count]).logits(logits)
    }

    /// Takes those rows, after a step of which it had a share of `model_time`.
    pub fn accept_rows(&mut self, logits: &[f32], vocab_size: usize, model_time: Duration) {
        self.guide.iter().for_each(|guide| guide.note_step(model_time));
        let rows = logits.chunks_exact(vocab_size);
        // Each row predicts the token at this index.
        let indices = self.cache.len() + 1 - rows.len()..;
        let scoring = self.options.prompt_log_probabilities.filter(|_| self.prefilled.is_none());
        for (row, index) in rows.zip(indices) {
            match (self.tokens.get(index), scoring) {
                // After a preemption, it has some of them already.
                (Some(&token), Some(count)) if index > self.prompt_logprobs.len() => {
                    self.prompt_logprobs.push(logprobs(row, token, count));
                }
                (Some(_), _) => {}
                (None, _) => {
                    self.events
                        .extend(scoring.map(|_| Event::Prompt(self.prompt_logprobs.clone())));
                    self.accept(row);
                }
            }
        }
    }

    fn accept(&mut self, logits: &[f32]) {
        self.prefilled.get_or_insert_with(Instant::now);
        if let Some(end) = self.pick(logits).transpose() {
            self.events.push(Event::Finished(end.map(|finish| self.generation(finish))));
        }
    }

    /// Feeds the pending tokens and `draft` together, and picks for as long as the draft holds.
    pub fn verify_draft(&mut self, engine: &mut Engine, draft: &[u32]) -> Result<()> {
        let pending = self.pending();
        let vocab_size = engine.model().config().vocab_size;
        let fed = [&self.tokens[self.cache.len()..], draft].concat();
        let before = (!self.cache.can_go_back()).then(|| self.cache.clone());
        let feed = Feed::new(&mut self.cache, &fed).logits(Logits::All);
        let start = Instant::now();
        let logits = engine.step(&mut [feed])?;
        self.guide.iter().for_each(|guide| guide.note_step(start.elapsed()));
        self.drafted_tokens += draft.len();
        let drafted = draft.iter().map(Some).chain([None]);
        for (logits, drafted) in logits.chunks_exact(vocab_size).skip(pending - 1).zip(drafted) {
            self.accept(logits);
            if self.is_finished() || self.tokens.last() != drafted {
                break;
            }
            self.accepted_tokens += 1;
        }
        let held = self.tokens.len() - 1;
        match before {
            Some(before) if held < self.cache.len() => self.cache = before,
            _ => self.cache.truncate(held),
        }
        Ok(())
    }

    fn pick(&mut self, logits: &[f32]) -> Result<Option<Finish>> {
        if self.options.max_tokens == 0 {
            return Ok(Some(Finish::MaxTokens));
        }
        let id = match &mut self.guide {
            Some(guide) => guide.draw(&mut self.sampler, logits)?,
            None => self.sampler.pick(&self.sampler.adjusted(logits))?,
        };
        let logprobs = self.options.log_probabilities.map(|count| logprobs(logits, id, count));
        let mut finish = self.push(id, logprobs)?;
        while finish.is_none()
            && self.skips_ahead
            && let Some(guide) = &mut self.guide
            && let Some(id) = guide.forced_token()?
        {
            finish = self.push(id, None)?;
        }
        Ok(finish)
    }

    fn push(
        &mut self,
        id: u32,
        log_probabilities: Option<LogProbabilities>,
    ) -> Result<Option<Finish>> {
        self.tokens.push(id);
        self.sampler.note(id);
        if let Some(guide) = &mut self.guide {
            guide.advance(id)?;
            if guide.is_in_calls() {
                self.output.drop_stop_strings();
            }
        }
        let is_end = self.options.end_tokens.contains(&id);
        let mut finish = [
            (is_end || self.guide.as_ref().is_some_and(Guide::is_complete), Finish::EndToken),
            (self.generated() == self.options.max_tokens, Finish::MaxTokens),
            (self.tokens.len() > self.cache.limit(), Finish::ContextFull),
        ]
        .into_iter()
        .find_map(|(holds, finish)| holds.then_some(finish));
        let (text, parts) = self.output.push((!is_end).then_some(id), &mut finish)?;
        self.events.push(Event::Token(Token { id, text, parts, log_probabilities }));
        Ok(finish)
    }

    pub fn generation(&self, finish: Finish) -> Generation {
        let now = Instant::now();
        let started = self.started.unwrap_or(now);
        let prefilled = self.prefilled.unwrap_or(now);
        let (prompt, generated) = self.tokens.split_at(self.prompt_len);
        Generation {
            prompt_tokens: prompt.into(),
            cached_tokens: self.cached_tokens,
            tokens: generated.into(),
            text: self.output.text.clone(),
            message: self.output.message.clone(),
            prompt_log_probabilities: self.prompt_logprobs.clone(),
            embedding: self.pool.as_ref().map(Pool::normalized),
            finish,
            drafted_tokens: self.drafted_tokens,
            accepted_tokens: self.accepted_tokens,
            queue_time: started - self.submitted,
            prefill_time: prefilled - started,
            decode_time: now - prefilled,
        }
    }
}

fn logprobs(logits: &[f32], chosen: u32, count: usize) -> LogProbabilities {
    let log_sum_exp = ranking::log_sum_exp(logits);
    let of = |logit: f32| (f64::from(logit) - log_sum_exp) as f32;
    let likeliest = ranking::top_k(logits, count).into_iter();
    LogProbabilities {
        chosen: of(logits[chosen as usize]),
        likeliest: likeliest.map(|it| (it.token, of(it.score))).collect(),
    }
}
