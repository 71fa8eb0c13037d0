//! Lets methods be written as plain `async` code, while all their requests share one batch.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::future::poll_fn;
use std::ops::{ControlFlow, Range};
use std::task::{Context, Poll, Waker};

use tokscope_base::Result;
use tokscope_engine::{Event, GenerateOptions, Generation, RequestId, Session};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::prompter::Prompter;
use crate::question::Question;
use crate::sample::{Sample, SampledToken};

/// What runs requests: a [`Session`] with no others, or a share of one.
pub trait Generator {
    /// As [`Session::submit`].
    fn submit(&mut self, prompt: &[u32], options: &GenerateOptions) -> Result<RequestId>;
    /// As [`Session::step`]. An error ends the work.
    fn step(&mut self) -> Result<Vec<(RequestId, Event)>>;
    /// As [`Session::cancel`].
    fn cancel(&mut self, id: RequestId) -> Option<Generation>;
    /// As [`Session::max_batch`].
    fn max_batch(&self) -> usize;
}

impl Generator for Session {
    fn submit(&mut self, prompt: &[u32], options: &GenerateOptions) -> Result<RequestId> {
        Session::submit(self, prompt, options)
    }

    fn step(&mut self) -> Result<Vec<(RequestId, Event)>> {
        Ok(Session::step(self))
    }

    fn cancel(&mut self, id: RequestId) -> Option<Generation> {
        Session::cancel(self, id)
    }

    fn max_batch(&self) -> usize {
        Session::max_batch(self)
    }
}

/// The tokens that one question has cost, cancelled requests included.
#[derive(Default)]
pub struct Cost {
    /// Prompt tokens that were not cached.
    pub read: Cell<usize>,
    pub generated: Cell<usize>,
}

impl Cost {
    fn add(&self, Generation { prompt_tokens, cached_tokens, tokens, .. }: &Generation) {
        if !tokens.is_empty() {
            self.read.update(|sum| sum + prompt_tokens.len() - cached_tokens);
            self.generated.update(|sum| sum + tokens.len());
        }
    }
}

#[derive(Default)]
struct Request {
    tokens: Vec<SampledToken>,
    end: Option<Result<Generation>>,
}

pub struct Requests<'g> {
    generator: RefCell<&'g mut dyn Generator>,
    open: RefCell<HashMap<RequestId, Request>>,
}

impl<'g> Requests<'g> {
    pub fn new(generator: &'g mut dyn Generator) -> Self {
        Self { generator: generator.into(), open: RefCell::default() }
    }

    /// Runs jobs together, starting another whenever the batch has room. `on_done` gets each result
    /// with its job's index, as it comes.
    pub fn run<T>(
        &self,
        jobs: impl Iterator<Item = impl Future<Output = T>>,
        mut on_done: impl FnMut(usize, T) -> ControlFlow<()>,
    ) -> Result<()> {
        let (mut jobs, mut running) = (jobs.enumerate(), Vec::new());
        // A job waits for nothing but steps, so none needs waking.
        let mut context = Context::from_waker(Waker::noop());
        loop {
            let mut next = 0;
            loop {
                if next == running.len() {
                    let has_room = self.open.borrow().len() < self.generator.borrow().max_batch();
                    let Some((index, job)) = has_room.then(|| jobs.next()).flatten() else { break };
                    running.push((index, Box::pin(job)));
                }
                match running[next].1.as_mut().poll(&mut context) {
                    Poll::Pending => next += 1,
                    Poll::Ready(result) => {
                        if on_done(running.remove(next).0, result).is_break() {
                            return Ok(());
                        }
                    }
                }
            }
            if running.is_empty() {
                return Ok(());
            }
            self.step()?;
        }
    }

    fn step(&self) -> Result<()> {
        let mut open = self.open.borrow_mut();
        for (id, event) in self.generator.borrow_mut().step()? {
            match (open.get_mut(&id), event) {
                (Some(request), Event::Token(token)) => {
                    let logprob = token.log_probabilities.map_or(0.0, |it| it.chosen);
                    request.tokens.push(SampledToken { id: token.id, text: token.text, logprob });
                }
                (Some(request), Event::Finished(end)) => request.end = Some(end),
                _ => {}
            }
        }
        Ok(())
    }
}

