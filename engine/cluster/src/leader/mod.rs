//! Rank 0, which gives the orders.

mod measuring;
mod opening;
mod steps;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use tokscope_engine::internal::{Cluster, Ranks};
use tokscope_engine::{EngineOptions, Error, Model, Result};

use crate::layout::Layout;
use crate::link::{Link, Tag, lock};
use crate::protocol::{Assignment, Order, version};
use crate::rank::Rank;
use steps::Pending;

/// Rank 0. Clones share it.
#[derive(Clone)]
pub struct Leader {
    link: Arc<Link>,
    state: Arc<Mutex<State>>,
}

struct State {
    rank: Rank,
    /// The steps whose logits have not been taken, the oldest first.
    pending: VecDeque<Pending>,
    /// Numbers engines and steps.
    last_number: u64,
}

/// One model in one layout. All its engines divide the layers alike.
struct Sharing {
    leader: Leader,
    model: Model,
    layout: Mutex<Layout>,
    assignment: Option<Assignment>,
}

impl std::fmt::Debug for Sharing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        lock(&self.layout).fmt(f)
    }
}

impl Cluster for Sharing {
    fn open(&self, model: &Model, options: &EngineOptions) -> Result<Option<Box<dyn Ranks>>> {
        if !model.is_clone_of(&self.model) {
            return Ok(None);
        }
        let layout = &mut lock(&self.layout);
        let ranks = opening::open(&self.leader, model, options, layout, self.assignment.clone())?;
        Ok(Some(Box::new(ranks)))
    }
}

impl Leader {
    pub(crate) fn new(rank: Rank) -> Self {
        let link = Arc::clone(&rank.link);
        Self {
            link,
            state: Arc::new(State { rank, pending: VecDeque::new(), last_number: 0 }.into()),
        }
    }

    /// Checks that every rank has this version. Call it once, before anything else.
    pub fn greet(&self) -> Result<()> {
        for rank in 1..self.ranks() {
            let (ours, theirs) = (version(), self.link.receive_json::<String>(rank, Tag::Hello)?);
            if theirs != ours {
                return Err(self.link.fail(format_args!(
                    "rank {rank} runs {theirs:.80}, but rank 0 runs {ours}; install the same on all"
                )));
            }
        }
        Ok(())
    }

    /// In the job.
    pub fn ranks(&self) -> usize {
        self.link.size()
    }

    /// With these options, an engine for `model` runs on the first ranks of the job, and an engine
    /// for any other model on rank 0 alone. `exact` and `kv_type` hold on every rank.
    pub fn share(
        &self,
        model: &Model,
        layout: &Layout,
        assignment: Option<Assignment>,
        mut options: EngineOptions,
    ) -> EngineOptions {
        let (model, layout) = (model.clone(), layout.clone().into());
        options.cluster =
            Some(Arc::new(Sharing { leader: self.clone(), model, layout, assignment }));
        options
    }

    /// Fails the job: every step returns this error, and every rank's alarm goes off.
    pub fn abandon(&self, reason: &str) {
        self.link.fail(reason);
    }

    /// Ends every rank's part, and MPI. Call it on the main thread. The error is the job's failure.
    pub fn end(&self) -> Result<()> {
        self.link.check()?;
        let mut state = lock(&self.state);
        state.receive_all_logits()?;
        self.link.send_json(0..self.ranks(), Tag::Order, &Order::End)?;
        self.link.close()
    }
}

impl State {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// For an order without a reply.
    fn tell(&mut self, ranks: Range<usize>, order: &Order) -> Result<()> {
        self.rank.link.send_json(ranks.clone(), Tag::Order, order)?;
        if ranks.contains(&0) { self.rank.obey(order) } else { Ok(()) }
    }

    /// The ranks' replies. They work on their orders at the same time.
    fn ask<T: DeserializeOwned>(
        &mut self,
        ranks: Range<usize>,
        order_for: impl Fn(usize) -> Order,
    ) -> Result<Vec<T>> {
        let link = Arc::clone(&self.rank.link);
        for rank in ranks.clone() {
            link.send_json(rank..rank + 1, Tag::Order, &order_for(rank))?;
        }
        let mut replies = Vec::new();
        for rank in ranks {
            let reply = match rank {
                0 => self.rank.answer(&order_for(0)),
                _ => link.receive_json(rank, Tag::Reply)?,
            };
            let reply = reply.and_then(|it| T::deserialize(it).map_err(|it| it.to_string()));
            replies
                .push(reply.map_err(|problem| Error::Argument(format!("rank {rank}: {problem}"))));
        }
        // Only now, so that no reply is left unread.
        replies.into_iter().collect()
    }
}
