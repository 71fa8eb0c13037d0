//! What an engine was seen to output, whether in a dump or in a server's answer.

use tokscope_trace::{Precision, Sequence};

use super::source::Query;

/// Log-probabilities that are closer than this may have been put in order by the softmax's rounding.
pub const OWN_TIE: f64 = 1e-3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    Logits,
    Logprobs,
}

/// One token's outputs, for the whole vocabulary or for a list of ids.
#[derive(Clone, Debug)]
pub struct Values {
    /// `None` for a whole row.
    pub ids: Option<Vec<u32>>,
    pub values: Vec<f32>,
}

impl Values {
    pub fn id(&self, index: usize) -> u32 {
        self.ids.as_ref().map_or(index as u32, |ids| ids[index])
    }

    pub fn of(&self, id: u32) -> Option<f32> {
        let index = match &self.ids {
            Some(ids) => ids.iter().position(|listed| *listed == id)?,
            None => id as usize,
        };
        self.values.get(index).copied()
    }

    /// The likeliest ids and their values, best first.
    pub fn top(&self, count: usize) -> Vec<(u32, f32)> {
        let best = largest(&self.values, count).into_iter();
        best.map(|index| (self.id(index), self.values[index])).collect()
    }

    /// By how much the best value is above that of `id`.
    pub fn lead_over(&self, id: u32) -> Option<f64> {
        Some(f64::from(self.top(1).first()?.1) - f64::from(self.of(id)?))
    }
}

/// The token that greedy decoding took next.
#[derive(Clone, Debug)]
pub struct Choice {
    pub token: u32,
    /// If only text was seen, the other tokens that the text could have gone on with.
    pub alternatives: Vec<u32>,
}

#[derive(Clone, Debug)]
pub struct Observation {
    /// The index of the last token that the engine had read.
    pub row: usize,
    pub values: Option<Values>,
    pub choice: Option<Choice>,
}

impl Observation {
    /// By how much the engine's own values prefer another token to its choice, if they do. Rounding
    /// in the model does not explain that.
    pub fn own_regret(&self) -> Option<f64> {
        let lead = self.values.as_ref()?.lead_over(self.choice.as_ref()?.token)?;
        (lead > OWN_TIE).then_some(lead)
    }
}

/// One sequence, and the outputs after some of its tokens.
#[derive(Clone, Debug)]
pub struct Run {
    /// Such as "chat 2", for a report on several runs.
    pub label: String,
    pub sequence: Sequence,
    /// In the order of their rows.
    pub observations: Vec<Observation>,
    pub scale: Scale,
    /// Whether a list leaves out only tokens that the engine ranks below all that it has.
    pub lists_are_whole: bool,
    /// The relative error of the type that the values were saved in.
    pub storage_unit: f64,
    /// The step between values that were printed with few decimals.
    pub resolution: f64,
}

impl Run {
    pub fn new(label: &str, sequence: Sequence, observations: Vec<Observation>) -> Self {
        Self {
            label: label.to_owned(),
            sequence,
            observations,
            scale: Scale::Logprobs,
            lists_are_whole: false,
            storage_unit: 0.0,
            resolution: 0.0,
        }
    }

    pub fn query(&self) -> Query {
        let rows = self.observations.iter().map(|it| it.row).collect();
        Query { sequence: self.sequence.clone(), rows }
    }
}

/// The indices of the largest values, largest first.
pub fn largest(values: &[f32], count: usize) -> Vec<usize> {
    let mut indices: Vec<_> = (0..values.len()).collect();
    let order = |a: &usize, b: &usize| values[*b].total_cmp(&values[*a]).then(a.cmp(b));
    if count < indices.len() {
        indices.select_nth_unstable_by(count, order);
        indices.truncate(count);
        indices.shrink_to_fit();
    }
    indices.sort_unstable_by(order);
    indices
}

pub fn log_sum_exp(logits: &[f32]) -> f64 {
    let peak = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    peak + logits.iter().map(|&logit| (f64::from(logit) - peak).exp()).sum::<f64>().ln()
}

/// 0 for no values.
pub fn root_mean_square(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) =
        values.into_iter().fold((0.0, 0usize), |(sum, count), it| (sum + it * it, count + 1));
    (sum / count.max(1) as f64).sqrt()
}

/// Whether a whole row's exponentials add up to 1.
pub fn is_normalised(values: &[f32], storage: Precision) -> bool {
    values.iter().all(|value| *value <= 0.0)
        && log_sum_exp(values).abs() < 1e-3 + 8.0 * storage.unit()
}
