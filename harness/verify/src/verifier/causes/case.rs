//! A wrong output beside the right one, and the test that every explanation of it must pass.

use std::ops::Range;

use ndarray::ArrayView1;
use tokscope_trace::table::Table;

use super::hypothesis::{Fit, Freedom};
use super::location::runs;
use crate::statistics::median;
use crate::verdict::score::{RowScore, Score};
use crate::verifier::oracle::{Rows, gaps, row_scores, rows_of};

/// Tokens on which hypotheses about the whole sequence are fitted and first tried.
const SPREAD: usize = 24;

/// Failing tokens after these are not examined one by one.
const MOST_EXAMINED: usize = 128;

/// An explanation leaves at most this share of the error. Rounding of the right size but of
/// another kind leaves all of it.
const LEFT_OVER: f64 = 0.5;

/// How far from a failing token the row that it was given is sought.
const NEAR: usize = 128;

/// Other inputs round differently, so a prediction may miss by this many limits, provided that it
/// leaves no more than a thousandth of the error.
const SLACK: f64 = 10.0;

/// What is known from the values alone.
pub(super) struct Case<'a> {
    /// The right rows of some tokens.
    pub expected: &'a dyn Fn(&[usize]) -> Rows,
    pub output: &'a Table,
    pub score: &'a Score,
    pub head_size: Option<usize>,
    pub others: &'a [Other<'a>],
    /// Some tokens from all over the sequence.
    pub spread: Sample,
    /// The first failing tokens.
    pub failing: Sample,
}

/// Another recorded tensor.
pub(super) struct Other<'a> {
    pub name: &'a str,
    pub table: &'a Table,
    /// Whether the pass computes it afterwards, so that only an earlier token's row can be stale.
    pub is_later: bool,
}

/// Some tokens in order, with their right and their recorded outputs.
pub(super) struct Sample {
    pub tokens: Vec<usize>,
    pub healthy: Rows,
    pub observed: Rows,
}

impl Sample {
    pub fn distinct_rows(&self) -> usize {
        let rows: Vec<_> = self.healthy.rows().into_iter().collect();
        (0..rows.len()).filter(|&index| !rows[..index].contains(&rows[index])).count()
    }

    pub fn is_finite(&self) -> bool {
        self.observed.iter().all(|value| value.is_finite())
    }
}

