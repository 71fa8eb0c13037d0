//! The tables that say what to choose.

use super::cells::{engine, known, memory, speed};
use super::{Section, section};
use crate::bench::results::{OURS, Phase};
use crate::console::shell_word;
use crate::distinct;
use crate::report::configurations::{
    ACCEPTABLE_KL, Configuration, USABLE_TOK_S, kernels_if_several, recommendations, types,
};
use crate::report::table::Table;

pub(super) fn recommended(all: &[Configuration<'_>]) -> Section {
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
