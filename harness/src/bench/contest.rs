//! Measures one cell on both engines, taking turns so that both meet the same noise.

use std::path::Path;

use anyhow::Result;

use super::cell::{Cell, Measurement};
use super::peer::Peer;
use super::worker;
use crate::statistics::median;

pub struct Contest {
    pub ours: Result<Measurement>,
    /// At the better of its attention settings. Its samples pair up with ours.
    pub theirs: Result<Measurement>,
    pub flash_attention: bool,
}

pub fn run(cell: &Cell, peer: &Peer, model: &Path) -> Contest {
    let one_sample = Cell { repetitions: 1, ..cell.clone() };
    let mut sides: [Result<Measurement>; 3] = std::array::from_fn(|_| Ok(Measurement::default()));
    for round in 0..cell.repetitions {
        // Ours runs between the peer's two settings, which swap ends every round.
        for side in if round % 2 == 0 { [1, 0, 2] } else { [2, 0, 1] } {
            let Ok(so_far) = &mut sides[side] else { continue };
            let sample = match side {
                0 => worker::measure(&one_sample),
                _ => peer.sample(model, cell, side == 2),
            };
            match sample {
                Ok(sample) => so_far.absorb(sample),
                Err(cause) => sides[side] = Err(cause),
            }
        }
    }
    let [ours, plain, flash] = sides;
    let speed = |side: &Result<Measurement>| median(&side.as_ref().ok()?.samples);
    let flash_attention = speed(&flash) > speed(&plain);
    let (mut theirs, other) = if flash_attention { (flash, plain) } else { (plain, flash) };
    if let (Ok(theirs), Err(cause)) = (&mut theirs, other) {
        theirs.warnings.push(format!("its other attention setting failed: {cause:#}"));
    }
    Contest { ours, theirs, flash_attention }
}
