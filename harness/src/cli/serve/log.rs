//! A line on standard error for each request.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokscope_server::{LogEntry, Logger};

use crate::console;

/// A reader that has stopped, as a parent's full pipe has, loses lines and does not stop the server.
pub fn to_standard_error() -> Logger {
    let lost = AtomicUsize::new(0);
    Arc::new(move |entry: &LogEntry| {
        if !has_room() {
            lost.fetch_add(1, Ordering::Relaxed);
            return;
        }
        let time = chrono::Utc::now().format("%Y-%m-%dT%H:%M:%SZ");
        // As one text, which is one write.
        console::note(match lost.swap(0, Ordering::Relaxed) {
            0 => format!("{time} {entry}"),
            count => format!("{time} {entry} lines_lost_before={count}"),
        });
    })
}

#[cfg(unix)]
fn has_room() -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let errors = std::io::stderr();
    poll(&mut [PollFd::new(&errors, PollFlags::OUT)], Some(&Timespec::default())) != Ok(0)
}

#[cfg(not(unix))]
fn has_room() -> bool {
    true
}
