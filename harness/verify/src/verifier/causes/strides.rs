//! Finds a chunk of rows that was written in one layout and read in another.

use itertools::Itertools;
use ndarray::{Axis, s};

use super::case::{Case, Sample, length};
use super::hypothesis::{Fit, Freedom};
use super::stale::{Effect, Reader};
use crate::verifier::oracle::Rows;

/// A tensor that may have been misread: an output, or an input with the operation that follows.
pub(super) struct Operand<'a> {
    /// Such as "the output".
    pub name: &'a str,
    pub head_size: Option<usize>,
    pub read: Reader<'a>,
    pub effect: Effect<'a>,
}

/// Given a chunk's tokens and parts, the token and part that are found at a token and part.
type Layout = fn([usize; 2], [usize; 2]) -> [usize; 2];

const PARTS_FIRST: Layout = |[tokens, parts], [token, part]| {
    let at = token * parts + part;
    [at % tokens, at / tokens]
};

const TOKENS_FIRST: Layout = |[tokens, parts], [token, part]| {
    let at = part * tokens + token;
    [at / parts, at % parts]
};

pub(super) fn infer(case: &Case<'_>, operand: &Operand<'_>) -> Option<Fit> {
    let layouts = [
        (operand.head_size, PARTS_FIRST, "[heads, tokens, d] is read as [tokens, heads, d]"),
        (operand.head_size, TOKENS_FIRST, "[tokens, heads, d] is read as [heads, tokens, d]"),
        (Some(1), PARTS_FIRST, "transposed, [channels, tokens] is read as [tokens, channels]"),
        (Some(1), TOKENS_FIRST, "transposed, [tokens, channels] is read as [channels, tokens]"),
    ];
    let transposed = layouts.into_iter().find_map(|(size, layout, text)| {
        let (rows, chunks) = in_chunks(case, operand, size?, layout)?;
        let text = format!(
            "{} has the wrong layout: {text}, in chunks of {} tokens",
            operand.name,
            chunks.iter().unique().take(3).join(" and ")
        );
        case.confirm(&text, Freedom::Pattern, (operand.effect)(&case.failing.tokens, rows))
    });
    transposed.or_else(|| row_stride(case, operand))
}

/// The failing tokens' rows in this layout, and the lengths of the chunks that give them.
fn in_chunks(
    case: &Case<'_>,
    operand: &Operand<'_>,
    size: usize,
    layout: Layout,
) -> Option<(Rows, Vec<usize>)> {
    let failing = &case.failing.tokens;
    let chunk_from = |start: usize| {
        let tokens = (start..case.around(start).end).collect_vec();
        let rows = (operand.read)(&tokens);
        let value = |len: usize, row: usize, channel: usize| {
            let [token, part] = layout([len, rows.ncols() / size], [row, channel / size]);
            rows[(token, part * size + channel % size)]
        };
        // A chunk's last row tells its length.
        let last_rows = Rows::from_shape_fn(rows.dim(), |(last, at)| value(last + 1, last, at));
        let fits = case.matches(&tokens, (operand.effect)(&tokens, last_rows));
        let len = 1 + (1..tokens.len()).find(|&last| fits[last])?;
        Some((start, Rows::from_shape_fn((len, rows.ncols()), |(row, at)| value(len, row, at))))
    };
    let (mut values, mut chunks, mut done) = (Vec::<f64>::new(), Vec::new(), 0);
    while let Some(&first) = failing.get(done) {
        // Token 0 attends to itself, whatever its query.
        let (start, rows) = chunk_from(first).or_else(|| (first == 1).then(|| chunk_from(0))?)?;
        for token in failing[done..].iter().take_while(|&&token| token < start + rows.nrows()) {
            values.extend(rows.row(token - start));
            done += 1;
        }
        chunks.push(rows.nrows());
    }
    Some((Rows::from_shape_vec((done, values.len() / done), values).ok()?, chunks))
}

