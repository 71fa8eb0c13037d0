//! The tables of a sweep's report.

mod background;
mod cells;
mod peers;
mod speeds;
mod summary;

use super::configurations::configurations;
use crate::bench::axes::AXES;
use crate::bench::results::{Results, Row};
use crate::table::Table;
use background::{boards, ceilings, conditions, profile};
use peers::against_peers;
use speeds::{along, measurements, speculation, under_load, without_speed};
use summary::{devices, recommended};

/// More is not read on a page. The data files have every row.
const MOST_ROWS: usize = 1000;
const MOST_TERMINAL_ROWS: usize = 200;

pub struct Section {
    pub title: &'static str,
    pub note: String,
    pub table: Table,
    /// It comes before the plots on the page.
    pub leads: bool,
    pub in_terminal: bool,
}

impl Section {
    pub fn to_terminal(&self) -> String {
        let table = self.table.clone().limited(MOST_TERMINAL_ROWS);
        let rest = left_out(&table).map(|text| format!("\n{text}")).unwrap_or_default();
        format!("{}\n{}{rest}", self.title, table.to_terminal())
    }
}

fn table<'a>(header: impl IntoIterator<Item = &'a str>) -> Table {
    Table::new(header).limited(MOST_ROWS)
}

fn left_out(table: &Table) -> Option<String> {
    let (shown, total) = table.shortfall()?;
    Some(format!("This shows {shown} of {total} rows; results.json has every measurement."))
}

fn section(title: &'static str, note: impl Into<String>, table: Table) -> Section {
    let note = Vec::from_iter([note.into()].into_iter().chain(left_out(&table))).join(" ");
    Section { title, note, table: table.without_empty_columns(), leads: true, in_terminal: true }
}

/// With all its rows.
pub fn device_table(rows: &[Row]) -> Table {
    devices(&configurations(rows), usize::MAX).table
}

/// The sections that have anything to show.
pub fn sections(results: &Results) -> Vec<Section> {
    let rows = &results.rows;
    let configurations = configurations(&results.rows);
    let alone: Vec<_> = rows.iter().filter(|row| row.is_plain()).collect();
    let loaded: Vec<_> = rows.iter().filter(|row| row.concurrency.is_some()).collect();
    let mut all = vec![
        under_load(&loaded),
        recommended(&configurations),
        Section { in_terminal: false, ..devices(&configurations, MOST_ROWS) },
        against_peers(rows),
    ];
    all.extend(AXES.iter().map(|axis| along(axis, &alone)));
    all.extend([
        speculation(rows),
        without_speed(rows),
        Section { leads: false, ..measurements(&alone) },
        Section { leads: false, ..profile(rows) },
        Section { leads: false, in_terminal: false, ..conditions(&alone) },
        Section { leads: false, in_terminal: false, ..boards(rows) },
        Section { leads: false, in_terminal: false, ..ceilings(results) },
    ]);
    all.retain(|section| !section.table.is_empty());
    all
}
