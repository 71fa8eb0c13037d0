//! Each operation once more, in f64 and with none of the engine's kernels.
//!
//! It gives the limits, the expected values of the kernel check, and, with one setting changed,
//! the prediction of each hypothesis about a fault.

pub mod attention;
pub mod experts;
pub mod fp8;
mod int16_attention;
pub mod linear_attention;
mod operation;
pub mod pointwise;
pub mod projection;
pub mod recurrence;
pub mod rotation;
pub mod rounding;
pub mod run;
mod site;
pub mod sparse_attention;
pub mod streams;
pub mod tolerance;

use ndarray::{Array1, Array2, Axis};
use tokscope_engine::{Node, Tensor};
use tokscope_trace::table::Table;
use tokscope_trace::{Sequence, Trace};

use crate::verdict::score::{Gap, RowScore};
pub use operation::Operation;
pub use site::Site;

/// One row for each of some tokens.
pub type Rows = Array2<f64>;

pub fn rows_of(table: &Table, tokens: &[usize]) -> Rows {
    let (mut row, mut all) =
        (vec![0.0; table.width], Vec::with_capacity(tokens.len() * table.width));
    for &token in tokens {
        table.read(token, &mut row);
        all.extend(row.iter().copied().map(f64::from));
    }
    Rows::from_shape_vec((tokens.len(), table.width), all).expect("the length was computed")
}

/// All tokens, as many at a time as keeps memory small.
pub fn token_blocks(len: usize, width: usize) -> impl Iterator<Item = Vec<usize>> {
    let per_block = ((1 << 21) / width).clamp(8, 128);
    (0..len).step_by(per_block).map(move |first| (first..len).take(per_block).collect())
}

pub fn vector_of(tensor: &Tensor) -> Array1<f64> {
    tensor.to_vec().into_iter().map(f64::from).collect()
}

pub fn parameter(node: &Node, name: &str) -> Option<Array1<f64>> {
    Some(node.parameter(name)?.into_iter().map(f64::from).collect())
}

pub fn gaps(expected: &Rows, found: &Rows) -> Vec<Gap> {
    let (expected, found) = (expected.as_standard_layout(), found.as_standard_layout());
    let gap = |(expected, found): (ndarray::ArrayView1<f64>, ndarray::ArrayView1<f64>)| {
        Gap::between(
            expected.as_slice().expect("rows are contiguous"),
            found.as_slice().expect("rows are contiguous"),
        )
    };
    expected.rows().into_iter().zip(found.rows()).map(gap).collect()
}

pub fn row_scores(expected: &Rows, found: &Rows, allowed: &[f64]) -> Vec<RowScore> {
    gaps(expected, found)
        .into_iter()
        .zip(allowed)
        .map(|(gap, &allowed)| RowScore::new(gap, allowed))
        .collect()
}

/// Where an operation's inputs come from: a trace, and another for the hooks that it lacks.
#[derive(Clone, Copy)]
pub struct Values<'a> {
    pub trace: &'a Trace,
    pub fallback: &'a Trace,
}

impl<'a> Values<'a> {
    pub fn table(self, node: &Node) -> &'a Table {
        self.trace.table(&node.name).unwrap_or_else(|| &self.fallback[&node.name])
    }

    pub fn sequence(self) -> &'a Sequence {
        &self.trace.sequence
    }
}

/// What an operation reads.
#[derive(Clone, Copy)]
pub enum Inputs<'a> {
    Recorded(Values<'a>),
    /// The oracle's own output at each earlier node.
    Computed(&'a Sequence, &'a [Rows]),
}

impl<'a> From<Values<'a>> for Inputs<'a> {
    fn from(values: Values<'a>) -> Self {
        Self::Recorded(values)
    }
}

impl<'a> Inputs<'a> {
    pub fn sequence(self) -> &'a Sequence {
        match self {
            Self::Recorded(values) => values.sequence(),
            Self::Computed(sequence, _) => sequence,
        }
    }

    fn rows(self, node: &Node, tokens: &[usize]) -> Rows {
        match self {
            Self::Recorded(values) => rows_of(values.table(node), tokens),
            Self::Computed(_, outputs) => outputs[node.id.index()].select(Axis(0), tokens),
        }
    }
}
