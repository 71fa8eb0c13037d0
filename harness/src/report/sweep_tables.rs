//! The tables of a sweep's report.

use super::configurations::{
    ACCEPTABLE_KL, Configuration, USABLE_TOK_S, configurations, kernels, kernels_if_several,
    recommendations, types,
};
use super::table::Table;
use crate::bench::limit::Resource;
use crate::bench::results::{OURS, PEER, Phase, Results, Row};
use crate::console::{self, shell_word};
use crate::distinct;

const UNKNOWN: &str = "unknown";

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

const CELL: [&str; 7] = ["board", "model", "quant", "threads", "phase", "tokens", "depth"];

fn cell(row: &Row) -> [String; 7] {
    [
        row.board.clone(),
        row.model.clone(),
        types(row),
        if row.threads == 0 { "all".into() } else { row.threads.to_string() },
        row.phase.to_string(),
        row.tokens.to_string(),
        row.depth.to_string(),
    ]
}

/// Three figures at least, so that a board that takes minutes for a token shows more than 0.0.
pub fn figure(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 6.0) } else { 0.0 };
    format!("{value:.0$}", decimals as usize)
}

fn known(value: Option<f64>) -> String {
    value.map_or(UNKNOWN.into(), figure)
}

fn speed(row: &Row) -> String {
    row.speed().map(figure).unwrap_or_default()
}

fn interval(row: &Row) -> String {
    row.interval()
        .map(|(low, high)| format!("{} to {}", figure(low), figure(high)))
        .unwrap_or_default()
}

fn memory(bytes: Option<usize>) -> String {
    bytes.map_or(UNKNOWN.into(), console::size)
}

/// Empty where there is no other to tell it from.
fn engine<'a>(row: &Row, mut all: impl Iterator<Item = &'a Row>) -> String {
    if all.any(|other| other.engine != OURS) { row.engine.clone() } else { String::new() }
}

