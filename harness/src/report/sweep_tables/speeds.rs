//! A table for each kind of measurement.

use itertools::Itertools;

use super::cells::{CELL, UNKNOWN, cell, engine_among, interval, known, memory, remarks, speed};
use super::{Section, section, table};
use crate::advice::trust::Trust;
use crate::bench::axes::{Axis, AxisTable};
use crate::bench::configurations::{kernels, types};
use crate::bench::limit::Resource;
use crate::bench::results::{OURS, Row};
use crate::console;
use crate::table::figure;

fn share_of_limit(row: &Row) -> Option<String> {
    let resource = match row.figures.limited_by? {
        Resource::Bandwidth => "bandwidth",
        Resource::Arithmetic => "arithmetic",
    };
    Some(format!("{:.0}% of {resource}", 100.0 * row.speed()? / row.figures.limit_tok_s?))
}

pub(super) fn measurements(rows: &[&Row], trust: &Trust<'_>) -> Section {
    let engine = engine_among(rows.iter().copied());
    let figures = ["engine", "kernels", "tok/s", "interval", "limit", "peak memory", "remarks"];
    let mut table = table(CELL.into_iter().chain(figures));
    for row in rows.iter().filter(|row| row.speed().is_some()) {
        table.push(cell(row).into_iter().chain([
            engine(row),
            kernels(row),
            speed(row),
            interval(row),
            share_of_limit(row).unwrap_or_default(),
            memory(row.figures.peak_rss_bytes),
            remarks(row, trust).join("; "),
        ]));
    }
    let note = "Each speed is the median of its samples, after a warm-up, with its 95% interval, or \
                its range if there were under nine. The limit is the speed that the machine's memory \
                or its multipliers would allow, whichever is lower.";
    section("Measurements", note, table)
}

pub(super) fn under_load(rows: &[&Row]) -> Section {
    let engine = engine_among(rows.iter().copied());
    let names = ["board", "engine", "model", "quant", "threads", "prompt", "output", "at once"];
    let figures =
        ["tok/s", "interval", "first token, ms", "between tokens, ms", "peak memory", "remarks"];
    let mut table = table(names.into_iter().chain(figures));
    let spread = |times: [Option<f64>; 3]| {
        Vec::from_iter(times.into_iter().flatten().map(|seconds| figure(1e3 * seconds))).join(" / ")
    };
    for row in rows.iter().filter(|row| row.speed().is_some()) {
        let it = &row.figures;
        let counts = [row.threads, row.depth, row.tokens, row.concurrency.unwrap_or(1)];
        let names = [row.board.clone(), engine(row), row.model.clone(), types(row)];
        let counts = counts.map(|count| if count == 0 { String::new() } else { count.to_string() });
        table.push(names.into_iter().chain(counts).chain([
            speed(row),
            interval(row),
            spread([
                it.first_token_seconds,
                it.first_token_seconds_p90,
                it.first_token_seconds_p99,
            ]),
            spread([it.token_seconds_p50, it.token_seconds_p90, it.token_seconds_p99]),
            it.peak_rss_bytes.map(console::size).unwrap_or_default(),
            it.warnings.join("; "),
        ]));
    }
    let note = "Requests with fresh prompts, sent at once over HTTP. The speed is all their generated \
                tokens over the time until the last ends, reading the prompts included. Times are \
                the 50th, 90th and 99th percentiles.";
    section("Under load", note, table)
}

/// Empty unless the axis has values to compare.
pub(super) fn along(axes: &[Axis], rows: &[&Row]) -> Section {
    let AxisTable { title, note, shows_cache_size } = axes[0].table;
    let mut table = table(CELL.into_iter().chain(["bytes a token", "KL", "tok/s", "interval"]));
    let ours = rows.iter().filter(|row| row.engine == OURS && row.speed().is_some());
    let are_several = axes.iter().any(|axis| {
        !ours.clone().map(|row| row.variant.non_default_on(axis, row.exact)).all_equal()
    });
    for row in ours.filter(|_| are_several) {
        let bytes = row.origin.kv_bytes_per_token.map_or(UNKNOWN.into(), |bytes| bytes.to_string());
        table.push(cell(row).into_iter().chain([
            if shows_cache_size { bytes } else { String::new() },
            known(row.origin.kl_mean),
            speed(row),
            interval(row),
        ]));
    }
    section(title, note, table)
}

pub(super) fn speculation(rows: &[&Row]) -> Section {
    let figures = [
        "draft",
        "text",
        "most tokens",
        "plain, tok/s",
        "with it",
        "ratio",
        "interval",
        "guesses right",
        "tokens guessed",
        "remarks",
    ];
    let mut table = table(CELL.into_iter().take(4).chain(figures));
    for row in rows.iter().filter(|row| row.draft.is_some() && row.speed().is_some()) {
        let it = &row.figures;
        let [ratio, low, high] = [it.speedup, it.speedup_low, it.speedup_high]
            .map(|it| it.map_or(UNKNOWN.into(), |it| format!("{it:.2}")));
        let names = [&row.draft, &row.text].map(|name| name.clone().unwrap_or_default());
        let shares = [it.acceptance, it.guessed_share]
            .map(|it| it.map_or("no guess".into(), |it| format!("{:.0}%", 100.0 * it)));
        let speeds = [
            row.tokens.to_string(),
            known(it.plain_tok_s),
            speed(row),
            ratio,
            format!("{low} to {high}"),
        ];
        let figures = speeds.into_iter().chain(shares).chain([it.warnings.join("; ")]);
        table.push(cell(row).into_iter().take(4).chain(names).chain(figures));
    }
    let note = "Greedy answers to real text, with and without the draft in turn; their tokens were the \
                same. The ratio is the median over the turns, with its 95% interval, or its range if \
                there were under nine. These speeds depend on the text, so no other table has them.";
    section("Speculative decoding", note, table)
}

pub(super) fn without_speed(rows: &[&Row]) -> Section {
    let engine = engine_among(rows.iter().copied());
    let mut table =
        table(CELL.into_iter().chain(["at once", "draft", "text", "engine", "kernels", "outcome"]));
    for row in rows.iter().filter(|row| row.speed().is_none()) {
        let outcome =
            format!("{}{}", row.status, if row.origin.emulated { " (emulated)" } else { "" });
        let at_once = row.concurrency.map(|count| count.to_string()).unwrap_or_default();
        table.push(cell(row).into_iter().chain([
            at_once,
            row.draft.clone().unwrap_or_default(),
            row.text.clone().or(row.solved.label()).unwrap_or_default(),
            engine(row),
            kernels(row),
            outcome,
        ]));
    }
    section("Failed or emulated", "An emulator proves results, never speed.", table)
}
