//! Finds causes from values alone, without knowing the operation.

use tokscope_trace::table::Table;

use super::case::{Case, Other};
use super::hypothesis::{self, Fit, Hypothesis};
use super::strides::{self, Operand};
use super::{generic, location, overflow, stale, zeros};
use crate::verdict::error_map::ErrorMap;
use crate::verdict::score::Score;
use crate::verifier::oracle::rows_of;

/// One step's wrong output. Every table has a row for each token of the score.
pub(crate) struct Outputs<'a> {
    pub expected: &'a Table,
    pub found: &'a Table,
    /// Each token's error and limit.
    pub score: &'a Score,
    pub head_size: Option<usize>,
    /// The step's inputs and other recorded tensors, the likeliest to be mixed in first.
    pub others: &'a [(&'a str, &'a Table)],
    /// Text that completes "… matches when", and the output that it predicts.
    pub alternatives: &'a [(String, &'a Table)],
}

pub(crate) struct Explanation {
    /// A whole sentence: "the trace matches when …".
    pub cause: Option<String>,
    /// Where the error lies: "the error is in the trace: …".
    pub detail: String,
    pub map: ErrorMap,
}

pub(crate) fn by_values(outputs: &Outputs<'_>) -> Explanation {
    let expected = |tokens: &[usize]| rows_of(outputs.expected, tokens);
    let other = |&(name, table)| Other { name, table, is_later: false };
    let others: Vec<_> = outputs.others.iter().map(other).collect();
    let case = Case::new(&expected, outputs.found, outputs.score, outputs.head_size, &others);
    let listed = |sample| {
        let alike = outputs.alternatives.iter().filter(|(_, it)| it.width == case.width());
        let given = alike.map(|(text, table)| {
            Hypothesis::predicting(text, move |tokens, _| rows_of(table, tokens))
        });
        given.chain(generic::hypotheses(&case, sample)).collect()
    };
    let text = case.can_be_explained().then(|| hypothesis::best(&case, listed, || inferred(&case)));
    Explanation {
        cause: text.flatten().map(|text| format!("the trace matches when {text}")),
        detail: format!("the error is in the trace: {}", location::describe(&case, None)),
        map: location::map(&case),
    }
}

/// Patterns that any operation's output may show.
pub(super) fn inferred(case: &Case<'_>) -> Option<Fit> {
    let output = Operand {
        name: "the output",
        head_size: case.head_size,
        read: case.expected,
        effect: &|_, rows| rows,
    };
    if !case.failing.is_finite() {
        return overflow::of_result(case);
    }
    zeros::infer(case)
        .or_else(|| stale::infer(case))
        .or_else(|| strides::other_heads(case))
        .or_else(|| strides::infer(case, &output))
}
