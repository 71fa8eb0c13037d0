//! How the thread pool's main thread hands a job's tasks to the workers, and waits for them.
//!
//! `engine/concurrency` compiles this file alone, for loom and Miri, so it uses nothing but `std`.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::SeqCst;
#[cfg(not(loom))]
use std::{
    sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize},
    sync::{Condvar, Mutex},
    time::{Duration, Instant},
};

#[cfg(loom)]
use loom::{
    sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize},
    sync::{Condvar, Mutex},
};

/// Longer than the serial gaps inside a pass, far shorter than a scheduler's time slice.
#[cfg(not(loom))]
pub(super) const SPIN_TIME: Duration = Duration::from_micros(100);

/// The main thread's handle on the thread pool during one pass.
pub(crate) struct Workers<'a> {
    queue: &'a JobQueue,
    threads: usize,
    /// Not `Sync`, so a task cannot post a job of its own.
    main_thread_only: PhantomData<Cell<()>>,
}

impl<'a> Workers<'a> {
    /// `threads` counts the main thread.
    pub(super) fn new(queue: &'a JobQueue, threads: usize) -> Self {
        Self { queue, threads, main_thread_only: PhantomData }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `run` once on every task, starting them in order.
    pub fn for_each<T: Send>(&self, tasks: impl Iterator<Item = T>, run: impl Fn(T) + Sync) {
        if self.threads == 1 {
            return tasks.for_each(run);
        }
        let slots: Vec<_> = tasks.map(|task| Mutex::new(Some(task))).collect();
        let run_slot = |index: usize| {
            let task = slots[index].lock().unwrap_or_else(PoisonError::into_inner).take();
            run(task.expect("a task is claimed once"));
        };
        match slots.len() {
            0 => {}
            1 => run_slot(0),
            count => self.queue.run_job(&Job { count, run: &run_slot }),
        }
    }
}

struct Job<'a> {
    count: usize,
    run: &'a (dyn Fn(usize) + Sync),
}

/// Holds one job at a time. A thread claims a task by counting `unclaimed` down.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct JobQueue {
    job: AtomicPtr<Job<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    shutdown: AtomicBool,
    job_posted: Signal,
    job_done: Signal,
}

impl JobQueue {
    fn run_job(&self, job: &Job<'_>) {
        self.job.store(std::ptr::from_ref(job).cast_mut().cast(), SeqCst);
        self.unfinished.store(job.count, SeqCst);
        self.unclaimed.store(job.count, SeqCst);
        self.job_posted.notify();
        self.run_unclaimed();
        self.job_done.wait_until(|| self.unfinished.load(SeqCst) == 0);
        assert!(!self.panicked.load(SeqCst), "a kernel panicked");
    }

    pub fn worker_loop(&self) {
        while !self.shutdown.load(SeqCst) {
            self.run_unclaimed();
            self.job_posted
                .wait_until(|| self.unclaimed.load(SeqCst) > 0 || self.shutdown.load(SeqCst));
        }
    }

    fn run_unclaimed(&self) {
        while let Ok(left) = self.unclaimed.fetch_update(SeqCst, SeqCst, |n| n.checked_sub(1)) {
            // SAFETY: this thread holds a claim, so `unfinished` is above zero and the main
            // thread is still inside `run_job`, which keeps the job alive and posts no other.
            let job = unsafe { &*self.job.load(SeqCst) };
            // Unwinding past here would free the job under the workers, or hang the main thread.
            if catch_unwind(AssertUnwindSafe(|| (job.run)(job.count - left))).is_err() {
                self.panicked.store(true, SeqCst);
            }
            if self.unfinished.fetch_sub(1, SeqCst) == 1 {
                self.job_done.notify();
            }
        }
    }
}

/// Stops the workers when the pass ends, by a panic too.
pub(super) struct ShutdownGuard<'a>(pub &'a JobQueue);

impl Drop for ShutdownGuard<'_> {
    fn drop(&mut self) {
        self.0.shutdown.store(true, SeqCst);
        self.0.job_posted.notify();
    }
}

/// Spins briefly for a condition, then sleeps until it is notified.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    condvar: Condvar,
}

impl Signal {
    fn wait_until(&self, ready: impl Fn() -> bool) {
        if spin_until(&ready) {
            return;
        }
        self.sleepers.fetch_add(1, SeqCst);
        let mut guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        while !ready() {
            guard = self.condvar.wait(guard).unwrap_or_else(PoisonError::into_inner);
        }
        drop(guard);
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// Call after making the condition true.
    fn notify(&self) {
        // A sleeper counts itself and then reads the condition; this thread did the reverse. Only
        // `SeqCst` keeps both from missing the other's write. Loom weakens it to `AcqRel`, so there
        // a read-modify-write, which always reads the latest value, stands in for the load.
        #[cfg(not(loom))]
        let sleepers = self.sleepers.load(SeqCst);
        #[cfg(loom)]
        let sleepers = self.sleepers.fetch_add(0, SeqCst);
        if sleepers > 0 {
            // Taking the lock orders this after a sleeper's last look at the condition.
            drop(self.lock.lock());
            self.condvar.notify_all();
        }
    }
}

/// Whether `ready` came true within [`SPIN_TIME`].
#[cfg(not(loom))]
#[inline(always)]
fn spin_until(ready: &impl Fn() -> bool) -> bool {
    let mut started = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if started.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME {
            return false;
        }
    }
}

/// Loom has no clock, and one look gives it both outcomes to explore.
#[cfg(loom)]
fn spin_until(ready: &impl Fn() -> bool) -> bool {
    ready()
}
