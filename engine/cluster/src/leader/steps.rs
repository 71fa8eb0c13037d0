//! Starts steps on the workers, shows their tapped nodes to a hook, and collects their logits.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use tokscope_engine::internal::{Batch, Held, Move, RankHook, Ranks, Spread, Ticket, View};
use tokscope_engine::{Model, Node, NodeId, Result};

use super::{Leader, State};
use crate::gather::{gathered, has_same_bits, piece_of};
use crate::layout::{Grid, Layout};
use crate::link::{Link, Tag, lock};
use crate::protocol::Order;
use crate::shard::Division;

/// A step whose logits have not been taken.
pub(super) struct Pending {
    engine: u64,
    ticket: Ticket,
    /// The ranks of the last stage.
    senders: Range<usize>,
    /// Those of the first senders.
    pieces: Vec<Vec<f32>>,
}

impl Pending {
    fn next_sender(&self) -> Option<usize> {
        self.senders.clone().nth(self.pieces.len())
    }
}

impl State {
    /// Takes in the logits that have arrived. A rank sends its own in the order of the steps.
    fn receive_logits(&mut self) -> Result<()> {
        let mut behind: Vec<usize> = Vec::new();
        for pending in &mut self.pending {
            while let Some(sender) = pending.next_sender().filter(|it| !behind.contains(it))
                && let Some(piece) = self.rank.link.try_receive(sender, Tag::Logits)?
            {
                pending.pieces.push(piece);
            }
            behind.extend(pending.senders.clone().skip(pending.pieces.len()));
        }
        Ok(())
    }

    pub(super) fn receive_all_logits(&mut self) -> Result<()> {
        let link = Arc::clone(&self.rank.link);
        let has_all = link.wait(Duration::MAX, || {
            self.receive_logits()?;
            Ok(self.pending.iter().all(|it| it.next_sender().is_none()).then_some(()))
        });
        has_all.map(drop)
    }
}

/// An engine that is open on the ranks.
pub(super) struct SharedEngine {
    leader: Leader,
    engine: u64,
    model: Model,
    grid: Grid,
    ranks: usize,
    division: Division,
    spread: Spread,
    has_disagreed: bool,
}

impl SharedEngine {
    pub fn new(
        leader: Leader,
        engine: u64,
        model: Model,
        layout: &Layout,
        division: Division,
        spread: Spread,
    ) -> Self {
        let (grid, ranks) = (layout.grid(), layout.ranks());
        Self { leader, engine, model, grid, ranks, division, spread, has_disagreed: false }
    }

    /// Gathers a node of the first worker, calls the hook, and gives each rank what has changed for
    /// it. `own` is rank 0's piece, if it has one.
    fn show(
        &mut self,
        id: NodeId,
        mut own: Option<&mut [f32]>,
        view: View,
        hook: &mut dyn FnMut(&Node, &mut [f32]),
    ) -> Result<()> {
        let (link, node) = (&self.leader.link, &self.model.graph()[id]);
        let ranks = || self.spread.seats[id.index()].iter().map(|seat| seat.rank);
        let receive = |rank| match &own {
            Some(own) if rank == 0 => Ok(own.to_vec()),
            _ => link.receive(rank, Tag::Tap),
        };
        let pieces = ranks().map(receive).collect::<Result<Vec<_>>>()?;
        let held = self.division.held(node);
        let before = gathered(held, &pieces, view);
        let mut rows = before.clone();
        hook(node, &mut rows);
        let (is_replaced, is_term) =
            (!has_same_bits(&before, &rows), matches!(held[0], Held::Term(_)));
        for (position, rank) in ranks().enumerate() {
            let piece = piece_of(held, position, &rows);
            let differs = !has_same_bits(&piece, &pieces[position]);
            let disagrees = differs && !is_term && !is_replaced;
            self.has_disagreed |= disagrees;
            let is_due = differs && is_replaced || disagrees && view != View::Gathered;
            match own.as_mut().filter(|_| rank == 0) {
                Some(own) if is_due => own.copy_from_slice(&piece),
                Some(_) => {}
                None => link.send(rank, Tag::Tap, if is_due { piece } else { Vec::new() })?,
            }
        }
        Ok(())
    }

