//! Measures one cell on both engines, taking turns so that both meet the same noise.

use std::path::Path;

use anyhow::Result;

use super::cell::{Cell, Measurement, Method};
use crate::board::Link;
use crate::statistics::median;
use crate::worker::Request;

pub struct Contest {
    pub ours: Result<Measurement>,
    /// At the better of its attention settings. Its samples pair up with ours.
    pub theirs: Result<Measurement>,
    pub flash_attention: bool,
}

pub fn run(link: &Link<'_>, cell: &Cell, peer: &Path, peer_model: &Path) -> Contest {
    let method = Method { repetitions: 1, ..cell.method };
    let mut sides: [Result<Measurement>; 3] = std::array::from_fn(|_| Ok(Measurement::default()));
    for round in 0..cell.method.repetitions {
        // Ours runs between the peer's two settings, which swap ends every round.
        for side in if round % 2 == 0 { [1, 0, 2] } else { [2, 0, 1] } {
            let Ok(so_far) = &mut sides[side] else { continue };
            let cell = Cell { method, check: round == 0, ..cell.clone() };
            let request = match side {
                0 => Request::Measure(cell),
                _ => Request::Peer {
                    program: peer.into(),
                    cell: Cell { model: peer_model.into(), ..cell },
                    flash_attention: side == 2,
                },
            };
            match link.ask(&request) {
                Ok(sample) => so_far.absorb(sample),
                Err(cause) => sides[side] = Err(cause),
            }
        }
    }
    let [ours, plain, flash] = sides;
    let speed = |side: &Result<Measurement>| median(&side.as_ref().ok()?.speeds());
    let flash_attention = speed(&flash) > speed(&plain);
    let (mut theirs, other) = if flash_attention { (flash, plain) } else { (plain, flash) };
    if let (Ok(theirs), Err(cause)) = (&mut theirs, other) {
        theirs.warnings.push(format!("its other attention setting failed: {cause:#}"));
    }
    Contest { ours, theirs, flash_attention }
}
