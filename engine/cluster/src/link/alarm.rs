//! A thread on every rank that ends a failed job. It never calls MPI, which can hang for good once a
//! connection has broken.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Link;

const NAP: Duration = Duration::from_millis(50);

/// When a job counts as failed, and what happens then.
#[derive(Clone, Copy)]
pub struct Alarm {
    /// The silence after which a rank counts as lost.
    pub timeout: Duration,
    /// Is called on a thread of its own with this rank's number and the reason. It should end the
    /// process, whose main thread may be waiting for input, or inside MPI.
    pub on_failure: fn(usize, &str),
}

pub(super) fn stand_by(link: &Link, alarm: Alarm) {
    // Naps are counted, not time, which also passes while this process is stopped.
    let mut stalled = Duration::ZERO;
    while link.has_ended.get().is_none() {
        stalled = if link.has_looked.swap(false, Relaxed) { Duration::ZERO } else { stalled + NAP };
        if stalled >= alarm.timeout {
            link.fail(format_args!(
                "MPI has hung on rank {}, as it can when another rank has died",
                link.rank()
            ));
        }
        if let Some(reason) = link.failure.get() {
            return (alarm.on_failure)(link.rank(), reason);
        }
        std::thread::sleep(NAP);
    }
}
