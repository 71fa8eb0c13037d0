//! Recognises how the numbers that were used, positions or tokens, relate to the right ones.

use itertools::Itertools;

use super::location::runs;

/// One failing token's right number and the one that was used.
#[derive(Clone, Copy)]
pub(super) struct Mixup {
    pub token: usize,
    pub right: i64,
    pub used: i64,
}

enum Pattern {
    Constant(i64),
    Offset(i64),
    Modulo(i64),
    /// Counts from 0 again at these tokens.
    Restarts(Vec<usize>),
    /// Stays the same within each run of tokens.
    OneForEachChunk,
    Reversed,
    Irregular,
}

fn recognise(all: &[Mixup]) -> Pattern {
    let first = all[0];
    let pairs = || all.iter().tuple_windows().filter(|(a, b)| a.token + 1 == b.token);
    let counts_on = |(index, it): (usize, &Mixup)| {
        it.used == 0
            || index > 0 && it.used - it.right == all[index - 1].used - all[index - 1].right
    };
    let is_common = |count: usize| count > 0 && 2 * count >= all.len();
    if all.iter().all(|it| it.used == first.used) && (all.len() > 1 || first.used == 0) {
        Pattern::Constant(first.used)
    } else if first.right > 0 && all.iter().all(|it| it.used == it.right % first.right) {
        Pattern::Modulo(first.right)
    } else if all.iter().map(|it| it.used - it.right).all_equal() {
        Pattern::Offset(first.used - first.right)
    } else if all.iter().enumerate().all(counts_on) {
        Pattern::Restarts(all.iter().filter(|it| it.used == 0).map(|it| it.token).collect())
    } else if is_common(pairs().filter(|(a, b)| a.used == b.used).count()) {
        Pattern::OneForEachChunk
    } else if is_common(pairs().filter(|(a, b)| a.used == b.used + 1).count()) {
        Pattern::Reversed
    } else {
        Pattern::Irregular
    }
}

/// Such as "token 16 has 15, token 32 has 30": the first few tokens at which `key` changes.
fn examples(all: &[Mixup], verb: &str, key: impl Fn(&Mixup) -> i64) -> String {
    let changes = all.iter().dedup_by(|a, b| key(a) == key(b));
    changes.take(3).map(|it| format!("token {} {verb} {}", it.token, it.used)).join(", ")
}

/// Completes "… matches when".
pub(super) fn of_positions(all: &[Mixup]) -> String {
    let by_offset = examples(all, "has position", |it| it.used - it.right);
    match recognise(all) {
        Pattern::Constant(0) => {
            "each token gets position 0, as when that restarts at each chunk or decode step".into()
        }
        Pattern::Constant(position) => format!(
            "the position is stuck at {position}, and does not advance within the chunk or in decode"
        ),
        Pattern::Offset(-1) => "the position is off by -1, which is the previous token's".into(),
        Pattern::Offset(offset @ (-256 | -65536)) => {
            format!("the position overflows a narrow integer, and wraps around by {offset}")
        }
        Pattern::Offset(offset) => format!("the position is off by {offset:+}"),
        Pattern::Modulo(period) => format!(
            "positions restart from 0 after {period}: a chunk's offset is left out, or they wrap modulo {period}"
        ),
        Pattern::Restarts(tokens) => format!(
            "positions restart from 0 in each chunk or decode step, at tokens {}",
            runs(&tokens)
        ),
        Pattern::OneForEachChunk => format!(
            "the position is stuck within each chunk, whose tokens all get the same one ({})",
            examples(all, "has position", |it| it.used)
        ),
        Pattern::Reversed => format!("the positions run backwards in each chunk ({by_offset})"),
        Pattern::Irregular => format!("the positions are off by a changing offset ({by_offset})"),
    }
}

/// Whose rows were taken. It follows "of".
pub(super) fn of_tokens(all: &[Mixup]) -> String {
    let by_offset = examples(all, "has token", |it| it.used - it.right);
    let offset = all.iter().map(|it| it.used - it.right).all_equal_value();
    match offset.map_or_else(|_| recognise(all), Pattern::Offset) {
        Pattern::Offset(0) => "the same token".into(),
        Pattern::Offset(-1) => "the previous token".into(),
        Pattern::Constant(token) => format!("token {token}"),
        Pattern::Offset(1) => "the next token".into(),
        Pattern::Offset(ahead @ 0..) => format!("the token {ahead} later"),
        Pattern::Offset(back) => {
            format!("the token {} earlier, such as the previous chunk's", -back)
        }
        Pattern::Modulo(_) | Pattern::Restarts(_) => {
            format!("the first chunk, as when a chunk's offset is left out ({by_offset})")
        }
        Pattern::OneForEachChunk => {
            format!("one token for a whole chunk ({})", examples(all, "has token", |it| it.used))
        }
        Pattern::Reversed => format!("the chunk's tokens in reverse order ({by_offset})"),
        Pattern::Irregular if all.iter().all(|it| it.used < it.right) => {
            format!("an earlier token, such as the previous chunk's ({by_offset})")
        }
        Pattern::Irregular => format!("another token ({by_offset})"),
    }
}
