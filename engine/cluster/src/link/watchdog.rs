//! A thread on every rank that sends heartbeats to all others, and listens for theirs.
//!
//! It does not depend on the rank's work, so a slow rank is told from a lost one. It also
//! keeps long messages moving, which MPI does only while it is called.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytemuck::cast_slice;

use super::{Link, Tag, words_of};

const BEATS_PER_TIMEOUT: u32 = 10;
const IDLE_NAP: Duration = Duration::from_millis(50);
/// While a message is on its way.
const BUSY_NAP: Duration = Duration::from_micros(250);
/// A longer pause between two looks means that this process was stopped, not that others were silent.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// A rank's last heartbeat. An ordinary one is empty, and any other is the reason for a failure.
const GOODBYE: [u32; 1] = [0];

pub(super) fn watch(link: &Link, timeout: Duration) {
    let others = || (0..link.size()).filter(|&rank| rank != link.rank());
    let tell_all = |words: &[u32]| {
        others().for_each(|rank| _ = link.world.send(rank, Tag::Heartbeat, words.into()));
    };
    // The ranks that have not said goodbye, each with how long it has been silent.
    let mut watched = Vec::from_iter(others().map(|rank| (rank, Duration::ZERO)));
    let (mut last_look, mut last_beat) = (Instant::now(), Instant::now());
    let mut has_left = false;
    while link.failure.get().is_none() {
        link.has_looked.store(true, Relaxed);
        let has_sent_all = link.world.advance_sends();
        if !has_left && has_sent_all && link.is_closing.get().is_some() {
            has_left = true;
            tell_all(&GOODBYE);
        } else if !has_left && last_beat.elapsed() >= timeout / BEATS_PER_TIMEOUT {
            last_beat = Instant::now();
            tell_all(&[]);
        }
        if has_left || last_look.elapsed() >= IDLE_NAP {
            let pause = last_look.elapsed().min(LONGEST_PAUSE);
            last_look = Instant::now();
            watched.retain_mut(|(rank, silence)| {
                *silence += pause;
                link.world.collect(*rank, Tag::Cache);
                listen(link, *rank, silence, timeout)
            });
        }
        let is_idle = link.world.advance_collected() && link.world.advance_sends();
        if has_left && is_idle && watched.is_empty() {
            return;
        }
        std::thread::park_timeout(if is_idle && link.is_closing.get().is_none() {
            IDLE_NAP
        } else {
            BUSY_NAP
        });
    }
    tell_all(&words_of(link.failure.get().expect("the loop has ended")));
}

/// False once the rank has said goodbye.
fn listen(link: &Link, rank: usize, silence: &mut Duration, timeout: Duration) -> bool {
    // A heartbeat is short, and so is there as a whole once it is there at all.
    let wait = |is_done: &mut dyn FnMut() -> bool| {
        while !is_done() {}
        Ok(())
    };
    while let Ok(Some(beat)) = link.world.receive(rank, Tag::Heartbeat, &wait) {
        *silence = Duration::ZERO;
        match &beat[..] {
            [] => {}
            words if words == GOODBYE => return false,
            reason => drop(link.fail(String::from_utf8_lossy(cast_slice(reason)).trim_end())),
        }
    }
    if *silence >= timeout {
        link.fail(format_args!(
            "rank {} has heard nothing from rank {rank} for {} s, so that rank has died or the \
             link is cut; if it is only overloaded, raise --rank-timeout",
            link.rank(),
            timeout.as_secs_f64()
        ));
    }
    true
}
