//! What the page shows of a failing hook: its error by token and head, and the values that are off.

use std::collections::BTreeMap;

use itertools::Itertools;
use tokscope_trace::table::Table;

use super::Failure;
use super::attention_map::{AttentionMap, Heads};
use super::score::{Gap, NOT_FINITE, Score};

const MOST_COLUMNS: usize = 128;
const BANDS: usize = 16;
const CHANNELS_KEPT: usize = 8;

#[derive(Clone, Debug)]
pub struct ErrorMap {
    pub tokens: usize,
    pub width: usize,
    pub tokens_per_column: usize,
    /// A part is a head, or a band of channels where there are no heads.
    pub channels_per_part: usize,
    pub has_heads: bool,
    /// `[part][column]`: the part's share of the row's error, in units of the row's limit, for
    /// the column's worst token.
    pub loads: Vec<Vec<f64>>,
    /// For each token, the channels that are furthest off, in rising order.
    pub misses: BTreeMap<usize, Vec<Miss>>,
    pub attention: Option<AttentionMap>,
}

#[derive(Clone, Copy, Debug)]
pub struct Miss {
    pub channel: usize,
    pub expected: f32,
    pub found: f32,
}

impl Miss {
    fn size(&self) -> f32 {
        Some((self.found - self.expected).abs()).filter(|it| !it.is_nan()).unwrap_or(f32::INFINITY)
    }
}

impl ErrorMap {
    pub fn new(tokens: usize, width: usize, head_size: Option<usize>) -> Self {
        let tokens_per_column = tokens.div_ceil(MOST_COLUMNS);
        let channels_per_part = head_size.unwrap_or(width.div_ceil(BANDS));
        let columns = tokens.div_ceil(tokens_per_column);
        Self {
            tokens,
            width,
            tokens_per_column,
            channels_per_part,
            has_heads: head_size.is_some(),
            loads: vec![vec![0.0; columns]; width.div_ceil(channels_per_part)],
            misses: BTreeMap::new(),
            attention: None,
        }
    }

    pub fn add(&mut self, token: usize, expected: &[f32], found: &[f32], limit: f64) {
        let length = expected.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        let parts =
            expected.chunks(self.channels_per_part).zip(found.chunks(self.channels_per_part));
        for (loads, (expected, found)) in self.loads.iter_mut().zip(parts) {
            let distance = Gap::between(expected, found).distance;
            let load =
                if distance == 0.0 { 0.0 } else { (distance / (length * limit)).min(NOT_FINITE) };
            let worst = &mut loads[token / self.tokens_per_column];
            *worst = worst.max(load);
        }
        let pairs = expected.iter().zip(found).enumerate();
        let misses = pairs.map(|(channel, (&expected, &found))| Miss { channel, expected, found });
        let largest = misses.k_smallest_by(CHANNELS_KEPT, |a, b| {
            b.size().total_cmp(&a.size()).then(a.channel.cmp(&b.channel))
        });
        self.misses.insert(token, largest.sorted_by_key(|miss| miss.channel).collect());
    }

    fn worst_part(&self) -> usize {
        let total = |loads: &Vec<f64>| loads.iter().map(|load| load.min(1e30)).sum::<f64>();
        self.loads.iter().map(total).position_max_by(f64::total_cmp).unwrap_or(0)
    }
}

#[doc(hidden)]
impl Failure {
    /// What the page shows of it.
    pub fn error_map(&self) -> Option<&ErrorMap> {
        self.map.as_ref()
    }

    /// Adds the attention of the head that is furthest off, to a failure of attention whose rows
    /// are shown by head. The queries and keys are those after any rotation.
    pub fn show_attention(&mut self, queries_and_keys: [&Table; 2], score: &Score, heads: Heads) {
        if let Some(map) = self.map.as_mut().filter(|map| map.loads.len() == heads.heads) {
            let fails: Vec<_> = score.0.iter().map(|row| row.fails()).collect();
            map.attention = AttentionMap::new(queries_and_keys, heads, map.worst_part(), &fails);
        }
    }

    /// The same from the weights themselves: in each row, every head's weight for every token.
    pub(crate) fn show_weights(&mut self, weights: &Table, score: &Score) {
        let fails: Vec<_> = score.0.iter().map(|row| row.fails()).collect();
        let fits =
            |map: &&mut ErrorMap| map.has_heads && map.loads.len() * fails.len() == weights.width;
        if let Some(map) = self.map.as_mut().filter(fits) {
            let head = map.worst_part();
            map.attention = Some(AttentionMap::of_rows(head, &fails, |token| {
                let row = weights.row(token).into_iter().skip(head * fails.len()).take(fails.len());
                row.map(f64::from).enumerate().filter(|(_, weight)| *weight > 0.0).collect()
            }));
        }
    }
}
