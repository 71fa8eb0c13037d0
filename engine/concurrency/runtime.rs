//! What a model runs on: loom's threads with `--cfg loom`, and otherwise real ones, for Miri.

use std::sync::Arc;
#[cfg(not(loom))]
use std::{cell::UnsafeCell, thread};

#[cfg(loom)]
use loom::{cell::UnsafeCell, thread};

use crate::job_queue::{JobQueue, ShutdownGuard, Workers};

/// Runs `main` on a pool's main thread, under every schedule with up to so many preemptions.
#[cfg(loom)]
pub fn explore(threads: usize, preemptions: usize, main: fn(&Workers<'_>)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(move || with_pool(threads, main));
}

/// Miri chooses the schedule, from its seed.
#[cfg(not(loom))]
pub fn explore(threads: usize, _preemptions: usize, main: fn(&Workers<'_>)) {
    with_pool(threads, main);
}

/// `ThreadPool::scope`, with plain threads in place of rayon's, which loom cannot schedule.
fn with_pool(threads: usize, main: fn(&Workers<'_>)) {
    let queue = Arc::new(JobQueue::default());
    let spawn_worker = |_| {
        let queue = queue.clone();
        thread::spawn(move || queue.worker_loop())
    };
    let handles: Vec<_> = (1..threads).map(spawn_worker).collect();
    let shutdown = ShutdownGuard(&queue);
    main(&Workers::new(&queue, threads));
    drop(shutdown);
    handles.into_iter().for_each(|handle| handle.join().unwrap());
}

/// A number with no synchronisation of its own. Loom and Miri fail a model in which a write to it
/// is not ordered with every other access.
#[derive(Default)]
pub struct Counter(UnsafeCell<usize>);

// SAFETY: the job queue orders all accesses, which is the claim that the models check.
unsafe impl Sync for Counter {}

impl Counter {
    pub fn get(&self) -> usize {
        #[cfg(loom)]
        let pointer = self.0.with(|pointer| pointer);
        #[cfg(not(loom))]
        let pointer = self.0.get();
        // SAFETY: see `Sync`.
        unsafe { *pointer }
    }

    pub fn add(&self, amount: usize) {
        #[cfg(loom)]
        let pointer = self.0.with_mut(|pointer| pointer);
        #[cfg(not(loom))]
        let pointer = self.0.get();
        // SAFETY: see `Sync`.
        unsafe { *pointer += amount }
    }
}