impl<'a> Case<'a> {
    pub fn new(
        expected: &'a dyn Fn(&[usize]) -> Rows,
        output: &'a Table,
        score: &'a Score,
        head_size: Option<usize>,
        others: &'a [Other<'a>],
    ) -> Self {
        let sample = |tokens: Vec<usize>| Sample {
            healthy: expected(&tokens),
            observed: rows_of(output, &tokens),
            tokens,
        };
        let failing = score.failing_tokens().into_iter().take(MOST_EXAMINED).collect();
        let head_size = head_size.filter(|&size| size > 0 && output.width.is_multiple_of(size));
        let (spread, failing) = (sample(spread(score)), sample(failing));
        Self { expected, output, score, head_size, others, spread, failing }
    }

    pub fn len(&self) -> usize {
        self.score.0.len()
    }

    pub fn width(&self) -> usize {
        self.output.width
    }

    /// Where the right output is not finite either, every hypothesis would fit, or none.
    pub fn can_be_explained(&self) -> bool {
        !self.failing.tokens.is_empty()
            && [&self.spread, &self.failing]
                .iter()
                .flat_map(|it| &it.healthy)
                .all(|x| x.is_finite())
    }

    /// How far rounding may move the row of the failing token at this index.
    pub fn allowed(&self, index: usize) -> f64 {
        self.score.0[self.failing.tokens[index]].limit * length(self.failing.healthy.row(index))
    }

    /// The distance between the right and the recorded row of the failing token at this index.
    pub fn miss(&self, index: usize) -> f64 {
        length((&self.failing.healthy.row(index) - &self.failing.observed.row(index)).view())
    }

    /// How far a prediction for the failing token at this index may be from the recorded row.
    pub fn reach(&self, index: usize) -> f64 {
        let Sample { tokens, healthy, observed } = &self.failing;
        self.margin(tokens[index], healthy.row(index), observed.row(index))
    }

    /// The limits are those of the right row, and grow with a larger one.
    fn margin(&self, token: usize, right: ArrayView1<'_, f64>, other: ArrayView1<'_, f64>) -> f64 {
        let RowScore { error, limit } = self.score.0[token];
        let size = Some(length(other)).filter(|it| it.is_finite()).unwrap_or(0.0);
        (error / 1e3).min(SLACK * limit).max(limit) * size.max(length(right))
    }

    pub fn around(&self, token: usize) -> Range<usize> {
        token.saturating_sub(NEAR)..self.len().min(token + NEAR + 1)
    }

    pub fn judge(&self, tokens: &[usize], healthy: &Rows, predicted: Rows) -> Vec<RowScore> {
        let margin = |(row, &token)| self.margin(token, healthy.row(row), predicted.row(row));
        let allowed: Vec<_> = tokens.iter().enumerate().map(margin).collect();
        self.judge_within(tokens, predicted, &allowed)
    }

    /// Whether each row of a prediction is its token's recorded one.
    pub fn matches(&self, tokens: &[usize], predicted: Rows) -> Vec<bool> {
        let rows = self.judge(tokens, &(self.expected)(tokens), predicted);
        let before = tokens.iter().map(|&token| self.score.0[token].error);
        rows.iter().zip(before).map(|(row, error)| !row.fails() && row.error < error).collect()
    }

    /// Where the prediction overflows, the output must too; elsewhere it must be within the limit.
    pub fn judge_within(
        &self,
        tokens: &[usize],
        mut predicted: Rows,
        allowed: &[f64],
    ) -> Vec<RowScore> {
        let mut observed = rows_of(self.output, tokens);
        for index in 0..tokens.len() {
            let is_broken = |rows: &Rows| rows.row(index).iter().any(|value| !value.is_finite());
            if is_broken(&predicted) && is_broken(&observed) {
                predicted.row_mut(index).fill(0.0);
                observed.row_mut(index).fill(0.0);
            }
        }
        row_scores(&predicted, &observed, allowed)
    }

    /// The mean load of a prediction's rows, if it reproduces the examined tokens.
    pub fn load_of(&self, rows: &[RowScore]) -> Option<f64> {
        let before = self.failing.tokens.iter().map(|&token| self.score.0[token].error);
        let left: Vec<_> = rows.iter().zip(before).map(|(row, error)| row.error / error).collect();
        (!rows.iter().any(|row| row.fails()) && median(&left)? <= LEFT_OVER)
            .then(|| rows.iter().map(|row| row.load()).sum::<f64>() / rows.len() as f64)
    }

    /// Accepts what was inferred from the examined tokens, if it predicts their rows.
    pub fn confirm(&self, text: &str, freedom: Freedom, predicted: Rows) -> Option<Fit> {
        let Sample { tokens, healthy, .. } = &self.failing;
        let load = self.load_of(&self.judge(tokens, healthy, predicted))?;
        Some(self.of_failing_tokens(text, freedom, load))
    }

    /// Accepts an emulated rounding that leaves little of the error. A tie that was broken the other
    /// way keeps some rows over their limits.
    pub fn confirm_rounding(&self, text: &str, predicted: &Rows) -> Option<Fit> {
        let misses = gaps(&self.failing.observed, predicted).into_iter().enumerate();
        let left: Vec<_> = misses.map(|(index, gap)| gap.distance / self.miss(index)).collect();
        (median(&left)? < 0.1).then(|| self.of_failing_tokens(text, Freedom::Pattern, 0.0))
    }

    /// An explanation that holds for the examined tokens, and says which they are.
    pub fn of_failing_tokens(&self, text: &str, freedom: Freedom, load: f64) -> Fit {
        let (tokens, failing) = (&self.failing.tokens, self.score.failing_tokens().len());
        let scope = match tokens[..] {
            _ if tokens.len() < failing => {
                format!(", in the first {} failing tokens, from {} on", tokens.len(), tokens[0])
            }
            _ if failing == self.len() => String::new(),
            [only] => format!(", for token {only}"),
            _ if tokens[0] + failing == self.len() => format!(", from token {} on", tokens[0]),
            _ => format!(", for tokens {}", runs(tokens)),
        };
        Fit { text: format!("{text}{scope}"), freedom, is_partial: true, load }
    }
}

pub(super) fn length(row: ArrayView1<'_, f64>) -> f64 {
    row.dot(&row).sqrt()
}

/// The first and the worst failing tokens, and others spread over the sequence.
fn spread(score: &Score) -> Vec<usize> {
    let len = score.0.len();
    let mut tokens: Vec<_> = score
        .failing_tokens()
        .into_iter()
        .take(4)
        .chain([score.worst().0, 1.min(len - 1), len - 1])
        .chain((0..len).step_by(len.div_ceil(SPREAD)))
        .collect();
    tokens.sort_unstable();
    tokens.dedup();
    tokens
}
