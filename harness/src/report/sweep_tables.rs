//! The tables of a sweep's report.

use super::table::Table;
use crate::bench::limit::Resource;
use crate::bench::results::{PEER, Results, Row};
use crate::console;

pub struct Section {
    pub title: &'static str,
    pub note: String,
    pub table: Table,
}

/// Those that have anything to show.
pub fn sections(results: &Results) -> Vec<Section> {
    let rows = &results.rows;
    let mut all = vec![against_peer(rows), measurements(rows), ceilings(results), profile(rows)];
    all.retain(|section| !section.table.is_empty());
    all
}

const CELL: [&str; 6] = ["model", "quant", "threads", "phase", "tokens", "depth"];

fn cell(row: &Row) -> [String; 6] {
    [
        row.model.clone(),
        row.quant.clone(),
        row.threads.to_string(),
        row.phase.to_string(),
        row.tokens.to_string(),
        row.depth.to_string(),
    ]
}

fn speed(row: &Row) -> String {
    row.tok_s.map(|speed| format!("{speed:.1}")).unwrap_or_default()
}

fn share_of_limit(row: &Row) -> Option<String> {
    let resource = match row.limited_by? {
        Resource::Bandwidth => "bandwidth",
        Resource::Arithmetic => "arithmetic",
    };
    Some(format!("{:.0}% of {resource}", 100.0 * row.tok_s? / row.limit_tok_s?))
}

fn measurements(rows: &[Row]) -> Section {
    let figures = ["engine", "kernels", "tok/s", "range", "limit", "peak memory", "remarks"];
    let mut table = Table::new(CELL.into_iter().chain(figures));
    let has_peer = rows.iter().any(|row| row.engine == PEER);
    for row in rows {
        let problem = Some(&row.status).filter(|_| !row.is_ok());
        table.push(cell(row).into_iter().chain([
            if has_peer { row.engine.clone() } else { String::new() },
            row.kernels.clone() + if row.exact { ", exact" } else { "" },
            speed(row),
            row.range().map(|(low, high)| format!("{low:.1} to {high:.1}")).unwrap_or_default(),
            share_of_limit(row).unwrap_or_default(),
            row.peak_rss_bytes.map(console::size).unwrap_or_default(),
            problem.into_iter().chain(&row.warnings).cloned().collect::<Vec<_>>().join("; "),
        ]));
    }
    let note = "Each speed is the median of its samples, after a warm-up. The limit is the speed \
                that the machine's memory or its multipliers would allow, whichever is lower.";
    Section { title: "Measurements", note: note.into(), table: table.without_empty_columns() }
}

fn against_peer(rows: &[Row]) -> Section {
    let figures = ["tokscope", PEER, "ratio", "interval"];
    let mut table = Table::new(CELL.into_iter().chain(figures));
    for [ours, theirs] in rows.array_windows() {
        let (Some(ratio), Some(low), Some(high)) = (ours.ratio, ours.ratio_low, ours.ratio_high)
        else {
            continue;
        };
        let figures =
            [speed(ours), speed(theirs), format!("{ratio:.2}"), format!("{low:.2} to {high:.2}")];
        table.push(cell(ours).into_iter().chain(figures));
    }
    let build = rows.iter().filter(|row| row.engine == PEER).find_map(|row| row.build.as_deref());
    let note = format!(
        "Tokens a second. The engines took turns on the same file, and llama.cpp is at the better \
         of its two attention settings. The ratio is the median over the turns, with its 95% \
         interval, or its range if there were under nine. The peer: {}.",
        build.unwrap_or("unknown")
    );
    Section { title: "Against llama.cpp", note, table }
}

fn ceilings(results: &Results) -> Section {
    let mut table = Table::new(["threads", "read, GB/s", "int8, G/s", "f32, G/s"]);
    for machine in &results.ceilings {
        let found = machine.ceilings;
        let rates = [found.read_bytes_per_s, found.int8_macs_per_s, found.f32_macs_per_s];
        let rates = rates.map(|rate| format!("{:.1}", rate / 1e9));
        table.push([machine.threads.to_string()].into_iter().chain(rates));
    }
    let note = "Reads from main memory, and multiply-adds in registers. A model that fits the \
                caches, wholly or in part, can pass 100% of bandwidth.";
    Section { title: "Limits of the machine", note: note.into(), table }
}

fn profile(rows: &[Row]) -> Section {
    let mut table = Table::new(CELL.into_iter().chain(["operation", "µs a token", "share"]));
    for row in rows {
        let total: f64 = row.profile.iter().map(|operation| operation.seconds).sum();
        for (index, operation) in row.profile.iter().enumerate() {
            let heading = if index == 0 { cell(row) } else { Default::default() };
            table.push(heading.into_iter().chain([
                operation.name.clone(),
                format!("{:.1}", operation.seconds * 1e6),
                format!("{:.1}%", 100.0 * operation.seconds / total),
            ]));
        }
    }
    let note = "From one more run of each cell, summed over the layers. A projection's time \
                includes rounding its input, and attention's includes storing keys and values.";
    Section { title: "Time per operation", note: note.into(), table }
}
