//! The thread pool: the main thread runs the pass, and workers join in on each operation.
//!
//! The main thread is whichever calls [`ThreadPool::scope`]. Workers enter the rayon pool once per
//! pass. The main thread waits only for tasks that were claimed, never for a thread to show up, so
//! a worker without a core holds nobody back.

use tokscope_base::{Error, Result};

use super::job_queue::{JobQueue, ShutdownGuard, Workers};

pub(crate) const MAX_THREADS: usize = 1024;

pub(crate) struct ThreadPool {
    worker_threads: Option<rayon::ThreadPool>,
    threads: usize,
}

impl ThreadPool {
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
        Ok(Self { worker_threads: (threads > 1).then(pool).transpose()?, threads })
    }

    /// Runs `body` on this thread, with the workers standing by.
    pub fn scope<R>(&self, body: impl FnOnce(&Workers<'_>) -> R) -> R {
        let queue = JobQueue::default();
        let workers = Workers::new(&queue, self.threads);
        let Some(pool) = &self.worker_threads else { return body(&workers) };
        pool.in_place_scope(|scope| {
            let _shutdown = ShutdownGuard(&queue);
            for _ in 1..self.threads {
                scope.spawn(|_| queue.worker_loop());
            }
            body(&workers)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;
    use crate::kernels::job_queue::SPIN_TIME;

    #[test]
    fn every_task_of_every_job_runs_once() {
        for threads in [1, 2, 7] {
            let mut counts = [0; 40];
            ThreadPool::new(threads).unwrap().scope(|workers| {
                for round in 0..2000 {
                    workers.for_each(counts[..round % 40].iter_mut(), |count| *count += 1);
                }
            });
            assert_eq!(counts, std::array::from_fn(|i| 50 * (39 - i)));
        }
    }

    #[test]
    fn sleeping_workers_wake_for_the_next_job() {
        let meeting = std::sync::Barrier::new(3);
        let arrived = AtomicUsize::new(0);
        ThreadPool::new(3).unwrap().scope(|workers| {
            std::thread::sleep(SPIN_TIME * 100);
            workers.for_each(0..3, |_| {
                meeting.wait();
                arrived.fetch_add(1, SeqCst);
            });
        });
        assert_eq!(arrived.into_inner(), 3);
    }

    #[test]
    fn a_panicking_task_reaches_the_main_thread_and_spares_the_pool() {
        let thread_pool = ThreadPool::new(3).unwrap();
        let failing =
            || thread_pool.scope(|workers| workers.for_each(0..9, |task| assert_ne!(task, 5)));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        let mut done = [false; 9];
        thread_pool.scope(|workers| workers.for_each(done.iter_mut(), |flag| *flag = true));
        assert_eq!(done, [true; 9]);
    }
}
