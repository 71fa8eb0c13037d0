//! An engine whose model is spread over several processes, the *ranks*.
//!
//! The engine on rank 0 leads: it turns steps into [`Batch`]es, and keeps track of who holds which
//! cache. Every rank, 0 included, serves those with an engine for its own shard. `tokscope-cluster`
//! makes the shards and carries the messages.

mod leading;
mod serving;

use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokscope_base::Result;

use super::{Engine, EngineOptions, Rounding, rounding};
use crate::backend::copies::Claim;
use crate::backend::feed::Feed;
use crate::graph::{Node, NodeId};
use crate::kernels::device::{Adapter, Device};
use crate::model::Model;
pub(crate) use leading::Leading;
pub use serving::Serving;

/// What [`Engine::new`] asks for ranks.
pub trait Cluster: std::fmt::Debug + Send + Sync + RefUnwindSafe {
    /// `None` for a model that rank 0 runs alone, such as a draft.
    fn open(&self, model: &Model, options: &EngineOptions) -> Result<Option<Box<dyn Ranks>>>;
}

/// Is shown the rows of a node, and may replace them.
pub type RankHook<'a> = &'a mut dyn FnMut(&Node, &mut [f32]) -> Result<()>;

/// Numbers a step that has been started.
pub type Ticket = u64;

/// The ranks of one engine. Each does what it is given in the order in which it is given. After an
/// error other than a hook's, every call fails.
pub trait Ranks: Send + Sync {
    /// Who computes what.
    fn spread(&self) -> &Spread;

    /// Returns once rank 0 has done its own part, and any hook has seen every tapped node.
    fn start(
        &mut self,
        worker: usize,
        batches: Vec<Batch>,
        taps: Option<(&[NodeId], View, RankHook<'_>)>,
    ) -> Result<Ticket>;

    /// Waits at most so long for a step to end, and gives its ticket and logits. A worker's steps
    /// end in order.
    fn finish(&mut self, timeout: Duration) -> Result<Option<(Ticket, Vec<f32>)>>;

    /// Has one worker send pages and states to another.
    fn transfer(&mut self, from: usize, to: usize, what: Move) -> Result<()>;

    /// Has a worker drop caches that are no longer needed.
    fn free(&mut self, worker: usize, caches: Vec<u64>) -> Result<()>;

    /// Whether ranks that all compute a tapped node have ever disagreed on its bits.
    fn has_disagreed(&self) -> bool;

    /// An error once a rank has been lost.
    fn check(&self) -> Result<()>;
}

/// What a tap shows when the ranks of a stage each have their own values. Ranks count within a stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum View {
    /// The first rank's copy, and the sum of all terms.
    #[default]
    Gathered,
    /// This rank's copy, which the others then go on with too.
    CopyOf(usize),
    /// The same, and this rank's term in place of the sum.
    TermOf(usize),
}

/// How a model is spread.
#[derive(Clone, Debug)]
pub struct Spread {
    /// How many instances of it there are, and how deep.
    pub workers: Workers,
    /// For each node, the ranks of the first worker that compute it.
    pub seats: Vec<Vec<Seat>>,
    /// See [`Engine::prefill_chunk`].
    pub prefill_chunk: usize,
    /// The most cache that every rank has memory for, in bytes of the whole model's. `None` if unknown.
    pub cache_room: Option<usize>,
    /// One of the ranks' GPUs, an emulated one if any is.
    pub adapter: Option<Adapter>,
    /// A line for each rank, on what it holds.
    pub description: Vec<String>,
    /// See [`Engine::warnings`].
    pub warnings: Vec<String>,
}

/// One rank's part in a node.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Seat {
    pub rank: usize,
    pub held: Held,
    pub device: Device,
    pub has_int16: bool,
}

/// What a rank computes of a node's rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Held {
    /// All of them.
    Whole,
    /// Some channels.
    Channels(Portion),
    /// A term of a sum over the ranks. That of a matmul comes from these channels of its input.
    Term(Option<Portion>),
}

/// The same channels of each `span` in a row. There are several spans where there are experts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Portion {
    pub range: Range<usize>,
    pub span: usize,
}

impl Portion {
    /// Whether it has this channel of a row.
    pub fn contains(&self, channel: usize) -> bool {
        self.range.contains(&(channel % self.span))
    }
}

/// The instances of a model. Those that decode come first, and rank 0 is in the first of all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workers {
    /// Those that decode. Without the next, they read prompts too.
    pub decode: usize,
    /// Those that only read prompts.
    pub prefill: usize,
    /// The stages of each one's pipeline.
    pub stages: usize,
    /// How a request gets its worker in each pool.
    pub placement: PoolPlacement,
}

impl Workers {
    const ONE: Self = Self { decode: 1, prefill: 0, stages: 1, placement: PoolPlacement::Load };

    /// Whether some ranks would idle unless several steps were under way.
    pub(crate) fn overlap(self) -> bool {
        (self.decode + self.prefill) * self.stages > 1
    }
}

/// How a request gets its worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolPlacement {
    /// Each in turn.
    Turn,
    /// The one with the fewest tokens to compute.
    Load,
    /// The one that holds the longest start of its prompt, and of equal ones by load.
    Prefix,
}

/// One pass through the stages of a worker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    feeds: Vec<BatchFeed>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct BatchFeed {
    cache: Claim,
    tokens: Vec<u32>,
    positions: Option<Vec<u32>>,
    /// None, one or all.
    logit_rows: usize,
    is_long: bool,
    keeps_all_pages: bool,
}

impl Batch {
    /// Its tokens.
    pub fn rows(&self) -> usize {
        self.feeds.iter().map(|feed| feed.tokens.len()).sum()
    }

    /// Those of them that get logits.
    pub fn logit_rows(&self) -> usize {
        self.feeds.iter().map(|feed| feed.logit_rows).sum()
    }
}

/// Brings one worker's copy of a cache up to another's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Move {
    source: u64,
    len: usize,
    target: Claim,
}

#[doc(hidden)]
impl Engine {
    pub fn spread(&self) -> Option<&Spread> {
        self.ranks.as_ref().map(Leading::spread)
    }

    /// Empty without ranks.
    pub fn seats(&self, node: &Node) -> &[Seat] {
        self.spread().map_or(&[], |spread| &spread.seats[node.id.index()])
    }

    pub fn rounding_in(&self, seat: &Seat, node: &Node) -> Rounding {
        rounding::rounding_on(seat.device, node, &self.options, seat.has_int16)
    }

    pub fn set_view(&mut self, view: View) {
        self.ranks.iter_mut().for_each(|it| it.view = view);
    }

    /// See [`Ranks::has_disagreed`].
    pub fn has_disagreed(&self) -> bool {
        self.ranks.as_ref().is_some_and(|it| it.ranks.has_disagreed())
    }

    pub(crate) fn workers(&self) -> Workers {
        self.spread().map_or(Workers::ONE, |spread| spread.workers)
    }

    /// [`step`](Self::step) on one worker, without waiting for its end.
    pub(crate) fn start(&mut self, worker: usize, feeds: &mut [Feed<'_>]) -> Result<Ticket> {
        feeds.iter().try_for_each(|feed| self.validate(feed))?;
        feeds.iter_mut().try_for_each(|feed| self.refresh(feed))?;
        self.leading().start(worker, feeds, None)
    }

    pub(crate) fn leading(&mut self) -> &mut Leading {
        self.ranks.as_mut().expect("only ranks overlap their steps")
    }
}
