//! Finds an input that was taken from the wrong place, cut short or clamped.

use itertools::Itertools;
use ndarray::s;
use tokscope_engine::internal::head_size;

use super::case::{Case, Other};
use super::hypothesis::{Fit, Freedom};
use super::stale::{sources, used_tokens};
use super::strides::{self, Operand};
use super::{pattern, tidy};
use crate::verifier::oracle::{Operation, Rows, Site, gaps, rows_of};

pub(super) fn infer(site: &Site<'_>, case: &Case<'_>) -> Option<Fit> {
    // The inputs of which a token reads only its own row.
    let count = match site.operation {
        Operation::Convolve(_)
        | Operation::Scan(_)
        | Operation::Recur(_)
        | Operation::Compress(_)
        | Operation::AttendSparsely(_) => 0,
        Operation::Gate(_) | Operation::Clamp(_) | Operation::Add(_) => site.inputs.len(),
        _ => site.inputs.len().min(1),
    };
    (0..count).find_map(|index| {
        let node = site.inputs[index];
        let operand = Operand {
            name: &format!("the input, {node},"),
            head_size: head_size(site.graph(), node),
            read: &|tokens| site.input(index, tokens),
            effect: &|tokens, rows| site.with_input(index, rows).evaluate(tokens),
        };
        // Where the operation is the same for every token, the output shows whose row it is.
        let is_mixed = site.inputs.len() > 1 || matches!(site.operation, Operation::Rotate(_));
        let is_matmul = matches!(site.operation, Operation::Project(_) | Operation::Route(_));
        other_tensor(case, &operand, &node.name, node.width)
            .or_else(|| is_mixed.then(|| other_token(case, &operand))?)
            .or_else(|| is_matmul.then(|| partial_sum(case, &operand, node.width))?)
            .or_else(|| strides::infer(case, &operand))
            .or_else(|| clamped(case, &operand))
    })
}

fn other_token(case: &Case<'_>, operand: &Operand<'_>) -> Option<Fit> {
    let (tokens, Operand { name, read, effect, .. }) = (&case.failing.tokens, operand);
    let mixups = sources(case, tokens, |token| case.around(token).collect(), read, effect)?;
    let text =
        format!("{name} is stale or misplaced: it is the row of {}", pattern::of_tokens(&mixups));
    case.confirm(&text, Freedom::Pattern, effect(tokens, read(&used_tokens(&mixups))))
}

fn other_tensor(case: &Case<'_>, operand: &Operand<'_>, own: &str, width: usize) -> Option<Fit> {
    let tokens = &case.failing.tokens;
    let alike = case.others.iter().filter(|it| it.table.width == width && it.name != own);
    let candidates = alike.cartesian_product(0..=tokens[0].min(1));
    let candidates = candidates.filter(|(other, back)| *back > 0 || !other.is_later).collect_vec();
    let rows = candidates.iter().map(|(other, back)| other.table.row(tokens[0] - back));
    let rows = rows.flatten().map(f64::from).collect();
    let index =
        first_fitting(case, operand, Rows::from_shape_vec((candidates.len(), width), rows).ok()?)?;
    let (&Other { name, table, .. }, back) = candidates[index];
    let whose = if back == 0 { "" } else { " of the previous token" };
    let text = format!(
        "{} is taken from a wrong or stale buffer, which holds {name}{whose}",
        operand.name
    );
    let used = tokens.iter().map(|token| token - back).collect_vec();
    case.confirm(&text, Freedom::OneNumber, (operand.effect)(tokens, rows_of(table, &used)))
}

/// Which of these rows, as the first failing token's input, gives its output.
fn first_fitting(case: &Case<'_>, operand: &Operand<'_>, rows: Rows) -> Option<usize> {
    let same = vec![case.failing.tokens[0]; Some(rows.nrows()).filter(|&count| count > 0)?];
    case.matches(&same, (operand.effect)(&same, rows)).iter().position(|&fits| fits)
}

/// Where a loop over `width` channels may stop: at the last whole block, or one before it.
pub(super) fn loop_ends(width: usize) -> Vec<usize> {
    let blocks =
        [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 3, 5, 6, 7, 10, 12, 20, 24, 40, 48, 96, 100];
    let ends = blocks.into_iter().map(|block| (width - 1) / block * block).chain([width / 2]);
    ends.filter(|&end| end > 0).unique().collect()
}

fn partial_sum(case: &Case<'_>, operand: &Operand<'_>, width: usize) -> Option<Fit> {
    let mut changes = Vec::new();
    for end in loop_ends(width) {
        let rest = width - end;
        changes.extend([
            (end..width, 0.0, format!("the last {rest} input channels are left out of the sum, as when a loop skips its tail")),
            (0..end, 0.0, format!("only the last {rest} input channels are in the sum: each block overwrites the accumulator")),
            (end..width, 2.0, format!("the last {rest} input channels, the loop's tail, are added twice")),
            (0..rest, 0.0, format!("the first {rest} input channels are left out of the sum")),
        ]);
    }
    let tokens = &case.failing.tokens;
    let mut rows = (operand.read)(&vec![tokens[0]; changes.len()]);
    for (row, (channels, factor, _)) in changes.iter().enumerate() {
        rows.slice_mut(s![row, channels.clone()]).mapv_inplace(|value| value * factor);
    }
    let (channels, factor, text) = &changes[first_fitting(case, operand, rows)?];
    let mut rows = (operand.read)(tokens);
    rows.slice_mut(s![.., channels.clone()]).mapv_inplace(|value| value * factor);
    case.confirm(text, Freedom::Pattern, (operand.effect)(tokens, rows))
}

/// Narrows down the bound on ever finer grids.
fn clamped(case: &Case<'_>, operand: &Operand<'_>) -> Option<Fit> {
    const POINTS: usize = 12;
    let worst = [case.score.worst().0; POINTS + 1];
    let (input, found) = ((operand.read)(&worst), rows_of(case.output, &worst));
    let peak = input.fold(0.0, |peak: f64, value| peak.max(value.abs()));
    [(-1.0, "±"), (f64::NEG_INFINITY, "at most ")].into_iter().find_map(|(floor, sign)| {
        let clamp = |value: f64, bound: f64| value.min(bound).max(floor * bound);
        let (mut bound, mut step, mut miss) = (peak / 2.0, peak / POINTS as f64, f64::MAX);
        for round in 0..9 {
            let at =
                |point: usize| (bound + step * (point as f64 - POINTS as f64 / 2.0)).max(1e-30);
            let rows =
                Rows::from_shape_fn(input.dim(), |(row, it)| clamp(input[(row, it)], at(row)));
            let misses = gaps(&found, &(operand.effect)(&worst, rows));
            let best = misses.iter().position_min_by(|a, b| a.error().total_cmp(&b.error()))?;
            (bound, step, miss) =
                (at(best), step * 2.0 / POINTS as f64, miss.min(misses[best].error()));
            if round == 1 && miss > case.score.error() / 2.0 {
                return None;
            }
        }
        let tokens = &case.failing.tokens;
        let rows = (operand.read)(tokens).mapv_into(|value| clamp(value, bound));
        let text = format!("{} saturates: it is clamped to {sign}{}", operand.name, tidy(bound, 4));
        case.confirm(&text, Freedom::OneNumber, (operand.effect)(tokens, rows))
    })
}
