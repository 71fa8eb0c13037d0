//! The tables of a sweep's report.

mod accuracy;
mod background;
mod cells;
mod changes;
mod choice;
mod devices;
mod peers;
mod ranks;
mod speeds;

use crate::advice::trust::Trust;
use crate::bench::axes::AXES;
use crate::bench::configurations::configurations;
use crate::bench::results::{Results, Row};
use crate::table::Table;
use background::{boards, ceilings, conditions, gpu_ceilings, profile};
pub use changes::changes;
pub use choice::{matrix, recommended};
use peers::against_peers;
use speeds::{along, measurements, speculation, under_load, without_speed};

/// More is not read on a page. The data files have every row.
const MOST_ROWS: usize = 1000;
const MOST_TERMINAL_ROWS: usize = 200;

pub struct Section {
    pub title: &'static str,
    pub note: String,
    pub table: Table,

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
    Section {
        title,
        note,
        table: table.without_columns_of(&["", cells::UNKNOWN]),
        in_terminal: true,
    }
}

/// With all their rows: as it is read, and as plain numbers.
pub fn device_tables(rows: &[&Row], trust: &Trust<'_>) -> [Table; 2] {
    let all = configurations(rows);
    [devices::released(&all, trust), devices::numeric(&all, trust)]
}

/// Those that come before the plots of speed, and those that follow them.
pub fn sections(results: &Results, rows: &[&Row], trust: &Trust<'_>) -> [Vec<Section>; 2] {
    let alone: Vec<_> = rows.iter().copied().filter(|row| row.is_plain()).collect();
    let loaded: Vec<_> = rows.iter().copied().filter(|row| row.concurrency.is_some()).collect();
    let on_page = |section| Section { in_terminal: false, ..section };
    let mut leading = vec![
        accuracy::accuracy(rows),
        under_load(&loaded),
        ranks::pools(rows),
        on_page(devices::devices(&configurations(rows), trust)),
        against_peers(rows),
    ];
    leading
        .extend(AXES.chunk_by(|a, b| a.table.title == b.table.title).map(|it| along(it, &alone)));
    leading.extend([ranks::times(rows), ranks::predictions(rows)]);
    leading.extend([speculation(rows), without_speed(rows)]);
    let details = vec![
        measurements(&alone, trust),
        profile(rows),
        on_page(conditions(&alone)),
        on_page(boards(&results.rows)),
        on_page(ceilings(results)),
        gpu_ceilings(results),
    ];
    [leading, details]
}
