//! Boils a sweep down: each model's best thread count on each board, and what to choose.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use indexmap::IndexMap;

use crate::bench::results::{OURS, Phase, Row};

/// More threads must gain more than this to be worth their cores.
const WORTHWHILE: f64 = 1.03;
pub const ACCEPTABLE_KL: f64 = 0.1;
/// About as fast as people read.
pub const USABLE_TOK_S: f64 = 5.0;

/// The measured rows of one model and quantization, by one engine on one board.
#[derive(Clone)]
pub struct Configuration<'a>(pub Vec<&'a Row>);

/// Items with equal keys, in the order of their first.
pub fn grouped<T: Clone, K: Eq + Hash>(items: &[T], key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let mut groups = IndexMap::<K, Vec<T>>::new();
    for item in items {
        groups.entry(key(item)).or_default().push(item.clone());
    }
    groups.into_values().collect()
}

/// Emulated and failed rows, loads on a server and speculative rows are in none.
pub fn configurations(rows: &[Row]) -> Vec<Configuration<'_>> {
    let measured: Vec<_> =
        rows.iter().filter(|row| row.speed().is_some() && row.is_plain()).collect();
    let groups = grouped(&measured, |&row| {
        let kernels = (row.engine == OURS).then_some((&row.kernels, row.exact));
        (
            &row.board,
            &row.model,
            &row.quant,
            &row.engine,
            kernels,
            row.variant.label(row.exact),
            &row.origin.gpu,
            &row.origin.export,
        )
    });
    groups.into_iter().map(Configuration).collect()
}

pub fn kernels(row: &Row) -> String {
    row.kernels.clone() + if row.exact { ", exact" } else { "" }
}

/// The weights' type, and each axis that is not at its default.
pub fn types(row: &Row) -> String {
    row.quant.clone() + &row.variant.label(row.exact)
}

/// To follow a name, so that a GPU's speed is not taken for the CPU's.
pub fn gpu_mark(row: &Row) -> &'static str {
    if row.origin.gpu.is_some() { " (GPU)" } else { "" }
}

/// With what it ran, if that was not the cell's own file.
pub fn engine_name(row: &Row) -> String {
    let export = row.origin.export.as_ref().map(|format| format!(" ({format})"));
    format!("{}{}{}", row.engine, export.unwrap_or_default(), gpu_mark(row))
}

/// The kernels that each board ran.
pub struct KernelNames<'a>(HashMap<&'a str, HashSet<(&'a str, bool)>>);

impl<'a> KernelNames<'a> {
    pub fn of(all: &[Configuration<'a>]) -> Self {
        let mut boards = HashMap::<_, HashSet<_>>::new();
        for row in all.iter().map(Configuration::any).filter(|row| row.engine == OURS) {
            boards.entry(&*row.board).or_default().insert((&*row.kernels, row.exact));
        }
        Self(boards)
    }

    /// One of our rows' kernels, if its board also ran others.
    pub fn if_several(&self, row: &Row) -> Option<String> {
        (row.engine == OURS && self.0.get(&*row.board)?.len() > 1).then(|| kernels(row))
    }
}

pub fn fastest<'a>(rows: &[&'a Row]) -> Option<&'a Row> {
    let top = rows.iter().filter_map(|row| row.speed()).reduce(f64::max)?;
    let close = rows.iter().filter(|row| row.speed() >= Some(top / WORTHWHILE));
    close.min_by_key(|row| (row.figures.doubtful, row.threads)).copied()
}

impl<'a> Configuration<'a> {
    pub fn any(&self) -> &'a Row {
        self.0[0]
    }

    /// The rows of a phase at its greatest length.
    pub fn of_phase(&self, phase: Phase) -> Vec<&'a Row> {
        let rows = self.0.iter().copied().filter(|row| row.phase == phase);
        let tokens = rows.clone().map(|row| row.tokens).max();
        rows.filter(|row| Some(row.tokens) == tokens).collect()
    }

    /// The rows of a phase at its greatest length and least depth.
    pub fn shallowest(&self, phase: Phase) -> Vec<&'a Row> {
        let mut rows = self.of_phase(phase);
        let depth = rows.iter().map(|row| row.depth).min();
        rows.retain(|row| Some(row.depth) == depth);
        rows
    }

    pub fn best(&self, phase: Phase) -> Option<&'a Row> {
        fastest(&self.shallowest(phase))
    }
}

/// For each board, the best row of each model, with the recommended model first.
pub fn recommendations<'a>(all: &[Configuration<'a>]) -> Vec<Vec<&'a Row>> {
    let ours: Vec<_> = all.iter().filter(|it| it.any().engine == OURS).collect();
    let for_board = |board: Vec<&Configuration<'a>>| {
        let at = |phase| board.iter().filter_map(|it| it.best(phase)).collect::<Vec<_>>();
        let rows = Some(at(Phase::Decode))
            .filter(|rows| !rows.is_empty())
            .unwrap_or_else(|| at(Phase::Prefill));
        let mut models: Vec<_> =
            grouped(&rows, |&row| &row.model).iter().filter_map(|rows| best_quant(rows)).collect();
        let merit = |row: &Row| {
            let is_usable = row.speed() >= Some(USABLE_TOK_S) && !row.figures.io_bound;
            (row.origin.parameters.filter(|_| is_usable), row.speed().map(f64::to_bits))
        };
        models.sort_by_key(|row| std::cmp::Reverse(merit(row)));
        models
    };
    grouped(&ours, |it| &it.any().board).into_iter().map(for_board).collect()
}

fn best_quant<'a>(rows: &[&'a Row]) -> Option<&'a Row> {
    let merit = |row: &&&Row| {
        let excess = row.origin.kl_mean.map_or(0.0, |kl| (kl - ACCEPTABLE_KL).max(0.0));
        (!row.figures.io_bound, std::cmp::Reverse(excess.to_bits()), row.speed().map(f64::to_bits))
    };
    rows.iter().max_by_key(merit).copied()
}