/// With a wrong stride, a chunk's first row is right and each later one is further off.
fn row_stride(case: &Case<'_>, operand: &Operand<'_>) -> Option<Fit> {
    let Sample { tokens, observed, .. } = &case.failing;
    let first = tokens[0].checked_sub(1)?;
    let rows = (operand.read)(&(first..case.around(tokens[tokens.len() - 1]).end).collect_vec());
    let width = rows.ncols();
    let padded = [8, 16, 32, 64, 128, 256].map(|block| width.next_multiple_of(block));
    let near =
        [1, 2, 4, 8, 16, 32, 64].into_iter().flat_map(|by| [width + by, width.saturating_sub(by)]);
    let known = case.others.iter().map(|it| it.table.width).chain(operand.head_size);
    let strides = near.chain(padded).chain(known).chain([width / 2, 2 * width, 3 * width]);
    let strides = strides.filter(|&stride| stride != width && stride > 0).unique();
    // The stride with which rows are written, and that with which they are read.
    let pairs = strides.flat_map(|stride| [(width, stride), (stride, width)]);
    let pairs = pairs.filter(|&(written, _)| written >= width).collect_vec();
    let source = |(written, read): (usize, usize), start: usize, token: usize, channel: usize| {
        let at = (token - start) * read + channel;
        (start - first + at / written, at % written)
    };
    let value = |pair, start, token, channel| {
        rows.get(source(pair, start, token, channel)).copied().unwrap_or(0.0)
    };
    let second_rows = Rows::from_shape_fn((pairs.len(), width), |(row, at)| {
        value(pairs[row], first, tokens[0], at)
    });
    let same = vec![tokens[0]; pairs.len()];
    let fits = case.matches(&same, (operand.effect)(&same, second_rows));
    let pair = pairs[fits.iter().position(|&fits| fits)?];

    let passes = |token: &usize| !case.score.0[*token].fails();
    let starts = tokens.iter().map(|&it| (0..it).rev().find(passes).unwrap_or(first)).collect_vec();
    let misread = Rows::from_shape_fn((tokens.len(), width), |(row, at)| {
        value(pair, starts[row], tokens[row], at)
    });
    let mut predicted = (operand.effect)(tokens, misread);
    // What lies past a chunk's end is unknown.
    for (row, &token) in tokens.iter().enumerate().skip(2) {
        let end = (token..case.len()).find(passes).unwrap_or(case.len());
        if first + source(pair, starts[row], token, width - 1).0 >= end {
            predicted.row_mut(row).assign(&observed.row(row));
        }
    }
    let text = format!(
        "{} has the wrong layout: its rows are read with a stride of {} instead of {}",
        operand.name, pair.1, pair.0
    );
    case.confirm(&text, Freedom::Pattern, predicted)
}

/// Each head of the output may hold another head of the same token.
pub(super) fn other_heads(case: &Case<'_>) -> Option<Fit> {
    let (size, Sample { healthy, observed, .. }) = (case.head_size?, &case.failing);
    let heads = case.width() / size;
    let part =
        |rows: &Rows, head: usize| rows.slice(s![.., head * size..(head + 1) * size]).to_owned();
    let nearest = |head: usize| {
        let found = part(observed, head);
        let misses =
            (0..heads).map(|other| length((part(healthy, other) - &found).flatten().view()));
        misses.position_min_by(f64::total_cmp)
    };
    let order: Vec<_> = (0..heads).map(nearest).collect::<Option<_>>()?;
    let moved = order.iter().enumerate().filter(|(to, from)| to != *from);
    let examples = moved.take(3).map(|(to, from)| format!("head {to} holds {from}")).join(", ");
    let text = match order.iter().all_unique() {
        true => format!("the heads are permuted, in another order or layout: {examples}"),
        false => {
            format!("some heads repeat others, as with a wrong head offset or stride: {examples}")
        }
    };
    let channels = (0..case.width()).map(|at| order[at / size] * size + at % size).collect_vec();
    case.confirm(&text, Freedom::Pattern, healthy.select(Axis(1), &channels))
}