fn recommended(all: &[Configuration<'_>]) -> Section {
    let mut table = Table::new(["board", "choice", "run with", "phase", "tok/s", "KL", "remarks"]);
    for (index, row) in recommendations(all).iter().flat_map(|rows| rows.iter().enumerate()) {
        let model = shell_word(&format!("{}:{}", row.model, row.quant));
        table.push([
            row.board.clone(),
            if index == 0 { "recommended" } else { "or" }.into(),
            format!(
                "-m {model} -t {}{}",
                row.threads,
                row.unusual_cache().map(|it| format!(" --kv-type {it}")).unwrap_or_default()
            ),
            row.phase.to_string(),
            speed(row),
            known(row.origin.kl_mean),
            row.figures.warnings.join("; "),
        ]);
    }
    let note = format!(
        "For each model, the fastest quantization that fits in memory and has a KL divergence of at \
         most {ACCEPTABLE_KL}, or else the one nearest to that. For each board, the largest model \
         that then reaches {USABLE_TOK_S} tokens a second, or else the fastest."
    );
    section("Recommended", note, table)
}

pub fn devices(all: &[Configuration<'_>]) -> Section {
    let mut table = Table::new([
        "board",
        "model",
        "quant",
        "engine",
        "prefill, tok/s",
        "prefill threads",
        "decode, tok/s",
        "decode threads",
        "first token, s",
        "peak memory",
        "J a token",
        "KL",
        "remarks",
    ]);
    for configuration in all {
        let (any, best) = (
            configuration.any(),
            [Phase::Prefill, Phase::Decode].map(|phase| configuration.best(phase)),
        );
        let [prefill, decode] = best;
        let speeds = best
            .map(|row| row.map(|row| [speed(row), row.threads.to_string()]).unwrap_or_default());
        let rows = best.into_iter().flatten();
        let set = kernels_if_several(all, any);
        let remarks =
            distinct(set.iter().chain(rows.clone().flat_map(|row| &row.figures.warnings)).cloned());
        let names = [
            any.board.clone(),
            any.model.clone(),
            types(any),
            engine(any, all.iter().map(Configuration::any)),
        ];
        table.push(names.into_iter().chain(speeds.concat()).chain([
            prefill.map(|row| known(row.figures.first_token_seconds)).unwrap_or_default(),
            memory(rows.filter_map(|row| row.figures.peak_rss_bytes).max()),
            decode.map(|row| known(row.figures.joules_per_token)).unwrap_or_default(),
            known(any.origin.kl_mean.filter(|_| any.engine == OURS)),
            remarks.join("; "),
        ]));
    }
    let note = "Each phase at its best thread count, greatest length and least depth. KL is the mean \
                divergence from the unquantized model, on a short sample text.";
    section("Devices", note, table)
}

fn share_of_limit(row: &Row) -> Option<String> {
    let resource = match row.figures.limited_by? {
        Resource::Bandwidth => "bandwidth",
        Resource::Arithmetic => "arithmetic",
    };
    Some(format!("{:.0}% of {resource}", 100.0 * row.speed()? / row.figures.limit_tok_s?))
}

fn measurements(rows: &[Row]) -> Section {
    let figures = ["engine", "kernels", "tok/s", "interval", "limit", "peak memory", "remarks"];
    let mut table = Table::new(CELL.into_iter().chain(figures));
    for row in rows.iter().filter(|row| row.speed().is_some()) {
        table.push(cell(row).into_iter().chain([
            engine(row, rows.iter()),
            kernels(row),
            speed(row),
            interval(row),
            share_of_limit(row).unwrap_or_default(),
            memory(row.figures.peak_rss_bytes),
            row.figures.warnings.join("; "),
        ]));
    }
    let note = "Each speed is the median of its samples, after a warm-up, with its 95% interval, or \
                its range if there were under nine. The limit is the speed that the machine's memory \
                or its multipliers would allow, whichever is lower.";
    section("Measurements", note, table)
}

fn under_load(rows: &[Row]) -> Section {
    let names = ["board", "engine", "model", "quant", "threads", "prompt", "output", "at once"];
    let figures =
        ["tok/s", "interval", "first token, ms", "between tokens, ms", "peak memory", "remarks"];
    let mut table = Table::new(names.into_iter().chain(figures));
    let spread = |times: [Option<f64>; 3]| {
        Vec::from_iter(times.into_iter().flatten().map(|seconds| figure(1e3 * seconds))).join(" / ")
    };
    for row in rows.iter().filter(|row| row.speed().is_some()) {
        let (it, counts) =
            (&row.figures, [row.threads, row.depth, row.tokens, row.concurrency.unwrap_or(1)]);
        let names = [row.board.clone(), engine(row, rows.iter()), row.model.clone(), types(row)];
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

/// Empty unless there are types to compare.
fn caches(rows: &[Row]) -> Section {
    let mut table =
        Table::new(CELL.into_iter().chain(["bytes a token", "KL", "tok/s", "interval"]));
    let ours = rows.iter().filter(|row| row.engine == OURS && row.speed().is_some());
    let are_several = distinct(ours.clone().map(Row::unusual_cache)).len() > 1;
    for row in ours.filter(|_| are_several) {
        let bytes = row.origin.kv_bytes_per_token.map_or(UNKNOWN.into(), |bytes| bytes.to_string());
        table.push(cell(row).into_iter().chain([
            bytes,
            known(row.origin.kl_mean),
            speed(row),
            interval(row),
        ]));
    }
    let note = "The cache is f16 where none is named. KL is the mean divergence from the unquantized \
                model with an f16 cache, on a short sample text, so it includes the weights' own loss.";
    section("Types of KV cache", note, table)
}

fn speculation(rows: &[Row]) -> Section {
    let figures = [
        "draft",
        "text",
        "plain, tok/s",
        "with it",
        "ratio",
        "interval",
        "guesses right",
        "tokens guessed",
    ];
    let mut table = Table::new(CELL.into_iter().take(4).chain(figures));
    for row in rows.iter().filter(|row| row.variant.draft.is_some() && row.speed().is_some()) {
        let it = &row.figures;
        let [ratio, low, high] = [it.speedup, it.speedup_low, it.speedup_high]
            .map(|it| it.map_or(UNKNOWN.into(), |it| format!("{it:.2}")));
        let names =
            [&row.variant.draft, &row.variant.text].map(|name| name.clone().unwrap_or_default());
        let shares = [it.acceptance, it.guessed_share]
            .map(|it| it.map_or("no guess".into(), |it| format!("{:.0}%", 100.0 * it)));
        let speeds = [known(it.plain_tok_s), speed(row), ratio, format!("{low} to {high}")];
        table.push(cell(row).into_iter().take(4).chain(names).chain(speeds).chain(shares));
    }
    let note = "Greedy answers to real text, with and without the draft in turn; their tokens were the \
                same. The ratio is the median over the turns, with its 95% interval, or its range if \
                there were under nine. These speeds depend on the text, so no other table has them.";
    section("Speculative decoding", note, table)
}

fn without_speed(rows: &[Row]) -> Section {
    let mut table =
        Table::new(CELL.into_iter().chain(["at once", "draft", "engine", "kernels", "outcome"]));
    for row in rows.iter().filter(|row| row.speed().is_none()) {
        let outcome =
            format!("{}{}", row.status, if row.origin.emulated { " (emulated)" } else { "" });
        let at_once = row.concurrency.map(|count| count.to_string()).unwrap_or_default();
        table.push(cell(row).into_iter().chain([
            at_once,
            row.variant.draft.clone().unwrap_or_default(),
            engine(row, rows.iter()),
            kernels(row),
            outcome,
        ]));
    }
    section("Failed or emulated", "An emulator proves results, never speed.", table)
}

fn conditions(rows: &[Row]) -> Section {
    let figures = [
        "load, s",
        "first token, ms",
        "p50, ms",
        "p90, ms",
        "p99, ms",
        "major faults",
        "°C",
        "MHz",
        "J a token",
        "retried",
    ];
    let mut table = Table::new(CELL.into_iter().chain(figures));
    for row in rows.iter().filter(|row| row.speed().is_some() && row.figures.load_seconds.is_some())
    {
        let it = &row.figures;
        let times = [
            it.first_token_seconds,
            it.token_seconds_p50,
            it.token_seconds_p90,
            it.token_seconds_p99,
        ];
        let times = times.map(|time| time.map(|seconds| figure(1e3 * seconds)).unwrap_or_default());
        table.push(cell(row).into_iter().chain([known(it.load_seconds)]).chain(times).chain([
            it.major_faults.map_or(UNKNOWN.into(), |count| count.to_string()),
            known(it.temperature_c),
            known(it.frequency_mhz),
            known(it.joules_per_token),
            it.retried.to_string(),
        ]));
    }
    let note = "Percentiles are of the time for one generated token. The temperature is the highest \
                seen, and the clock the lowest.";
    section("Latency and conditions", note, table)
}

fn boards(rows: &[Row]) -> Section {
    let mut table = Table::new(["board", "machine", "memory", "build"]);
    let describe = |row: &Row| {
        let machine =
            row.origin.machine.clone()? + if row.origin.emulated { ", emulated" } else { "" };
        let build = row.figures.build.as_ref().or(row
            .origin
            .commit
            .as_ref()
            .filter(|_| row.engine == OURS));
        let build = format!("{} {}", row.engine, build.map_or("", String::as_str));
        Some([row.board.clone(), machine, memory(row.origin.memory_bytes), build])
    };
    distinct(rows.iter().filter_map(describe)).into_iter().for_each(|row| table.push(row));
    section("Boards", "As each described itself.", table)
}

fn against_peer(rows: &[Row]) -> Section {
    let mut table = Table::new(CELL.into_iter().chain([OURS, PEER, "ratio", "interval"]));
    for [ours, theirs] in rows.array_windows().filter(|[ours, _]| ours.speed().is_some()) {
        let it = &ours.figures;
        let (Some(ratio), Some(low), Some(high)) = (it.ratio, it.ratio_low, it.ratio_high) else {
            continue;
        };
        let figures =
            [speed(ours), speed(theirs), format!("{ratio:.2}"), format!("{low:.2} to {high:.2}")];
        table.push(cell(ours).into_iter().chain(figures));
    }
    let note = "Tokens a second. The engines took turns on the same file, and llama.cpp is at the \
                better of its two attention settings. The ratio is the median over the turns, with \
                its 95% interval, or its range if there were under nine. The table of boards names \
                the peer's build.";
    section("Against llama.cpp", note, table)
}

fn ceilings(results: &Results) -> Section {
    let mut table = Table::new(["board", "threads", "read, GB/s", "int8, G/s", "f32, G/s"]);
    for board in &results.ceilings {
        let found = board.ceilings;
        let rates = [found.read_bytes_per_s, found.int8_macs_per_s, found.f32_macs_per_s];
        table.push(
            [board.board.clone(), board.threads.to_string()]
                .into_iter()
                .chain(rates.map(|rate| figure(rate / 1e9))),
        );
    }
    let note = "Reads from main memory, and multiply-adds in registers. A model that fits the \
                caches, wholly or in part, can pass 100% of bandwidth.";
    section("Limits of the machines", note, table)
}

fn profile(rows: &[Row]) -> Section {
    let mut table = Table::new(CELL.into_iter().chain(["operation", "µs a token", "share"]));
    for row in rows.iter().filter(|row| row.speed().is_some()) {
        let total: f64 = row.figures.profile.iter().map(|operation| operation.seconds).sum();
        for (index, operation) in row.figures.profile.iter().enumerate() {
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
    section("Time per operation", note, table)
}
