//! Each board, model and quantization at its best: for reading, and as plain numbers.

use itertools::Itertools;

use super::cells::{bits_per_byte, engine_among, known, memory, remarks, speed};
use super::{MOST_ROWS, Section, section};
use crate::advice::trust::Trust;
use crate::bench::configurations::{Configuration, KernelNames, kernels, types};
use crate::bench::results::{Phase, Row};
use crate::table::Table;

const COLUMNS: &str = "board|model|quant|engine|prefill, tok/s|prefill threads|decode, tok/s|decode threads|\
                       first token, s|peak memory|J a token|bits per byte|KL|remarks";

pub(super) fn devices(all: &[Configuration<'_>], trust: &Trust<'_>) -> Section {
    let note = "Each phase at its best thread count, greatest length and least depth. Peak memory is the \
                most of any cell. Bits per byte and KL, the mean divergence from the unquantized model, \
                are on a short sample text.";
    section("Devices", note, readable(all, trust, MOST_ROWS))
}

/// With the columns that `devices.csv` has always had.
pub(super) fn released(all: &[Configuration<'_>], trust: &Trust<'_>) -> Table {
    readable(all, trust, usize::MAX).without_column("bits per byte").without_empty_columns()
}

fn readable(all: &[Configuration<'_>], trust: &Trust<'_>, most_rows: usize) -> Table {
    let all_measured = all.iter().filter(|it| it.has_speed());
    let engine = engine_among(all_measured.clone().map(Configuration::any));
    let kernel_names = KernelNames::of(all);
    let mut table = Table::new(COLUMNS.split('|')).limited(most_rows);
    for configuration in all_measured {
        let any = configuration.any();
        let best = [Phase::Prefill, Phase::Decode].map(|phase| configuration.best(phase));
        let [prefill, decode] = best;
        let speeds = best
            .map(|row| row.map(|row| [speed(row), row.threads.to_string()]).unwrap_or_default());
        let own = best.into_iter().flatten().flat_map(|row| remarks(row, trust));
        let failures = configuration.0.iter().filter_map(|row| match row.lacked_memory() {
            true => Some(format!("out of memory at depth {}", row.depth)),
            false => (!row.is_ok()).then(|| format!("failed at depth {}", row.depth)),
        });
        let remarks =
            kernel_names.if_several(any).into_iter().chain(own).chain(failures).unique().join("; ");
        let names = [any.board.clone(), any.model.clone(), types(any), engine(any)];
        table.push(names.into_iter().chain(speeds.concat()).chain([
            prefill.map(|row| known(row.figures.first_token_seconds)).unwrap_or_default(),
            memory(configuration.peak_rss_bytes()),
            decode.map(|row| known(row.figures.joules_per_token)).unwrap_or_default(),
            bits_per_byte(&any.origin),
            known(divergence(configuration)),
            remarks,
        ]));
    }
    table
}

fn divergence(configuration: &Configuration<'_>) -> Option<f64> {
    configuration.0.iter().find_map(|row| Some(row.divergence()?.0))
}

/// Always the same columns. A cell is a name, a number in the unit of its heading, or empty.
pub(super) fn numeric(all: &[Configuration<'_>], trust: &Trust<'_>) -> Table {
    let phases = ["prefill", "decode"].into_iter().cartesian_product([
        "tok_s",
        "tok_s_low",
        "tok_s_high",
        "threads",
        "tokens",
        "depth",
        "doubtful",
    ]);
    let names = ["board", "model", "quant", "engine", "kernels", "gpu", "export"].map(String::from);
    let rest = "first_token_seconds peak_rss_bytes memory_bytes weight_bytes joules_per_token bits_per_byte kl_mean failed_cells";
    let header = names
        .into_iter()
        .chain(phases.map(|(phase, it)| format!("{phase}_{it}")))
        .chain(rest.split(' ').map(String::from));
    let mut table = Table::new(header);
    let count = |count: Option<usize>| count.map(|it| it as f64);
    for configuration in all {
        let any = configuration.any();
        let [prefill, decode] =
            [Phase::Prefill, Phase::Decode].map(|phase| configuration.best(phase));
        let of_phase = |row: &Row| {
            let (low, high) = row.interval().unzip();
            let counts = [row.threads, row.tokens, row.depth, trust.doubt(row).is_some().into()];
            let [threads, tokens, depth, doubtful] = counts.map(|it| Some(it as f64));
            [row.speed(), low, high, threads, tokens, depth, doubtful]
        };
        let figures = [prefill, decode]
            .map(|row| row.map(of_phase).unwrap_or_default())
            .concat()
            .into_iter()
            .chain([
                prefill.and_then(|row| row.figures.first_token_seconds),
                count(configuration.peak_rss_bytes()),
                count(any.origin.memory_bytes),
                count(any.origin.weight_bytes),
                decode.and_then(|row| row.figures.joules_per_token),
                any.origin.bits_per_byte,
                divergence(configuration),
                count(Some(configuration.0.iter().filter(|row| !row.is_ok()).count())),
            ]);
        let [gpu, export] =
            [&any.origin.gpu, &any.origin.export].map(|it| it.clone().unwrap_or_default());
        let set = kernels(decode.or(prefill).unwrap_or(any));
        let names = [
            any.board.clone(),
            any.model.clone(),
            types(any),
            any.engine.clone(),
            set,
            gpu,
            export,
        ];
        table.push(
            names
                .into_iter()
                .chain(figures.map(|it| it.map(|it| it.to_string()).unwrap_or_default())),
        );
    }
    table
}
