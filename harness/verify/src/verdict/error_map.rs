//! One hook's error by token and by head, or by band of channels where there are no heads.

use super::score::NOT_FINITE;

const MOST_COLUMNS: usize = 128;
const BANDS: usize = 16;

#[derive(Clone, Debug)]
pub struct ErrorMap {
    pub tokens: usize,
    pub tokens_per_column: usize,
    pub channels_per_part: usize,
    pub has_heads: bool,
    /// `[part][column]`: the part's share of the row's error, in units of the row's limit, for
    /// the column's worst token.
    pub loads: Vec<Vec<f64>>,
}

impl ErrorMap {
    pub fn new(tokens: usize, width: usize, head_size: Option<usize>) -> Self {
        let (tokens_per_column, channels_per_part) =
            (tokens.div_ceil(MOST_COLUMNS), head_size.unwrap_or(width.div_ceil(BANDS)));
        let loads =
            vec![vec![0.0; tokens.div_ceil(tokens_per_column)]; width.div_ceil(channels_per_part)];
        Self { tokens, tokens_per_column, channels_per_part, has_heads: head_size.is_some(), loads }
    }

    pub fn add(&mut self, token: usize, expected: &[f32], found: &[f32], limit: f64) {
        let length = expected.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        let parts =
            expected.chunks(self.channels_per_part).zip(found.chunks(self.channels_per_part));
        for (loads, (expected, found)) in self.loads.iter_mut().zip(parts) {
            let distance = super::score::Gap::between(expected, found).distance;
            let load =
                if distance == 0.0 { 0.0 } else { (distance / (length * limit)).min(NOT_FINITE) };
            let worst = &mut loads[token / self.tokens_per_column];
            *worst = worst.max(load);
        }
    }
}
