//! Rules in which the right keys are seen, but their scores become the wrong weights.

use itertools::iproduct;

use super::masks::BLOCKS;
use super::{Replay, Rule};
use crate::verifier::oracle::rounding::Rounding;

#[derive(Clone, Copy)]
pub(super) enum Softmax {
    Right,
    Unnormalised,
    Clamped {
        least: f64,
        most: f64,
    },
    /// In blocks with a running maximum. Says what is rescaled when that rises.
    Online {
        block: usize,
        rescales_output: bool,
        rescales_sum: bool,
    },
    /// Each block has its own maximum, and is merged in this way.
    Split {
        block: usize,
        merge: Merge,
    },
    /// The weighted values are added one by one, or by blocks, in this format.
    Narrow {
        rounding: Rounding,
        block: usize,
        rounds_terms: bool,
        divides_last: bool,
    },
    /// The exponentials are added one by one in this format.
    NarrowSum(Rounding),
    RoundedScores(Rounding),
    RoundedWeights(Rounding),
    /// exp of the scores as they are, in f16. Says whether the scores are in f16 too.
    HalfExp(bool),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Merge {
    WithoutMaxima,
    Mean,
    Sum,
}

pub(super) fn rules<'a>(replay: &'a Replay<'a>) -> Vec<Rule<'a>> {
    let rule = |text: String, softmax| Rule { softmax, ..Rule::new(text) };
    let mut all = vec![rule("the softmax is not divided by its sum".into(), Softmax::Unnormalised)];
    let blocks = BLOCKS.into_iter().chain([1, replay.edge.max(1)]).filter(|&it| it < replay.len());
    for block in blocks {
        for (rescales_output, rescales_sum, what) in [
            (false, false, "accumulator or its sum"),
            (false, true, "accumulator"),
            (true, false, "sum"),
        ] {
            let text = format!(
                "the online softmax does not rescale its {what} when the maximum rises, between blocks of {block} keys"
            );
            all.push(rule(text, Softmax::Online { block, rescales_output, rescales_sum }));
        }
        for (merge, how) in [
            (Merge::WithoutMaxima, "merged without rescaling them to one maximum"),
            (Merge::Mean, "averaged without rescaling them by their sums"),
            (Merge::Sum, "added without rescaling them by their sums"),
        ] {
            let text = format!("the softmax is split into blocks of {block} keys, which are {how}");
            all.push(rule(text, Softmax::Split { block, merge }));
        }
    }
    for most in
        [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0, 11.0, 15.0, 16.0, 20.0, 30.0, 50.0, 80.0, 88.0]
    {
        for (least, sign) in [(-most, "±"), (f64::MIN, "at most ")] {
            let text = format!("the attention scores saturate: they are clamped to {sign}{most}");
            all.push(rule(text, Softmax::Clamped { least, most }));
        }
    }
    let text = "the softmax's exp is rounded to f16, where it can overflow since the largest score is not subtracted";
    all.extend(
        [false, true].map(|rounds_scores| rule(text.into(), Softmax::HalfExp(rounds_scores))),
    );
    for rounding in [Rounding::F16, Rounding::BF16] {
        let text = format!("the accumulator of attention's weighted sum is rounded to {rounding}");
        for (block, rounds_terms, divides_last) in
            iproduct!([1, 4, 8, 16, 32], [false, true], [false, true])
        {
            all.push(rule(
                text.clone(),
                Softmax::Narrow { rounding, block, rounds_terms, divides_last },
            ));
        }
        let text = format!("the accumulator of the softmax's sum is rounded to {rounding}");
        all.push(rule(text, Softmax::NarrowSum(rounding)));
        all.push(rule(
            format!("the attention scores are rounded to {rounding}"),
            Softmax::RoundedScores(rounding),
        ));
        all.push(rule(
            format!("the softmax's weights are rounded to {rounding}"),
            Softmax::RoundedWeights(rounding),
        ));
    }
    all
}

impl Softmax {
    /// Whether a tie in its rounding, broken the other way, moves a few values by a whole step.
    pub fn is_narrow(self) -> bool {
        matches!(
            self,
            Self::Narrow { .. }
                | Self::NarrowSum(_)
                | Self::RoundedScores(_)
                | Self::RoundedWeights(_)
                | Self::HalfExp(_)
        )
    }

