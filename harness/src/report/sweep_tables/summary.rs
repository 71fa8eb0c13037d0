//! The tables that say what to choose.

use itertools::Itertools;

use super::cells::{engine_among, known, memory, speed};
use super::{MOST_ROWS, Section, section, table};
use crate::bench::results::Phase;
use crate::console::shell_word;
use crate::report::configurations::{
    ACCEPTABLE_KL, Configuration, KernelNames, USABLE_TOK_S, recommendations, types,
};
use crate::table::Table;

pub(super) fn recommended(all: &[Configuration<'_>]) -> Section {
    let mut table = table(["board", "choice", "run with", "phase", "tok/s", "KL", "remarks"]);
    let boards = recommendations(all);
    let total: usize = boards.iter().map(Vec::len).sum();
    // One board's other models should not crowd out the next board.
    let each = if total > MOST_ROWS { (MOST_ROWS / boards.len()).clamp(1, 10) } else { total };
    table.skip(boards.iter().map(|rows| rows.len().saturating_sub(each)).sum());
    for (index, row) in boards.iter().flat_map(|rows| rows.iter().take(each).enumerate()) {
        // A quantized checkpoint's own type is nothing that `:QUANT` can ask for.
        let model = match ["INT", "F8_", "F4_"].iter().any(|it| row.quant.starts_with(it)) {
            true => shell_word(&row.model),
            false => shell_word(&format!("{}:{}", row.model, row.quant)),
        };
        table.push([
            row.board.clone(),
            if index == 0 { "recommended" } else { "or" }.into(),
            format!("-m {model} -t {}{}", row.threads, row.variant.flags(row.exact)),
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

pub(super) fn devices(all: &[Configuration<'_>], most_rows: usize) -> Section {
    let engine = engine_among(all.iter().map(Configuration::any));
    let kernel_names = KernelNames::of(all);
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
    ])
    .limited(most_rows);
    for configuration in all {
        let any = configuration.any();
        let best = [Phase::Prefill, Phase::Decode].map(|phase| configuration.best(phase));
        let [prefill, decode] = best;
        let speeds = best
            .map(|row| row.map(|row| [speed(row), row.threads.to_string()]).unwrap_or_default());
        let rows = best.into_iter().flatten();
        let set = kernel_names.if_several(any);
        let remarks = set
            .iter()
            .chain(rows.clone().flat_map(|row| &row.figures.warnings))
            .cloned()
            .unique()
            .collect_vec();
        let names = [any.board.clone(), any.model.clone(), types(any), engine(any)];
        table.push(names.into_iter().chain(speeds.concat()).chain([
            prefill.map(|row| known(row.figures.first_token_seconds)).unwrap_or_default(),
            memory(rows.filter_map(|row| row.figures.peak_rss_bytes).max()),
            decode.map(|row| known(row.figures.joules_per_token)).unwrap_or_default(),
            known(configuration.0.iter().find_map(|row| row.divergence()).map(|(mean, _)| mean)),
            remarks.join("; "),
        ]));
    }
    let note = "Each phase at its best thread count, greatest length and least depth. KL is the mean \
                divergence from the unquantized model, on a short sample text.";
    section("Devices", note, table)
}
