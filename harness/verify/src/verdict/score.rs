//! The error of each token's row at one hook, against each row's limit.

use serde::ser::SerializeStruct;

use super::Failure;
use crate::statistics::median;

/// The error of a row with NaN or infinity on either side. JSON has no infinity.
pub const NOT_FINITE: f64 = f64::MAX;

/// The L2 distance between two rows, and the length of the expected one.
#[derive(Clone, Copy, Debug)]
pub struct Gap {
    pub distance: f64,
    length: f64,
}

impl Gap {
    pub fn between<A: Copy + Into<f64>, B: Copy + Into<f64>>(expected: &[A], found: &[B]) -> Self {
        // Separate sums in each lane let the compiler use vectors.
        let (mut misses, mut squares) = ([0.0; 4], [0.0; 4]);
        let mut add = |expected: &[A], found: &[B]| {
            for (lane, (&expected, &found)) in expected.iter().zip(found).enumerate() {
                misses[lane] += (found.into() - expected.into()).powi(2);
                squares[lane] += expected.into().powi(2);
            }
        };
        let ((expected, expected_rest), (found, found_rest)) =
            (expected.as_chunks::<4>(), found.as_chunks::<4>());
        expected.iter().zip(found).for_each(|(expected, found)| add(expected, found));
        add(expected_rest, found_rest);
        Self {
            distance: misses.iter().sum::<f64>().sqrt(),
            length: squares.iter().sum::<f64>().sqrt(),
        }
    }

    /// An absolute distance as a share of the row. Against a row of zeros it stays absolute.
    pub fn share(self, distance: f64) -> f64 {
        if self.length > 0.0 { distance / self.length } else { distance }
    }

    pub fn error(self) -> f64 {
        Some(self.share(self.distance)).filter(|error| error.is_finite()).unwrap_or(NOT_FINITE)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RowScore {
    pub error: f64,
    pub limit: f64,
}

impl RowScore {
    /// A limit that could not be computed allows nothing.
    pub fn new(gap: Gap, allowed_distance: f64) -> Self {
        let limit = gap.share(allowed_distance);
        Self { error: gap.error(), limit: if limit.is_finite() { limit } else { 0.0 } }
    }

    pub fn fails(self) -> bool {
        self.error > self.limit
    }

    /// The error in units of the limit.
    pub fn load(self) -> f64 {
        if self.error == 0.0 { 0.0 } else { (self.error / self.limit).min(f64::MAX) }
    }
}

/// The relative error of each token's row at one hook, and each row's limit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Score(pub(crate) Vec<RowScore>);

impl Score {
    /// The token that comes closest to its limit, or goes furthest past it.
    pub fn token(&self) -> usize {
        self.worst().0
    }

    /// That token's error; `f64::MAX` if a value is not finite.
    pub fn error(&self) -> f64 {
        self.worst().1.error
    }

    /// That token's limit.
    pub fn limit(&self) -> f64 {
        self.worst().1.limit
    }

    /// One token's error and limit.
    #[doc(hidden)]
    pub fn of_token(&self, token: usize) -> Option<(f64, f64)> {
        self.0.get(token).map(|row| (row.error, row.limit))
    }

    pub(crate) fn worst(&self) -> (usize, RowScore) {
        let rows = self.0.iter().copied().enumerate().rev();
        rows.max_by(|a, b| a.1.load().total_cmp(&b.1.load())).expect("a trace has tokens")
    }

    /// The tokens that are over their limits.
    pub fn failing_tokens(&self) -> Vec<usize> {
        (0..self.0.len()).filter(|&token| self.0[token].fails()).collect()
    }

    pub(crate) fn fails(&self) -> bool {
        self.0.iter().any(|row| row.fails())
    }

    /// The largest error of any token.
    pub fn largest_error(&self) -> f64 {
        self.0.iter().map(|row| row.error).fold(0.0, f64::max)
    }

    /// A fault that touches every token is seen from this size on.
    pub fn smallest_limit(&self) -> f64 {
        self.0.iter().map(|row| row.limit).fold(f64::MAX, f64::min)
    }

    pub(crate) fn median_limit(&self) -> f64 {
        median(&self.0.iter().map(|row| row.limit).collect::<Vec<_>>()).expect("a trace has tokens")
    }

    pub(crate) fn failure(&self, hook: &str) -> Option<Failure> {
        let failing = self.failing_tokens();
        let token = *failing.first()?;
        let RowScore { error, limit } = self.0[token];
        let detail = match self.0.iter().position(|row| row.error == NOT_FINITE) {
            Some(token) => format!("token {token} is the first with a value that is not finite"),
            None => format!("{} of {} tokens are over their limit", failing.len(), self.0.len()),
        };
        Some(Failure { detail, ..Failure::new(hook, token, error, limit) })
    }
}

impl serde::Serialize for Score {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (token, worst) = self.worst();
        let mut fields = serializer.serialize_struct("Score", 5)?;
        fields.serialize_field("token", &token)?;
        fields.serialize_field("error", &worst.error)?;
        fields.serialize_field("limit", &worst.limit)?;
        fields.serialize_field("largest_error", &self.largest_error())?;
        fields.serialize_field("smallest_limit", &self.smallest_limit())?;
        fields.end()
    }
}
