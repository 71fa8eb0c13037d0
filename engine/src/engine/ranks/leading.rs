//! Rank 0's side: cuts steps into batches, and has caches brought to the worker that needs them.

use std::collections::VecDeque;
use std::time::Duration;

use tokscope_base::Result;

use super::{Batch, BatchFeed, Move, Ranks, Spread, Ticket, View};
use crate::backend::cache::KvCache;
use crate::backend::copies::Freed;
use crate::backend::cpu::Listener;
use crate::backend::feed::{Feed, Logits};
use crate::graph::Graph;

pub(crate) struct Leading {
    pub ranks: Box<dyn Ranks>,
    pub view: View,
    /// One for each worker.
    freed: Vec<Freed>,
    /// Steps that nobody will ask about, the oldest first.
    unawaited: VecDeque<Ticket>,
    /// Steps that ended while another was awaited.
    ended: VecDeque<(Ticket, Vec<f32>)>,
    /// Those of the last step that was awaited.
    pub logits: Vec<f32>,
}

impl Leading {
    pub fn new(ranks: Box<dyn Ranks>) -> Self {
        let workers = ranks.spread().workers;
        Self {
            ranks,
            view: View::default(),
            freed: (0..workers.decode + workers.prefill).map(|_| Freed::default()).collect(),
            unawaited: VecDeque::new(),
            ended: VecDeque::new(),
            logits: Vec::new(),
        }
    }

    pub fn spread(&self) -> &Spread {
        self.ranks.spread()
    }

    /// A whole step, on the first worker.
    pub fn run(
        &mut self,
        graph: &Graph,
        feeds: &mut [Feed<'_>],
        listener: Option<Listener<'_>>,
    ) -> Result<()> {
        let ticket = self.start(0, feeds, listener.map(|listener| (graph, listener)))?;
        while let Some(earlier) = self.unawaited.pop_front() {
            self.wait_for(earlier)?;
        }
        self.wait_for(ticket)
    }

    /// A step without logits, which the next can follow into the pipeline.
    pub fn run_unawaited(&mut self, feeds: &mut [Feed<'_>]) -> Result<()> {
        if self.unawaited.len() > self.spread().workers.stages {
            let oldest = self.unawaited.pop_front().expect("there are several");
            self.wait_for(oldest)?;
        }
        let ticket = self.start(0, feeds, None)?;
        self.unawaited.push_back(ticket);
        Ok(())
    }

    fn wait_for(&mut self, ticket: Ticket) -> Result<()> {
        loop {
            if let Some(index) = self.ended.iter().position(|(ended, _)| *ended == ticket) {
                (_, self.logits) = self.ended.remove(index).expect("it was found");
                return Ok(());
            }
            self.ended.extend(self.ranks.finish(Duration::MAX)?);
        }
    }

    /// Waits at most so long for any step that [`start`](Self::start) began.
    pub fn finish(&mut self, timeout: Duration) -> Result<Option<Ticket>> {
        let ended = match self.ended.pop_front() {
            None => self.ranks.finish(timeout)?,
            ended => ended,
        };
        Ok(ended.map(|(ticket, logits)| {
            self.logits = logits;
            ticket
        }))
    }

    pub fn start(
        &mut self,
        worker: usize,
        feeds: &mut [Feed<'_>],
        listener: Option<(&Graph, Listener<'_>)>,
    ) -> Result<Ticket> {
        feeds.iter_mut().try_for_each(|feed| self.bring(feed.cache, worker))?;
        self.free(worker)?;
        let Some((graph, (taps, hook))) = listener else {
            let batches = self.batches(worker, feeds, self.batch_rows(feeds));
            return self.ranks.start(worker, batches, None);
        };
        let nodes = graph.nodes().iter().map(|node| node.id);
        let tapped = Vec::from_iter(nodes.filter(|&node| taps.contains(node)));
        let batches = self.batches(worker, feeds, usize::MAX);
        self.ranks.start(worker, batches, Some((&tapped, self.view, hook)))
    }

    /// The later stages idle while a pipeline fills, and the earlier ones while it drains, for as
    /// long as one batch takes. Much shorter batches would read the weights too often.
    fn batch_rows(&self, feeds: &[Feed<'_>]) -> usize {
        let Spread { workers, prefill_chunk, .. } = self.spread();
        match workers.stages {
            1 => usize::MAX,
            _ => prefill_chunk / 2 + feeds.iter().filter(|feed| feed.tokens.len() == 1).count(),
        }
    }

    /// The caches grow as the worker's will, a batch at a time.
    fn batches(&self, worker: usize, feeds: &mut [Feed<'_>], most_rows: usize) -> Vec<Batch> {
        let freed = &self.freed[worker];
        let mut batches = vec![Batch::default()];
        let mut room = most_rows;
        for feed in feeds {
            let mut done = 0;
            while done < feed.tokens.len() {
                if room == 0 {
                    batches.push(Batch::default());
                    room = most_rows;
                }
                let span = done..done + room.min(feed.tokens.len() - done);
                (done, room) = (span.end, room - span.len());
                let positions = feed.positions.map(|positions| &positions[span.clone()]);
                let tokens = &feed.tokens[span];
                feed.cache.append(tokens, positions);
                feed.cache.states.count();
                let len = feed.cache.len();
                let part = BatchFeed {
                    cache: feed.cache.copies.claim(worker, len, freed),
                    tokens: tokens.into(),
                    positions: positions.map(Vec::from),
                    logit_rows: match feed.logits {
                        Logits::None => 0,
                        Logits::Last => usize::from(done == feed.tokens.len()),
                        Logits::All => tokens.len(),
                    },
                    is_long: feed.cache.is_long,
                    keeps_all_pages: feed.cache.keeps_all_pages,
                };
                batches.last_mut().expect("there is one").feeds.push(part);
            }
        }
        batches
    }

    /// Call it before the worker takes more memory.
    fn free(&mut self, worker: usize) -> Result<()> {
        let caches = self.freed[worker].take();
        if caches.is_empty() { Ok(()) } else { self.ranks.free(worker, caches) }
    }

    /// Has what the worker lacks of a cache sent to it.
    pub fn bring(&mut self, cache: &mut KvCache, worker: usize) -> Result<()> {
        let len = cache.len();
        if cache.copies.len_on(worker) == len {
            return Ok(());
        }
        let (from, source) = cache.copies.whole(len).expect("some worker computed its last token");
        self.free(worker)?;
        let target = cache.copies.claim(worker, len, &self.freed[worker]);
        self.ranks.transfer(from, worker, Move { source, len, target })
    }
}
