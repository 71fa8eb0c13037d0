//! What the judge needs from a reference.

use anyhow::Result;
use tokscope_trace::{Precision, Sequence};

/// A sequence to run from an empty cache.
#[derive(Clone, Debug)]
pub struct Query {
    pub sequence: Sequence,
    /// The tokens whose logits are wanted, by index, in rising order.
    pub rows: Vec<usize>,
}

/// Takes the index of a query, an index into its `rows`, and that row's `vocab_size` logits.
pub type Visit<'a> = &'a mut dyn FnMut(usize, usize, &[f32]);

/// A model that can give logits. Rows are handed over one by one, in any order.
pub trait LogitSource {
    fn vocab_size(&self) -> usize;

    /// The most tokens that the model was made for.
    fn context_length(&self) -> usize;

    /// Visits each row once, computed in f32 or better.
    fn exact(&mut self, queries: &[Query], visit: Visit<'_>) -> Result<()>;

    /// Visits each row once for each healthy run at `precision`. A source whose rounding is always
    /// the same may make one run in place of `runs`.
    fn healthy(
        &mut self,
        queries: &[Query],
        precision: Precision,
        runs: usize,
        visit: Visit<'_>,
    ) -> Result<()>;

    /// The coarsest arithmetic that servers commonly use for these weights.
    fn usual_precision(&self) -> Precision {
        Precision::BF16
    }

    /// The size of the sliding window, in tokens.
    fn window(&self) -> Option<usize> {
        None
    }

    /// Visits each row once, with errors as large as those of 4-bit weights. It only helps to name
    /// a cause, so a source may visit nothing.
    fn with_4_bit_weights(&mut self, _queries: &[Query], _visit: Visit<'_>) -> Result<()> {
        Ok(())
    }
}
