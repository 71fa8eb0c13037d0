//! Where a session sends its steps, on ranks that only keep a record.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::*;
use crate::engine::ranks::{Batch, Leading, Move, RankHook, Ranks, Spread, View};
use crate::{Engine, EngineOptions, GenerateOptions, Model, NodeId, Prompt, SessionOptions};

#[derive(Default)]
struct Record {
    /// Each step's worker and tokens.
    steps: Vec<(usize, usize)>,
    moves: Vec<(usize, usize)>,
    freed_on: Vec<usize>,
}

struct Recording {
    spread: Spread,
    vocab_size: usize,
    pending: VecDeque<(Ticket, Vec<f32>)>,
    record: Arc<Mutex<Record>>,
}

impl Ranks for Recording {
    fn spread(&self) -> &Spread {
        &self.spread
    }

    fn start(
        &mut self,
        worker: usize,
        batches: Vec<Batch>,
        _: Option<(&[NodeId], View, RankHook<'_>)>,
    ) -> Result<Ticket> {
        let steps = &mut self.record.lock().unwrap().steps;
        steps.push((worker, batches.iter().map(Batch::rows).sum()));
        let logits = batches.iter().map(Batch::logit_rows).sum::<usize>() * self.vocab_size;
        self.pending.push_back((steps.len() as Ticket, vec![0.0; logits]));
        Ok(steps.len() as Ticket)
    }

    fn finish(&mut self, _: Duration) -> Result<Option<(Ticket, Vec<f32>)>> {
        Ok(self.pending.pop_front())
    }

    fn transfer(&mut self, from: usize, to: usize, _: Move) -> Result<()> {
        self.record.lock().unwrap().moves.push((from, to));
        Ok(())
    }

    fn free(&mut self, worker: usize, _: Vec<u64>) -> Result<()> {
        self.record.lock().unwrap().freed_on.push(worker);
        Ok(())
    }

    fn has_disagreed(&self) -> bool {
        false
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }
}

struct Job {
    session: Session,
    record: Arc<Mutex<Record>>,
}

impl Job {
    fn new([prefill, decode, stages]: [usize; 3], placement: PoolPlacement) -> Self {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/builtin/model.gguf");
        let (model, record) = (Model::open(path).unwrap(), Arc::default());
        let ranks = Recording {
            spread: Spread {
                workers: Workers { decode, prefill, stages, placement },
                seats: vec![Vec::new(); model.graph().nodes().len()],
                prefill_chunk: 64,
                cache_room: None,
                adapter: None,
                description: Vec::new(),
                warnings: Vec::new(),
            },
            vocab_size: model.config().vocab_size,
            pending: VecDeque::new(),
            record: Arc::clone(&record),
        };
        let leading = Some(Leading::new(Box::new(ranks)));
        let engine = Engine::assemble(&model, &EngineOptions::default(), None, leading).unwrap();
        let options = SessionOptions { cache_bytes: Some(1 << 30), ..SessionOptions::default() };
        Self {
            session: Session::new(engine, model.tokenizer().unwrap(), &options).unwrap(),
            record,
        }
    }

    fn submit(&mut self, token: u32, len: usize, max_tokens: usize) -> RequestId {
        let options = GenerateOptions { max_tokens, ignore_eos: true, ..Default::default() };
        self.session.submit(Prompt::Tokens(&vec![token; len]), &options).unwrap()
    }

    fn run(&mut self) -> Record {
        while !self.session.is_idle() {
            self.session.step();
        }
        std::mem::take(&mut self.record.lock().unwrap())
    }
}

#[test]
fn a_prompt_is_read_in_one_pool_and_its_pages_follow_each_chunk_to_the_other() {
    let mut job = Job::new([1, 1, 1], PoolPlacement::Load);
    job.submit(5, 150, 3);
    let record = job.run();
    assert_eq!(record.steps, [(1, 64), (1, 64), (1, 22), (0, 1), (0, 1)]);
    assert_eq!(record.moves, [(1, 0); 3]);
}

#[test]
fn a_request_goes_to_the_next_worker_or_to_the_one_with_its_prefix() {
    for (placement, expected) in [(PoolPlacement::Turn, (1, 10)), (PoolPlacement::Prefix, (0, 10))]
    {
        let mut job = Job::new([0, 2, 1], placement);
        job.submit(5, 50, 1);
        assert_eq!(job.run().steps, [(0, 50)]);
        job.submit(5, 60, 1);
        let record = job.run();
        assert_eq!((record.steps, record.moves.len()), (vec![expected], expected.0));
    }
}

#[test]
fn by_load_short_prompts_avoid_the_worker_with_a_long_one() {
    for (placement, expected) in [(PoolPlacement::Turn, 3), (PoolPlacement::Load, 7)] {
        let mut job = Job::new([0, 2, 1], placement);
        for (token, len) in [(5, 200), (6, 3), (7, 4)] {
            job.submit(token, len, 1);
        }
        let steps = job.run().steps.into_iter().filter(|(worker, _)| *worker == 1);
        assert_eq!(steps.map(|(_, tokens)| tokens).sum::<usize>(), expected);
    }
}

#[test]
fn no_request_in_a_pipeline_waits_for_the_others_to_end() {
    let mut job = Job::new([0, 1, 3], PoolPlacement::Load);
    (0..6).for_each(|token| _ = job.submit(token, 2, 100));
    (0..30).for_each(|_| _ = job.session.step());
    let counts = Vec::from_iter(job.session.scheduler.running.iter().map(Sequence::generated));
    assert!(counts.len() == 6 && counts.iter().all(|&count| count >= 9), "{counts:?}");
}

#[test]
fn both_pools_drop_the_cache_of_a_cancelled_request_before_they_take_another() {
    let mut job = Job::new([1, 1, 1], PoolPlacement::Load);
    let id = job.submit(5, 150, 9);
    job.session.step();
    job.session.cancel(id);
    job.submit(6, 10, 9);
    job.session.step();
    assert_eq!(job.record.lock().unwrap().freed_on, [1, 0]);
}
