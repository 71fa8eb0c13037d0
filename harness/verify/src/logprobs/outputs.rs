//! A dump's outputs: logits or log-probabilities, whole or as top-k lists.

use anyhow::{Result, ensure};
use tokscope_trace::{Precision, Sequence};

use super::observed::{Scale, Values, is_normalised, log_sum_exp};
use crate::reference::check_ids;

const MOST_PADDING: usize = 1024;

/// The outputs after some of a sequence's tokens.
#[derive(Clone, Debug)]
pub struct Outputs {
    pub name: String,
    /// The array that the values come from.
    pub(crate) tensor: String,
    pub sequence: Sequence,
    /// The text that the dump says it was made from.
    pub prompt: Option<String>,
    pub precision: Precision,
    pub(crate) storage: Precision,
    pub(crate) scale: Scale,
    /// Each with the index of its token, in rising order.
    pub(crate) rows: Vec<(usize, Values)>,
    /// Whether the rows are only taken to be the last ones.
    pub(crate) rows_are_implied: bool,
}

impl Outputs {
    pub(crate) fn row(&self, token: usize) -> Option<&Values> {
        let index = self.rows.binary_search_by_key(&token, |(row, _)| *row).ok()?;
        Some(&self.rows[index].1)
    }

    /// `None` for lists.
    pub(crate) fn width(&self) -> Option<usize> {
        self.rows.first().filter(|(_, row)| row.ids.is_none()).map(|(_, row)| row.values.len())
    }

    /// Cuts padding from whole rows, and checks that ids are a model's of that size.
    pub(crate) fn fit_to(&mut self, vocab_size: usize) -> Result<()> {
        let listed = self.rows.iter().filter_map(|(_, row)| row.ids.as_ref()).flatten();
        check_ids(&self.name, self.sequence.tokens.iter().chain(listed), vocab_size)?;
        let Some(width) = self.width().filter(|width| *width != vocab_size) else { return Ok(()) };
        let is_flat = |(_, row): &(usize, Values)| {
            row.values[vocab_size..].iter().all(|value| *value == row.values[vocab_size])
        };
        let is_padding = match width > vocab_size {
            true => width.is_multiple_of(8) || self.rows.iter().all(is_flat),
            false => vocab_size.is_multiple_of(8) && width >= vocab_size - vocab_size / 8,
        };
        ensure!(
            is_padding && width.abs_diff(vocab_size) <= MOST_PADDING,
            "{}: {} is {width} wide, expected {vocab_size}, give or take padding; use a dump of this model",
            self.name,
            self.tensor
        );
        for (_, Values { values, .. }) in self.rows.iter_mut().filter(|_| width > vocab_size) {
            let is_shared = self.scale == Scale::Logprobs && is_normalised(values, self.storage);
            let whole = log_sum_exp(values);
            values.truncate(vocab_size);
            // The padding had a share of the probability.
            let shift = if is_shared { whole - log_sum_exp(values) } else { 0.0 };
            values.iter_mut().for_each(|value| *value += shift as f32);
        }
        Ok(())
    }
}
