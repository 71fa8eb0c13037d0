//! What it means that two runs' tokens differ: a near-tie in greedy decoding, a fault, or other inputs.

use tokscope_trace::Sequence;

use crate::logprobs::Values;
use crate::statistics::median;
use crate::verdict::text::number;
use crate::verdict::{Failure, Report};

/// The likeliest tokens, whose logits show how far the runs differ where it matters.
const HEAD: usize = 8;
/// A margin that is so many times the runs' usual difference is no near-tie.
const SPREADS: f64 = 8.0;

/// The reference's and the candidate's outputs after a token, if both have them.
pub type RowsAt<'a> = &'a dyn Fn(usize) -> Option<[Values; 2]>;

pub struct Parting {
    /// How many tokens both runs start with.
    pub shared: usize,
    failure: Failure,
    /// If each run took the token that its own outputs prefer.
    margin: Option<Margin>,
}

struct Margin {
    /// The larger of the two runs' leads over the other's token, in nats.
    size: f64,
    limit: f64,
}

impl Parting {
    /// `None` if the tokens are the same. `limit` is the error in nats that rounding may cause.
    pub fn of(sequences: [&Sequence; 2], rows_at: RowsAt<'_>, limit: f64) -> Option<Self> {
        let mut failure = differing("tokens", sequences.map(|it| &it.tokens[..]))?;
        let shared = failure.token;
        let mut margin = None;
        if let [Some(&ours), Some(&theirs)] = sequences.map(|it| it.tokens.get(shared))
            && let Some([left, right]) = shared.checked_sub(1).and_then(rows_at)
        {
            let is_greedy =
                [left.lead_over(ours), right.lead_over(theirs)].map(|it| it == Some(0.0));
            if is_greedy == [true; 2] {
                let leads = [left.lead_over(theirs), right.lead_over(ours)];
                // A token that a list lacks trails all that it has, by an unknown margin.
                let size = leads.map(|lead| lead.unwrap_or(f64::MAX));
                let usual = usual_difference(shared, rows_at);
                let limit = (SPREADS * usual).clamp(limit / 4.0, limit);
                margin = Some(Margin { size: size[0].max(size[1]), limit });
            } else if let Some(cause) = &mut failure.cause {
                let side = if is_greedy[0] { "candidate" } else { "reference" };
                *cause += &format!(
                    "; that is no near-tie, since the {side}'s own outputs prefer another token there, so the prompts differ or it did not decode greedily"
                );
            }
        }
        Some(Self { shared, failure, margin })
    }

    /// Different inputs come before any hook.
    pub fn blame_inputs(&self, report: &mut Report) {
        if self.margin.is_none() {
            report.blame(self.failure.clone());
        }
    }

    /// Call it once the shared tokens are judged.
    pub fn conclude(self, report: &mut Report) {
        let Self { shared, failure, margin: Some(Margin { size, limit }) } = self else { return };
        let margin = match size {
            f64::MAX => "one run's token is not even in the other's list".to_owned(),
            _ => format!(
                "the margin between the two tokens is {} nats, and rounding explains {}",
                number(size),
                number(limit)
            ),
        };
        if report.passed() && size <= limit {
            report.notes.push(format!(
                "the runs part at token {shared} on a near-tie, which is no fault: {margin}"
            ));
            return report.leave_unchecked([format!(
                "after a near-tie the runs read different tokens, so only the first {shared} are compared; give both the same tokens to compare them all"
            )]);
        }
        let reason = match report.first_failure() {
            Some(first) => format!("the parting follows the fault at {}", first.hook),
            None => format!("the parting is a fault and no near-tie: {margin}"),
        };
        let cause = failure.cause.as_ref().map(|cause| format!("{cause}; {reason}"));
        report.blame(Failure { error: size, limit, cause, ..failure });
    }
}

/// `lists` are the reference's and the candidate's.
pub fn differing(what: &str, [ours, theirs]: [&[u32]; 2]) -> Option<Failure> {
    Failure::in_inputs(what, [("the reference", ours), ("the candidate", theirs)])
}

/// How far the runs typically differ on the margin between a row's best token and one of its rivals.
fn usual_difference(shared: usize, rows_at: RowsAt<'_>) -> f64 {
    let mut differences = Vec::new();
    for [ours, theirs] in (0..shared).filter_map(rows_at) {
        let moved = ours.top(HEAD).into_iter();
        let moved: Vec<_> = moved.filter_map(|(id, value)| Some(theirs.of(id)? - value)).collect();
        differences.extend(moved.iter().skip(1).map(|it| f64::from((it - moved[0]).abs())));
    }
    differences.retain(|difference| difference.is_finite());
    median(&differences).unwrap_or(0.0)
}
