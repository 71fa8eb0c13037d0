//! One rank's part in one engine: its shard's passes with their exchanges, and moves of caches.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tokscope_engine::internal::{Batch, Move, Serving, Wanted};
use tokscope_engine::{Node, NodeId, Result};

use crate::layout::Grid;
use crate::link::{Link, Tag};
use crate::protocol::Tally;
use crate::shard::Duty;

/// Takes this rank's piece of a tapped node of the whole graph, and may replace it.
pub(crate) type Show<'a> = &'a mut dyn FnMut(NodeId, &mut [f32]) -> Result<()>;

pub(super) struct Part {
    serving: Serving,
    duties: Vec<Duty>,
    grid: Grid,
    /// Caches that are on their way, with their senders. They are waited for only when they are
    /// needed, so that a busy sender holds up no other request.
    arriving: VecDeque<(usize, Move)>,
}

impl Part {
    pub fn new(serving: Serving, duties: Vec<Duty>, grid: Grid) -> Self {
        Self { serving, duties, grid, arriving: VecDeque::new() }
    }

    /// `shown` is sorted. The last stage returns its logits.
    pub fn step(
        &mut self,
        link: &Link,
        batches: &[Batch],
        (shown, show): (&[usize], Show<'_>),
        mut tally: Option<&mut Tally>,
    ) -> Result<Option<Vec<f32>>> {
        let (grid, rank) = (self.grid, link.rank());
        let is_last = grid.stage_of(rank) + 1 == grid.stages;
        let group = grid.ranks_of_stage(grid.worker_of(rank), grid.stage_of(rank));
        let mut logits = Vec::new();
        for batch in batches {
            self.receive_while_needed(link, |what| batch.needs(what))?;
            let received: Vec<f32> = match grid.stage_of(rank) {
                0 => Vec::new(),
                _ => link.receive(rank - grid.tensor, Tag::Activations)?,
            };
            let (mut unread, mut sent) = (&received[..], Vec::new());
            let duty = |node: &Node| self.duties[node.id.index()];
            let shown_as = |node: &Node| {
                duty(node).origin.filter(|origin| shown.binary_search(&origin.index()).is_ok())
            };
            let (start, mut in_hooks) = (Instant::now(), Duration::ZERO);
            let mut hook = |node: &Node, rows: &mut [f32]| {
                let (duty, start) = (duty(node), Instant::now());
                if duty.is_received {
                    rows.copy_from_slice(unread.split_off(..rows.len()).expect("it was sent"));
                }
                shown_as(node).map(|origin| show(origin, rows)).transpose()?;
                if duty.is_reduced {
                    link.add_up(group.clone(), rows)?;
                    tally
                        .iter_mut()
                        .for_each(|it| it.reductions.push(start.elapsed().as_secs_f32()));
                }
                if duty.is_sent {
                    sent.extend_from_slice(rows);
                }
                in_hooks += start.elapsed();
                Ok(())
            };
            let last_node = self.duties.len() - 1;
            let wanted = |node: &Node| match duty(node) {
                _ if shown_as(node).is_some() => Wanted::All,
                // Only the last stage may drop the rows that get no logits.
                _ if !is_last && node.id.index() == last_node => Wanted::All,
                it if it.is_received || it.is_reduced || it.is_sent => Wanted::Computed,
                _ => Wanted::None,
            };
            let output = self.serving.run(batch, wanted, &mut hook)?;
            let computing = (start.elapsed() - in_hooks).as_secs_f64();
            tally.iter_mut().for_each(|it| it.computing += computing);
            match is_last {
                true => logits.extend_from_slice(output),
                false => link.send(rank + grid.tensor, Tag::Activations, sent)?,
            }
        }
        Ok(is_last.then_some(logits))
    }

    pub fn send(&mut self, link: &Link, to: usize, what: &Move) -> Result<()> {
        self.receive_while_needed(link, |earlier| what.needs(earlier))?;
        link.send(to, Tag::Cache, self.serving.export(what))
    }

    pub fn expect(&mut self, from: usize, what: Move) {
        self.arriving.push_back((from, what));
    }

    pub fn free(&mut self, link: &Link, caches: &[u64]) -> Result<()> {
        self.receive_while_needed(link, |what| caches.iter().any(|&it| what.touches(it)))?;
        self.serving.free(caches);
        Ok(())
    }

    pub fn receive_all(&mut self, link: &Link) -> Result<()> {
        self.receive_while_needed(link, |_| true)
    }

    /// A needed cache comes after the earlier ones from its sender, and after those that it builds on.
    fn receive_while_needed(
        &mut self,
        link: &Link,
        is_needed: impl Fn(&Move) -> bool,
    ) -> Result<()> {
        let mut due: Vec<(usize, Move)> = Vec::new();
        for index in (0..self.arriving.len()).rev() {
            let (from, what) = &self.arriving[index];
            if is_needed(what) || due.iter().any(|(sender, it)| sender == from || it.follows(what))
            {
                due.extend(self.arriving.remove(index));
            }
        }
        for (from, what) in due.iter().rev() {
            self.serving.import(what, &link.receive_cache(*from)?);
        }
        Ok(())
    }
}