    /// `padding` slots have a score of zero and a value of zeros.
    pub fn apply(self, scores: &[f64], values: &[f64], padding: usize, out: &mut [f64]) {
        let weights = self.weights(scores, padding);
        let values = values.chunks(out.len());
        let Self::Narrow { rounding, block, rounds_terms, divides_last } = self else {
            for (weight, value) in weights.iter().zip(values) {
                out.iter_mut().zip(value).for_each(|(out, value)| *out += weight * value);
            }
            return;
        };
        let last_factor = if divides_last { largest(&weights) } else { 1.0 };
        let values: Vec<_> = values.collect();
        for (channel, out) in out.iter_mut().enumerate() {
            for (weights, values) in weights.chunks(block).zip(values.chunks(block)) {
                let terms =
                    weights.iter().zip(values).map(|(weight, value)| weight * value[channel]);
                let term = terms.sum::<f64>() / last_factor;
                *out =
                    rounding.value(*out + if rounds_terms { rounding.value(term) } else { term });
            }
            *out *= last_factor;
        }
    }

    fn weights(self, scores: &[f64], padding: usize) -> Vec<f64> {
        let peak = if padding > 0 { largest(scores).max(0.0) } else { largest(scores) };
        let powers = |scores: &[f64], peak: f64| -> Vec<f64> {
            scores.iter().map(|score| (score - peak).exp()).collect()
        };
        let (mut weights, mut sum) = (Vec::new(), 0.0);
        match self {
            Self::Right | Self::Narrow { .. } => {
                weights = powers(scores, peak);
                sum = weights.iter().sum();
                if padding > 0 {
                    sum += padding as f64 * (-peak).exp();
                }
            }
            Self::NarrowSum(rounding) => {
                weights = powers(scores, peak);
                sum = weights.iter().fold(0.0, |sum, power| rounding.value(sum + power));
            }
            Self::RoundedScores(rounding) => {
                let rounded: Vec<_> = scores.iter().map(|&score| rounding.value(score)).collect();
                return Self::Right.weights(&rounded, padding);
            }
            Self::RoundedWeights(rounding) => {
                let exact = Self::Right.weights(scores, padding);
                return exact.into_iter().map(|weight| rounding.value(weight)).collect();
            }
            Self::HalfExp(rounds_scores) => {
                let first = if rounds_scores { Rounding::F16 } else { Rounding::None };
                weights.extend(scores.iter().map(|&it| Rounding::F16.value(first.value(it).exp())));
                sum = weights.iter().sum();
            }
            Self::Unnormalised => return powers(scores, peak),
            Self::Clamped { least, most } => {
                let clamped: Vec<_> = scores.iter().map(|score| score.clamp(least, most)).collect();
                return Self::Right.weights(&clamped, padding);
            }
            Self::Online { block, rescales_output, rescales_sum } => {
                let mut so_far = f64::MIN;
                for scores in scores.chunks(block) {
                    so_far = so_far.max(largest(scores));
                    let against = |is_rescaled| if is_rescaled { peak } else { so_far };
                    weights.extend(powers(scores, against(rescales_output)));
                    sum += powers(scores, against(rescales_sum)).iter().sum::<f64>();
                }
            }
            Self::Split { block, merge } => {
                for scores in scores.chunks(block) {
                    weights.extend(match merge {
                        Merge::WithoutMaxima => powers(scores, largest(scores)),
                        Merge::Mean | Merge::Sum => Self::Right.weights(scores, 0),
                    });
                }
                sum = if merge == Merge::Sum { 1.0 } else { weights.iter().sum() };
            }
        }
        weights.iter().map(|weight| weight / sum).collect()
    }
}

fn largest(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::MIN, f64::max)
}
