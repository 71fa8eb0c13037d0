//! Measures one cell on both engines, taking turns so that both meet the same noise.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::cell::Cell;
use super::measurement::{Measurement, Method};
use super::peer::{self, PeerSample};
use crate::board::{Link, timed_out};
use crate::statistics::median;

pub struct Contest {
    pub ours: Result<Measurement>,
    /// At the better of its attention settings. Its samples pair up with ours.
    pub theirs: Result<Measurement>,
    pub flash_attention: bool,
}

/// Each engine has the cell's time limit, for all its turns together.
pub fn run(link: &Link<'_>, cell: &Cell, peer: &Path, peer_model: &Path) -> Contest {
    const OURS: usize = 0;
    const PLAIN: usize = 1;
    const FLASH: usize = 2;
    let limit = cell.method.time_limit();
    let needs_flash = peer::needs_flash_attention(cell);
    let mut sides: [Result<Measurement>; 3] = std::array::from_fn(|_| Ok(Measurement::default()));
    let mut our_time = Duration::ZERO;
    let mut their_time = Duration::ZERO;
    for round in 0..cell.method.repetitions {
        let peer_runs = sides[FLASH].is_ok() || (sides[PLAIN].is_ok() && !needs_flash);
        if (sides[OURS].is_ok() && our_time > limit / 2) || (peer_runs && their_time > limit / 2) {
            for found in sides.iter_mut().flatten() {
                found.warnings.push(format!("the time limit allowed only {round} samples"));
            }
            break;
        }
        // Ours runs between the peer's two settings, which swap ends every round.
        let order = if round % 2 == 0 { [PLAIN, OURS, FLASH] } else { [FLASH, OURS, PLAIN] };
        for side in order.into_iter().filter(|&side| side != PLAIN || !needs_flash) {
            let Ok(so_far) = &mut sides[side] else { continue };
            let spent = if side == OURS { &mut our_time } else { &mut their_time };
            if *spent >= limit {
                sides[side] = Err(anyhow!(timed_out(limit)));
                continue;
            }
            let time_limit_seconds = limit.as_secs() - spent.as_secs();
            let method = Method { repetitions: 1, time_limit_seconds, ..cell.method };
            let cell = Cell { method, check: round == 0, ..cell.clone() };
            let started = Instant::now();
            let outcome = match side {
                OURS => link.ask(&cell),
                _ => link.ask(&PeerSample {
                    program: peer.into(),
                    cell: Cell { model: peer_model.into(), ..cell },
                    flash_attention: side == FLASH,
                }),
            };
            match outcome {
                Ok(sample) => so_far.absorb(sample),
                Err(cause) => sides[side] = Err(cause),
            }
            *spent += started.elapsed();
        }
    }
    let [ours, plain, flash] = sides;
    if needs_flash {
        return Contest { ours, theirs: flash, flash_attention: true };
    }
    let speed = |side: &Result<Measurement>| median(&side.as_ref().ok()?.speeds());
    let flash_attention = speed(&flash) > speed(&plain);
    let (mut theirs, other) = if flash_attention { (flash, plain) } else { (plain, flash) };
    if let (Ok(theirs), Err(cause)) = (&mut theirs, other) {
        theirs.warnings.push(format!("its other attention setting failed: {cause:#}"));
    }
    Contest { ours, theirs, flash_attention }
}