    fn start_with(
        &mut self,
        worker: usize,
        batches: Vec<Batch>,
        (tapped, view): (&[NodeId], View),
        hook: &mut dyn FnMut(&Node, &mut [f32]),
    ) -> Result<Ticket> {
        let (leader, engine, grid) = (self.leader.clone(), self.engine, self.grid);
        let mut state = lock(&leader.state);
        let has_logits = batches.iter().any(|batch| batch.logit_rows() > 0);
        let has_rows = |id: &&NodeId| has_logits || !self.model.graph()[**id].is_for_logits;
        let tapped = Vec::from_iter(tapped.iter().filter(has_rows).copied());
        let shown = tapped.iter().map(|id| id.index()).collect();
        let order = Order::Step { engine, batches, shown };
        leader.link.send_json(grid.ranks_of_worker(worker), Tag::Order, &order)?;

        let mut own_logits = None;
        if let (0, Order::Step { batches, shown, .. }) = (worker, &order) {
            let mut show = |id, own: &mut [f32]| self.show(id, Some(own), view, hook);
            own_logits = state.rank.step(engine, batches, shown, &mut show)?;
        }
        for &id in &tapped {
            if self.spread.seats[id.index()][0].rank > 0 {
                self.show(id, None, view, hook)?;
            }
        }
        let (ticket, senders) = (state.next_number(), grid.ranks_of_stage(worker, grid.stages - 1));
        state.pending.push_back(Pending {
            engine,
            ticket,
            senders,
            pieces: Vec::from_iter(own_logits),
        });
        Ok(ticket)
    }

    /// The other ranks are in the middle of something, so no error here can be mended.
    fn fatal<T>(link: &Link, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| link.fail(format_args!("rank 0: {error}")))
    }
}

impl Ranks for SharedEngine {
    fn spread(&self) -> &Spread {
        &self.spread
    }

    /// After a hook's error or panic the pass goes on without the hook, for the ranks must stay in step.
    fn start(
        &mut self,
        worker: usize,
        batches: Vec<Batch>,
        taps: Option<(&[NodeId], View, RankHook<'_>)>,
    ) -> Result<Ticket> {
        let (tapped, view, mut hook) = match taps {
            Some((tapped, view, hook)) => (tapped, view, Some(hook)),
            None => (&[][..], View::Gathered, None),
        };
        let mut outcome = Ok(Ok(()));
        let started = self.start_with(worker, batches, (tapped, view), &mut |node, rows| {
            if let (Ok(Ok(())), Some(hook)) = (&outcome, &mut hook) {
                outcome = catch_unwind(AssertUnwindSafe(|| hook(node, rows)));
            }
        });
        let ticket = Self::fatal(&self.leader.link, started)?;
        if !matches!(outcome, Ok(Ok(()))) {
            let mut state = lock(&self.leader.state);
            state.receive_all_logits()?;
            state.pending.retain(|pending| pending.ticket != ticket);
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic)).map(|()| ticket)
    }

    fn finish(&mut self, timeout: Duration) -> Result<Option<(Ticket, Vec<f32>)>> {
        let mut state = lock(&self.leader.state);
        let ended = self.leader.link.wait(timeout, || {
            state.receive_logits()?;
            let has_ended = |it: &Pending| it.engine == self.engine && it.next_sender().is_none();
            Ok(state.pending.iter().position(has_ended).and_then(|at| state.pending.remove(at)))
        })?;
        let held = self.division.held(self.model.graph().logits());
        Ok(ended.map(|Pending { ticket, mut pieces, .. }| match pieces.len() {
            1 => (ticket, pieces.remove(0)),
            _ => (ticket, gathered(held, &pieces, View::Gathered)),
        }))
    }

    fn transfer(&mut self, from: usize, to: usize, what: Move) -> Result<()> {
        let (engine, mut state) = (self.engine, lock(&self.leader.state));
        let mut pairs = self.grid.ranks_of_worker(from).zip(self.grid.ranks_of_worker(to));
        let told = pairs.try_for_each(|(from, to)| {
            state.tell(from..from + 1, &Order::Send { engine, to, what })?;
            state.tell(to..to + 1, &Order::Receive { engine, from, what })
        });
        Self::fatal(&self.leader.link, told)
    }

    fn free(&mut self, worker: usize, caches: Vec<u64>) -> Result<()> {
        let order = Order::Free { engine: self.engine, caches };
        let told = lock(&self.leader.state).tell(self.grid.ranks_of_worker(worker), &order);
        Self::fatal(&self.leader.link, told)
    }

    fn has_disagreed(&self) -> bool {
        self.has_disagreed
    }

    fn check(&self) -> Result<()> {
        self.leader.link.check()
    }
}

impl Drop for SharedEngine {
    /// An error means that the job is over, and the engines with it.
    fn drop(&mut self) {
        let mut state = lock(&self.leader.state);
        if state.receive_all_logits().is_ok() {
            state.pending.retain(|pending| pending.engine != self.engine);
            drop(state.tell(0..self.ranks, &Order::Close { engine: self.engine }));
        }
    }
}