/// Requests that run side by side. Dropping it cancels those that are left.
pub struct Group<'a, 'g> {
    requests: &'a Requests<'g>,
    cost: &'a Cost,
    /// Each with its place in the order of submission.
    left: Vec<(usize, RequestId)>,
    submitted: usize,
}

impl<'a, 'g> Group<'a, 'g> {
    pub fn new(requests: &'a Requests<'g>, cost: &'a Cost) -> Self {
        Self { requests, cost, left: Vec::new(), submitted: 0 }
    }

    /// Adds a sample of one prompt for each seed. The session computes the prompt once.
    pub fn submit(
        &mut self,
        prompt: &[u32],
        mut options: GenerateOptions,
        seeds: impl Iterator<Item = u64>,
    ) -> Result<()> {
        options.log_probabilities = Some(0);
        for seed in seeds {
            options.sampling.seed = seed;
            let id = self.requests.generator.borrow_mut().submit(prompt, &options)?;
            self.requests.open.borrow_mut().insert(id, Request::default());
            self.left.push((self.submitted, id));
            self.submitted += 1;
        }
        Ok(())
    }

    pub fn unfinished(&self) -> usize {
        self.left.len()
    }

    /// The next to finish, with its place.
    pub async fn next(&mut self) -> Result<Option<(usize, Sample)>> {
        if self.left.is_empty() {
            return Ok(None);
        }
        let finished = || {
            let open = self.requests.open.borrow();
            self.left.iter().position(|(_, id)| open[id].end.is_some())
        };
        let found = poll_fn(|_| finished().map_or(Poll::Pending, Poll::Ready)).await;
        let (place, id) = self.left.remove(found);
        let Request { tokens, end } =
            self.requests.open.borrow_mut().remove(&id).expect("it is open");
        let generation = end.expect("it has finished")?;
        self.cost.add(&generation);
        let Generation { prompt_tokens: prompt, text, finish, .. } = generation;
        Ok(Some((place, Sample { prompt, tokens, text, finish })))
    }

    /// In the order of submission.
    pub async fn all(mut self) -> Result<Vec<Sample>> {
        let mut all = Vec::new();
        while let Some(next) = self.next().await? {
            all.push(next);
        }
        all.sort_by_key(|(place, _)| *place);
        Ok(all.into_iter().map(|(_, sample)| sample).collect())
    }
}

impl Drop for Group<'_, '_> {
    fn drop(&mut self) {
        for (_, id) in &self.left {
            let ended = self.requests.open.borrow_mut().remove(id).and_then(|it| it.end?.ok());
            let generation = ended.or_else(|| self.requests.generator.borrow_mut().cancel(*id));
            generation.inspect(|it| self.cost.add(it));
        }
    }
}

/// The seed of the question at `index`.
pub fn seed_of(options: &GenerateOptions, index: usize) -> u64 {
    options.sampling.seed.wrapping_add(index as u64)
}

/// The seeds of some of a question's requests. The first has the question's own, as plain decoding
/// does. The others are hashed, or neighbouring seeds would share most of their samples.
pub fn seeds(seed: u64, requests: Range<usize>) -> impl Iterator<Item = u64> {
    requests.map(
        move |k| if k == 0 { seed } else { xxh3_64_with_seed(&(k as u64).to_le_bytes(), seed) },
    )
}

/// `count` samples of each question, all in one batch. Each has a seed of its own.
pub fn sample_each(
    generator: &mut dyn Generator,
    prompter: &Prompter,
    questions: &[&Question],
    options: &GenerateOptions,
    count: usize,
) -> Result<Vec<Vec<Sample>>> {
    let (requests, cost) = (&Requests::new(generator), &Cost::default());
    let jobs = questions.iter().enumerate().map(|(index, question)| async move {
        let own = prompter.with_stops(question, options.clone());
        let mut group = Group::new(requests, cost);
        group.submit(&prompter.encode(question)?, own, seeds(seed_of(options, index), 0..count))?;
        group.all().await
    });
    let mut all: Vec<_> = questions.iter().map(|_| Ok(Vec::new())).collect();
    requests.run(jobs, |index, samples| {
        all[index] = samples;
        if all[index].is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    all.into_iter().collect()
}
