//! Models of the engine's own job queue and tiles. docs/development.md says what they prove.

#[allow(dead_code)]
#[path = "../src/kernels/job_queue.rs"]
mod job_queue;
mod runtime;
#[allow(dead_code)]
#[path = "../src/kernels/tile.rs"]
mod tile;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
#[cfg(not(loom))]
use std::sync::{Condvar, Mutex};

#[cfg(loom)]
use loom::sync::{Condvar, Mutex};

use job_queue::Workers;
use runtime::{Counter, explore};
use tile::Tile;

/// With one worker, and with two, which have far more schedules.
fn explore_pools(main: fn(&Workers<'_>)) {
    explore(2, 4, main);
    explore(3, 2, main);
}

#[test]
fn every_task_runs_once_and_the_main_thread_sees_its_writes() {
    explore_pools(|workers| {
        let counters: [Counter; 3] = Default::default();
        workers.for_each(counters.iter(), |counter| counter.add(1));
        assert_eq!(counters.each_ref().map(Counter::get), [1; 3]);
    });
}

/// The jobs differ in length and in their closures, and the second reads what the first wrote.
#[test]
fn a_second_job_never_runs_the_first_one_again() {
    explore_pools(|workers| {
        let first: [Counter; 2] = Default::default();
        let second: [Counter; 3] = Default::default();
        workers.for_each(first.iter(), |counter| counter.add(1));
        workers.for_each(second.iter(), |counter| counter.add(first[0].get() + first[1].get()));
        assert_eq!(first.each_ref().map(Counter::get), [1; 2]);
        assert_eq!(second.each_ref().map(Counter::get), [2; 3]);
    });
}

/// Each task waits for all the others, so the main thread cannot cover for a worker that sleeps on.
/// Any lost wake-up is a deadlock: for the job, for its end, or for the shutdown.
#[test]
fn no_wake_up_is_lost() {
    explore_pools(|workers| {
        let threads = workers.threads();
        let started = Mutex::new(0);
        let changed = Condvar::new();
        workers.for_each(0..threads, |_| {
            let mut count = started.lock().unwrap();
            *count += 1;
            changed.notify_all();
            while *count < threads {
                count = changed.wait(count).unwrap();
            }
        });
    });
}

#[test]
fn a_panic_reaches_the_main_thread_after_the_other_tasks_end() {
    explore_pools(|workers| {
        let counters: [Counter; 3] = Default::default();
        let task = |index: usize| {
            counters[index].add(1);
            if index == 1 {
                // Unlike `panic!`, this prints nothing.
                resume_unwind(Box::new(()));
            }
        };
        assert!(catch_unwind(AssertUnwindSafe(|| workers.for_each(0..3, task))).is_err());
        assert_eq!(counters.each_ref().map(Counter::get), [1; 3]);
    });
}

/// Loom cannot see through a tile's pointer, so each write also counts in a shadow of its address.
#[test]
fn tiles_are_disjoint_and_cover_the_buffer() {
    const SIDE: usize = 3;
    explore_pools(|workers| {
        let mut buffer = [0.0f32; SIDE * SIDE];
        let shadows: [Counter; SIDE * SIDE] = Default::default();
        let start = buffer.as_ptr().addr();
        let mut rest = Tile::new(&mut buffer, SIDE);
        let mut tiles = Vec::new();
        while rest.rows() > 0 {
            let mut band = rest.take_rows(2);
            while band.columns() > 0 {
                tiles.push(band.take_columns(2));
            }
        }
        workers.for_each(tiles.into_iter().zip([1.0, 2.0, 3.0, 4.0]), |(mut tile, mark)| {
            for row in 0..tile.rows() {
                for cell in tile.row(row) {
                    shadows[(std::ptr::from_mut(cell).addr() - start) / size_of::<f32>()].add(1);
                    *cell = mark;
                }
            }
        });
        assert_eq!(shadows.each_ref().map(Counter::get), [1; SIDE * SIDE]);
        assert_eq!(buffer, [1.0, 1.0, 2.0, 1.0, 1.0, 2.0, 3.0, 3.0, 4.0]);
    });
}
