//! The tables that explain a speed: the machine, its condition, and where the time went.

use itertools::Itertools;

use super::cells::{CELL, UNKNOWN, cell, known, memory};
use super::{Section, section, table};
use crate::bench::results::{BoardGpu, OURS, Results, Row};
use crate::table::figure;

pub(super) fn conditions(rows: &[&Row]) -> Section {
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
    let mut table = table(CELL.into_iter().chain(figures));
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

pub(super) fn boards(rows: &[Row]) -> Section {
    let mut table = table(["board", "machine", "memory", "build"]);
    let describe = |row: &Row| {
        let gpu =
            row.origin.gpu.as_ref().filter(|_| row.engine == OURS).map(|it| format!(", with {it}"));
        let machine = row.origin.machine.clone()?
            + &gpu.unwrap_or_default()
            + if row.origin.emulated { ", emulated" } else { "" };
        let build = row.figures.build.as_ref().or(row
            .origin
            .commit
            .as_ref()
            .filter(|_| row.engine == OURS));
        let build = format!("{} {}", row.engine, build.map_or("", String::as_str));
        Some([row.board.clone(), machine, memory(row.origin.memory_bytes), build])
    };
    rows.iter().filter_map(describe).unique().for_each(|row| table.push(row));
    section("Boards", "As each described itself.", table)
}

pub(super) fn ceilings(results: &Results) -> Section {
    let mut table = table(["board", "threads", "read, GB/s", "int8, G/s", "f32, G/s"]);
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

pub(super) fn gpu_ceilings(results: &Results) -> Section {
    let mut table = table(["board", "GPU", "read, GB/s", "f32, G/s", "a dispatch, µs"]);
    for BoardGpu { board, ceilings: found } in &results.gpu_ceilings {
        let name =
            format!("{}{}", found.adapter, if found.adapter.emulated { ", emulated" } else { "" });
        let figures = [
            found.read_bytes_per_s / 1e9,
            found.f32_macs_per_s / 1e9,
            found.dispatch_seconds * 1e6,
        ];
        table.push([board.clone(), name].into_iter().chain(figures.map(figure)));
    }
    let note = "Reads from the GPU's memory, multiply-adds in registers, and the least that one \
                dispatch in a chain takes. An emulated GPU's figures are no GPU's.";
    section("Limits of the GPUs", note, table)
}

pub(super) fn profile(rows: &[&Row]) -> Section {
    let mut table = table(CELL.into_iter().chain(["operation", "µs a token", "share"]));
    for row in rows.iter().filter(|row| row.speed().is_some() || row.origin.gpu.is_some()) {
        if table.is_full() {
            table.skip(row.figures.profile.len());
            continue;
        }
        let total: f64 = row.figures.profile.iter().map(|operation| operation.seconds).sum();
        for operation in &row.figures.profile {
            table.push(
                cell(row).into_iter().chain([
                    operation.name.clone(),
                    row.speed()
                        .map_or("emulated".into(), |_| format!("{:.1}", operation.seconds * 1e6)),
                    format!("{:.1}%", 100.0 * operation.seconds / total),
                ]),
            );
        }
    }
    let note = "From one more run of each cell, summed over the layers. A projection's time \
                includes rounding its input, and attention's includes storing keys and values. \
                A GPU's times are its own timestamps, and operations that it fuses have one.";
    section("Time per operation", note, table)
}
