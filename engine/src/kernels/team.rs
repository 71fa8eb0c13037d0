//! The thread team: one leader that runs the pass and helpers that join in on each operation.
//!
//! Helpers enter the rayon pool once per pass. The leader waits only for tasks that were
//! claimed, never for a thread to show up, so a helper without a core holds nobody back.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};

pub(crate) const MAX_THREADS: usize = 1024;

/// Longer than the serial gaps inside a pass, far shorter than a scheduler's time slice.
const SPIN_TIME: Duration = Duration::from_micros(100);

pub(crate) struct Team {
    helpers: Option<rayon::ThreadPool>,
    threads: usize,
}

impl Team {
    pub fn new(threads: usize) -> Result<Self> {
        if !(1..=MAX_THREADS).contains(&threads) {
            let problem = format!("asked for {threads} threads, expected 1 to {MAX_THREADS}");
            return Err(Error::Argument(problem));
        }
        let pool = || {
            rayon::ThreadPoolBuilder::new()
                .num_threads(threads - 1)
                .thread_name(|index| format!("tokscope-{index}"))
                .build()
                .map_err(|cause| {
                    Error::Argument(format!("cannot start {threads} threads: {cause}"))
                })
        };
        Ok(Self { helpers: (threads > 1).then(pool).transpose()?, threads })
    }

    /// Runs `lead` on this thread, with the helpers standing by.
    pub fn work<R>(&self, lead: impl FnOnce(&Crew<'_>) -> R) -> R {
        let board = Board::default();
        let crew = Crew { board: &board, threads: self.threads, leader_only: PhantomData };
        let Some(pool) = &self.helpers else { return lead(&crew) };
        pool.in_place_scope(|scope| {
            let _dismiss = Dismiss(&board);
            for _ in 1..self.threads {
                scope.spawn(|_| board.help());
            }
            lead(&crew)
        })
    }
}

/// The leader's handle on the team during one pass.
pub(crate) struct Crew<'a> {
    board: &'a Board,
    threads: usize,
    /// Not `Sync`, so a task cannot post a job of its own.
    leader_only: PhantomData<Cell<()>>,
}

impl Crew<'_> {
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
            count => self.board.lead(&Job { count, run: &run_slot }),
        }
    }
}

struct Job<'a> {
    count: usize,
    run: &'a (dyn Fn(usize) + Sync),
}

#[derive(Default)]
#[repr(align(64))]
struct Board {
    job: AtomicPtr<Job<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    dismissed: AtomicBool,
    work_posted: Signal,
    work_done: Signal,
}

impl Board {
    fn lead(&self, job: &Job<'_>) {
        self.job.store(std::ptr::from_ref(job).cast_mut().cast(), SeqCst);
        self.unfinished.store(job.count, SeqCst);
        self.unclaimed.store(job.count, SeqCst);
        self.work_posted.raise();
        self.run_unclaimed();
        self.work_done.wait_until(|| self.unfinished.load(SeqCst) == 0);
        assert!(!self.panicked.load(SeqCst), "a kernel panicked");
    }

    fn help(&self) {
        while !self.dismissed.load(SeqCst) {
            self.run_unclaimed();
            self.work_posted
                .wait_until(|| self.unclaimed.load(SeqCst) > 0 || self.dismissed.load(SeqCst));
        }
    }

    fn run_unclaimed(&self) {
        while let Ok(left) = self.unclaimed.fetch_update(SeqCst, SeqCst, |n| n.checked_sub(1)) {
            // SAFETY: this thread holds a claim, so `unfinished` is above zero and the leader is
            // still inside `lead`, which keeps the job alive and posts no other.
            let job = unsafe { &*self.job.load(SeqCst) };
            // Unwinding past here would free the job under the other threads, or hang the leader.
            if catch_unwind(AssertUnwindSafe(|| (job.run)(job.count - left))).is_err() {
                self.panicked.store(true, SeqCst);
            }
            if self.unfinished.fetch_sub(1, SeqCst) == 1 {
                self.work_done.raise();
            }
        }
    }
}

/// Sends the helpers home when the pass ends, by a panic too.
struct Dismiss<'a>(&'a Board);

impl Drop for Dismiss<'_> {
    fn drop(&mut self) {
        self.0.dismissed.store(true, SeqCst);
        self.0.work_posted.raise();
    }
}

/// Spins briefly for a condition, then sleeps until it is raised.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    wake: Condvar,
}

impl Signal {
    fn wait_until(&self, ready: impl Fn() -> bool) {
        let mut started = None;
        loop {
            for _ in 0..64 {
                if ready() {
                    return;
                }
                std::hint::spin_loop();
            }
            if started.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME {
                break;
            }
        }
        self.sleepers.fetch_add(1, SeqCst);
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.wake.wait_while(guard, |()| !ready()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// Call after making the condition true.
    fn raise(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            // Taking the lock orders this after a sleeper's last look at the condition.
            drop(self.lock.lock());
            self.wake.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_of_every_job_runs_once() {
        for threads in [1, 2, 7] {
            let mut counts = [0; 40];
            Team::new(threads).unwrap().work(|crew| {
                for round in 0..2000 {
                    crew.for_each(counts[..round % 40].iter_mut(), |count| *count += 1);
                }
            });
            assert_eq!(counts, std::array::from_fn(|i| 50 * (39 - i)));
        }
    }

    #[test]
    fn sleeping_helpers_wake_for_the_next_job() {
        let meeting = std::sync::Barrier::new(3);
        let arrived = AtomicUsize::new(0);
        Team::new(3).unwrap().work(|crew| {
            std::thread::sleep(SPIN_TIME * 100);
            crew.for_each(0..3, |_| {
                meeting.wait();
                arrived.fetch_add(1, SeqCst);
            });
        });
        assert_eq!(arrived.into_inner(), 3);
    }

    #[test]
    fn a_panicking_task_reaches_the_leader_and_spares_the_team() {
        let team = Team::new(3).unwrap();
        let failing = || team.work(|crew| crew.for_each(0..9, |task| assert_ne!(task, 5)));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        let mut done = [false; 9];
        team.work(|crew| crew.for_each(done.iter_mut(), |flag| *flag = true));
        assert_eq!(done, [true; 9]);
    }
}
