//! The tables of a sweep's report.

mod background;
mod cells;
mod speeds;
mod summary;

use super::configurations::configurations;
use super::table::Table;
use crate::bench::results::Results;
use background::{boards, ceilings, conditions, profile};
use speeds::{against_peer, caches, measurements, speculation, under_load, without_speed};
pub use summary::devices;
use summary::recommended;

pub struct Section {
    pub title: &'static str,
    pub note: String,
    pub table: Table,
    /// It comes before the plots on the page.
    pub leads: bool,
    pub in_terminal: bool,
}

fn section(title: &'static str, note: impl Into<String>, table: Table) -> Section {
    Section {
        title,
        note: note.into(),
        table: table.without_empty_columns(),
        leads: true,
        in_terminal: true,
    }
}

/// Those that have anything to show.
pub fn sections(results: &Results) -> Vec<Section> {
    let (rows, configurations) = (&results.rows, configurations(&results.rows));
    let alone: Vec<_> = rows.iter().filter(|row| row.is_plain()).cloned().collect();
    let loaded: Vec<_> = rows.iter().filter(|row| row.concurrency.is_some()).cloned().collect();
    let mut all = vec![
        under_load(&loaded),
        recommended(&configurations),
        Section { in_terminal: false, ..devices(&configurations) },
        against_peer(rows),
        caches(&alone),
        speculation(rows),
        without_speed(rows),
        Section { leads: false, ..measurements(&alone) },
        Section { leads: false, ..profile(rows) },
        Section { leads: false, in_terminal: false, ..conditions(&alone) },
        Section { leads: false, in_terminal: false, ..boards(rows) },
        Section { leads: false, in_terminal: false, ..ceilings(results) },
    ];
    all.retain(|section| !section.table.is_empty());
    all
}
