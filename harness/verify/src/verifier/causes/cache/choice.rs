//! Chooses among the rules that reproduce attention's output.

use itertools::Itertools;

use crate::verifier::causes::case::Case;
use crate::verifier::causes::hypothesis::{Fit, Freedom, HEALTHY_LOAD};

/// One rule is preferred to another if it leaves an error that is this many times smaller.
const CLOSER: f64 = 1.25;

/// A rule that reproduces the failing tokens.
pub(super) struct Holding {
    /// The rule's text without its numbers.
    pub kind: String,
    pub text: String,
    pub load: f64,
    /// Whether it needs chunks that overlap, or that hold tokens which pass.
    pub is_strained: bool,
}

impl Holding {
    /// In a coarse precision a near miss fits too, so only a close fit cannot be beaten.
    fn is_final(&self) -> bool {
        self.load <= HEALTHY_LOAD && !self.is_strained
    }

    fn rivals(&self, other: &Self) -> bool {
        self.load <= CLOSER * other.load && !self.is_strained
    }

    fn beats(&self, other: &Self) -> bool {
        CLOSER * self.load < other.load || other.is_strained && self.rivals(other)
    }
}

/// The rule that fits best, and another if the trace cannot tell them apart.
pub(super) fn closest(case: &Case<'_>, rules: impl Iterator<Item = Holding>) -> Option<Fit> {
    let mut found: Vec<Holding> = Vec::new();
    for next in rules {
        match &found[..] {
            [] => found.push(next),
            [best, ..] if !best.is_final() && next.beats(best) => found = vec![next],
            [best]
                if next.rivals(best)
                    && next.kind != best.kind
                    && !next.text.starts_with(&best.text) =>
            {
                found.push(next)
            }
            _ => {}
        }
        if found.len() == 2 && found[0].is_final() {
            break;
        }
    }
    let text = found.iter().map(|it| &it.text).join(", or when ");
    Some(case.of_failing_tokens(&text, Freedom::Pattern, found.first()?.load))
}
