//! How long to wait for a board, or a worker, that cannot keep its own time.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use crate::process::{Finished, Running};

/// For logging in, and for a worker to say itself that its time is up.
const GRACE: Duration = Duration::from_secs(3);
pub const LONGEST_QUESTION: Duration = Duration::from_secs(120);
/// A poor SD card's.
const SLOWEST_DISK_BYTES_PER_S: u64 = 2 << 20;

/// All follow from the time limit of one cell.
#[derive(Clone, Copy, Debug)]
pub struct Deadlines(pub Duration);

pub fn timed_out(limit: Duration) -> String {
    format!("timed out after {} s; raise --time-limit", limit.as_secs())
}

pub fn finish(running: Running, limit: Duration) -> Result<Finished> {
    let started = Instant::now();
    running
        .finish(limit + GRACE)
        .map_err(|cause| if started.elapsed() < limit { cause } else { anyhow!(timed_out(limit)) })
}

impl Deadlines {
    pub const DEFAULT_SECONDS: u64 = 1800;

    /// For what takes a healthy machine a moment.
    pub fn question(self) -> Duration {
        self.0.min(LONGEST_QUESTION)
    }

    /// For reading or writing so many bytes on the board.
    pub fn transfer(self, bytes: u64) -> Duration {
        self.0 + Duration::from_secs(bytes / SLOWEST_DISK_BYTES_PER_S)
    }

    /// Copies `source` to a process. A copy may take any time, but not stand still.
    pub fn feed(self, running: &mut Running, mut source: File) -> Result<()> {
        let Some(mut input) = running.input.take() else { return Ok(()) };
        let (progress, seen) = channel();
        // If the pipe breaks, the thread ends and the exit status says why.
        std::thread::spawn(move || {
            let mut piece = vec![0; 1 << 16];
            while let Ok(count @ 1..) = source.read(&mut piece) {
                if input.write_all(&piece[..count]).is_err() || progress.send(()).is_err() {
                    break;
                }
            }
        });
        loop {
            match seen.recv_timeout(self.0 + GRACE) {
                Ok(()) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                Err(RecvTimeoutError::Timeout) => bail!("the copy {}", timed_out(self.0)),
            }
        }
    }
}
