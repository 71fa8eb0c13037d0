//! A few hundred values that stand for a whole array when it is compared with thousands.

use itertools::Itertools;
use rand::SeedableRng;
use rand_pcg::Pcg64;
use tokscope_trace::table::Table;

use crate::verdict::score::{Gap, NOT_FINITE};

/// Any larger error of a row says the same: that it is wrong.
const UNRELATED: f64 = 0.7;
const ROWS: usize = 8;
const COLUMNS: usize = 64;
/// Unrelated rows of `COLUMNS` values seldom have a larger cosine.
const CHANCE: f32 = 0.42;

/// Which values are looked at, in arrays of one width.
pub struct Grid {
    pub tokens: Vec<usize>,
    pub columns: Vec<usize>,
}

impl Grid {
    pub fn new(tokens: usize, width: usize) -> Self {
        let spread = (0..ROWS - 1).map(|index| index * (tokens - 1) / (ROWS - 2));
        let columns =
            rand::seq::index::sample(&mut Pcg64::seed_from_u64(0), width, COLUMNS.min(width));
        Self {
            tokens: spread.chain([1.min(tokens - 1)]).sorted().dedup().collect(),
            columns: columns.into_iter().sorted().collect(),
        }
    }

    pub fn probe(&self, table: &Table) -> Probe {
        Probe::of(self.tokens.iter().map(|&token| {
            let row = table.row(token);
            Some(self.columns.iter().map(|&column| row[column]).collect())
        }))
    }
}

/// Each row as a direction and a length. A row that the array lacks is `None`.
#[derive(Debug, PartialEq)]
pub struct Probe(Vec<Option<(Vec<f32>, f32)>>);

#[derive(Clone, Copy, Debug)]
pub struct Likeness {
    /// From 0 to 1. It is small if the rows are near, but also if some are equal, or all parallel.
    pub distance: f32,
    /// The same for the median row alone.
    pub typical: f32,
    /// The largest relative error of a row.
    pub worst: f32,
}

impl Likeness {
    pub const NONE: Self = Self { distance: 1.0, typical: 1.0, worst: 1.0 };
}

impl Probe {
    /// What is not finite counts as zero.
    pub fn of(rows: impl Iterator<Item = Option<Vec<f32>>>) -> Self {
        let normalised = |mut row: Vec<f32>| {
            row.iter_mut().filter(|value| !value.is_finite()).for_each(|value| *value = 0.0);
            let length = row.iter().map(|&it| f64::from(it).powi(2)).sum::<f64>().sqrt();
            row.iter_mut().for_each(|it| *it = (f64::from(*it) / length.max(1e-300)) as f32);
            (row, length as f32)
        };
        Self(rows.map(|row| row.map(normalised)).collect())
    }

    pub fn size(&self) -> f32 {
        self.0.iter().flatten().map(|(_, length)| length).sum()
    }

    /// `self` is the expected side.
    pub fn likeness(&self, found: &Self) -> Likeness {
        let pairs = self.0.iter().zip(&found.0).filter_map(|(a, b)| a.as_ref().zip(b.as_ref()));
        let pairs = pairs.filter(|((_, length), _)| *length > 0.0);
        if pairs.clone().all(|((a, _), (b, _))| dot(a, b).abs() < CHANCE) {
            return Likeness::NONE;
        }
        let (mut logs, mut worst) = (Vec::new(), 0.0f32);
        for ((a, a_length), (b, b_length)) in pairs {
            let apart = |factor: f32| {
                a.iter().zip(b).map(|(a, b)| (a - factor * b).powi(2)).sum::<f32>().sqrt()
            };
            let (error, sine) = (apart(b_length / a_length).min(1.0), apart(dot(a, b)));
            logs.push((error.max(1e-7) * sine.max(1e-7)).ln() / 2.0);
            worst = worst.max(error);
        }
        logs.sort_by(f32::total_cmp);
        let distance = (logs.iter().sum::<f32>() / logs.len() as f32).exp();
        Likeness { distance, typical: logs[logs.len() / 2].exp(), worst }
    }
}

/// The root mean square of all rows' relative errors. `found` may have the last rows only.
pub fn error_of(expected: &Table, found: &Table) -> f64 {
    let first = expected.rows() - found.rows();
    let squares = (0..found.rows()).map(|row| {
        let (expected, found) = (expected.row(first + row), found.row(row));
        let is_broken = |row: &[f32]| row.iter().any(|value| !value.is_finite());
        match Gap::between(&expected, &found).error() {
            NOT_FINITE if is_broken(&expected) && is_broken(&found) => 0.0,
            error => error.min(UNRELATED).powi(2),
        }
    });
    (squares.sum::<f64>() / found.rows() as f64).sqrt().max(1e-7)
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    ndarray::aview1(a).dot(&ndarray::aview1(b))
}
