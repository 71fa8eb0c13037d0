//! Finds the rows of the peers that took turns with each of ours.

use crate::bench::figures::Figures;
use crate::bench::results::{OURS, Row};

pub struct Contest<'a> {
    pub ours: &'a Row,
    pub peers: Vec<Compared<'a>>,
}

pub struct Compared<'a> {
    pub row: &'a Row,
    /// Our speed over the peer's.
    pub ratio: f64,
    pub interval: (f64, f64),
}

/// The cells in which we and at least one peer have a speed. A peer's row follows ours.
pub fn contests(rows: &[Row]) -> Vec<Contest<'_>> {
    let cells = rows.chunk_by(|a, b| b.engine != OURS && a.origin.cell_id == b.origin.cell_id);
    let cells = cells.filter(|rows| rows[0].engine == OURS && rows[0].speed().is_some());
    let contests = cells.map(|rows| {
        let peers = rows[1..].iter().enumerate().filter_map(|(index, row)| {
            let Figures { peer_ratio, peer_ratio_low, peer_ratio_high, .. } = row.figures;
            let Figures { ratio, ratio_low, ratio_high, .. } = rows[0].figures;
            // Results from when there could be only one peer have the ratio in our row alone.
            let in_ours = ratio.zip(ratio_low.zip(ratio_high)).filter(|_| index == 0);
            let (ratio, interval) =
                peer_ratio.zip(peer_ratio_low.zip(peer_ratio_high)).or(in_ours)?;
            Some(Compared { row, ratio, interval })
        });
        Contest { ours: &rows[0], peers: peers.collect() }
    });
    contests.filter(|contest| !contest.peers.is_empty()).collect()
}
