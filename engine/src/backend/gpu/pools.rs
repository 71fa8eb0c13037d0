//! The pages and states of all sequences, in the device's memory.
//!
//! A cache's page has a lease in place of the values of the layers that are here. Clones share it,
//! so a page that is about to be written gets a new lease and a copy if anyone else holds its own.

use std::collections::HashMap;
use std::sync::Arc;

use tokscope_base::Result;
use wgpu::BindGroup;

use super::dispatch::Cached;
use super::plan::Plan;
use crate::backend::feed::Feed;
use crate::graph::NodeId;
use crate::kernels::gpu::context::{Buffer, Context, Transfer};
use crate::kernels::gpu::lease::{Lease, Leases};
use crate::kernels::kv::PAGE_TOKENS;

/// One node's part of each lease.
struct Store {
    bytes: usize,
    buffer: Option<Buffer>,
    group: BindGroup,
}

/// The nodes of one page table, or all that have a state.
#[derive(Default)]
struct Pool {
    leases: Leases,
    stores: HashMap<NodeId, Store>,
}

pub(super) struct Pools {
    /// One for each of the plan's windows, and then that of the states.
    pools: Vec<Pool>,
    /// A buffer cannot be copied into itself, so copies go through this.
    spare: Buffer,
    unused: BindGroup,
}

impl Store {
    fn grow(&mut self, context: &Context, leases: usize) -> Result<()> {
        let held = self.buffer.as_ref().map_or(0, Buffer::bytes);
        if leases * self.bytes <= held {
            return Ok(());
        }
        let allocate = |leases: usize| context.allocate("a layer's cache", leases * self.bytes);
        let larger = allocate(leases + leases / 4).or_else(|_| allocate(leases))?;
        if let Some(old) = &self.buffer {
            context.transfer(&[Transfer { from: Some((old, 0)), to: (&larger, 0), bytes: held }]);
        }
        self.group = context.bind_cache(Some(&larger));
        self.buffer = Some(larger);
        // The old buffer is freed before the next layer's grows.
        context.wait()
    }
}

impl Pool {
    /// Makes `held` a lease that nobody shares, with the same contents. A new state is zeros.
    fn own(
        &mut self,
        context: &Context,
        spare: &Buffer,
        held: &mut Option<Arc<Lease>>,
        is_state: bool,
    ) -> Result<()> {
        if held.as_ref().is_some_and(|lease| Arc::strong_count(lease) == 1) {
            return Ok(());
        }
        let lease = self.leases.take();
        self.stores.values_mut().try_for_each(|store| store.grow(context, lease.number + 1))?;
        let mut transfers = Vec::new();
        for &Store { bytes, ref buffer, .. } in self.stores.values() {
            let Some(buffer) = buffer else { continue };
            let to = (buffer, lease.number * bytes);
            if let Some(shared) = held {
                let from = Some((buffer, shared.number * bytes));
                transfers.push(Transfer { from, to: (spare, 0), bytes });
                transfers.push(Transfer { from: Some((spare, 0)), to, bytes });
            } else if is_state {
                transfers.push(Transfer { from: None, to, bytes });
            }
        }
        if !transfers.is_empty() {
            context.transfer(&transfers);
        }
        *held = Some(Arc::new(lease));
        Ok(())
    }
}

impl Pools {
    pub fn new(context: &Context, plan: &Plan) -> Result<Self> {
        let unused = context.bind_cache(None);
        let mut pools = Vec::from_iter((0..=plan.windows.len()).map(|_| Pool::default()));
        for Cached { keeper, table, floats } in plan.cached() {
            let store = Store { bytes: 4 * floats, buffer: None, group: unused.clone() };
            pools[table.unwrap_or(plan.windows.len())].stores.insert(keeper, store);
        }
        let largest = plan.cached().map(|cached| 4 * cached.floats).max().unwrap_or(0);
        Ok(Self { pools, spare: context.allocate("a layer's cache", largest)?, unused })
    }

    /// Gives a feed, whose cache has grown for its tokens, all that the step will write to.
    pub fn prepare(&mut self, context: &Context, plan: &Plan, feed: &mut Feed<'_>) -> Result<()> {
        let slots = feed.slots();
        let (states, tables) = self.pools.split_last_mut().expect("the states have a pool");
        for (pool, &window) in tables.iter_mut().zip(&plan.windows) {
            for page in slots.start / PAGE_TOKENS..slots.end.div_ceil(PAGE_TOKENS) {
                pool.own(context, &self.spare, feed.cache.pages.lease_mut(window, page), false)?;
            }
        }
        if !states.stores.is_empty() {
            states.own(context, &self.spare, feed.cache.states.lease_mut(), true)?;
        }
        Ok(())
    }

    pub fn group(&self, cached: Option<Cached>) -> &BindGroup {
        let Some(Cached { keeper, table, .. }) = cached else { return &self.unused };
        &self.pools[table.unwrap_or(self.pools.len() - 1)].stores[&keeper].group
    }
}
