//! An array of any shape, read as one row for each token.

use tokscope_trace::dump::Dump;

pub struct Array {
    values: Vec<f32>,
    /// `None` if no axis is as long as the tokens. The rows are then those of the last axis.
    pub token_axis: Option<usize>,
    pub rows: usize,
    /// The size of all axes after the rows'.
    inner: usize,
}

impl Array {
    /// `None` for an array that is empty, or holds no numbers.
    pub fn read(dump: &Dump, name: &str, tokens: Option<usize>) -> Option<Self> {
        let whole = || Some(dump.integers(name)?.into_iter().map(|value| value as f32).collect());
        let values: Vec<f32> = dump.floats(name).or_else(whole).filter(|it| !it.is_empty())?;
        let shape = dump.shape(name)?;
        let token_axis = shape.iter().position(|&size| Some(size) == tokens);
        let (rows, inner) = match token_axis {
            Some(axis) => (shape[axis], shape[axis + 1..].iter().product()),
            None => {
                let width = shape.last().copied().unwrap_or(1);
                (values.len() / width, width)
            }
        };
        Some(Self { values, token_axis, rows, inner })
    }

    /// In `[heads, tokens, d]`, the heads lie side by side in a row, as they do in a trace.
    pub fn width(&self) -> usize {
        self.values.len() / self.rows
    }

    pub fn at(&self, row: usize, channel: usize) -> f32 {
        self.values[(channel / self.inner * self.rows + row) * self.inner + channel % self.inner]
    }

    pub fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        self.values.chunks(self.inner).skip(row).step_by(self.rows).flatten().copied()
    }

    pub fn row_noun(&self) -> &'static str {
        if self.token_axis.is_some() { "token" } else { "row" }
    }
}
