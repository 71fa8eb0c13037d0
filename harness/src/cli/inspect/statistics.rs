//! What stands out in one array.

use itertools::Itertools;
use serde::Serialize;

use super::array::Array;

/// An outlier's root mean square is over so many times the median's.
pub const OUTLIER_RATIO: f64 = 6.0;
const MOST_OUTLIERS: usize = 16;

/// The figures are of the finite values, and `None` if there is none.
#[derive(Serialize)]
pub struct Statistics {
    pub min: Option<f32>,
    pub max: Option<f32>,
    pub mean: Option<f64>,
    pub std: Option<f64>,
    pub rms: Option<f64>,
    pub nan: usize,
    pub infinite: usize,
    pub first_non_finite: Option<Place>,
    pub zeros: usize,
    /// Those whose whole row is zero.
    pub zero_tokens: Vec<usize>,
    /// The largest first.
    pub outlier_channels: Vec<Outlier>,
    pub outlier_tokens: Vec<Outlier>,
}

#[derive(Serialize)]
pub struct Place {
    pub token: usize,
    pub channel: usize,
}

#[derive(Serialize)]
pub struct Outlier {
    pub index: usize,
    /// Its root mean square over the median's.
    pub ratio: f64,
}

impl Statistics {
    pub fn of(array: &Array) -> Self {
        let (mut by_token, mut by_channel) = (vec![0.0; array.rows], vec![0.0; array.width()]);
        let (mut min, mut max, mut sum) = (f32::INFINITY, f32::NEG_INFINITY, 0.0);
        let (mut nan, mut infinite, mut zeros) = (0, 0, 0);
        let mut first_non_finite = None;
        let mut zero_tokens = Vec::new();
        for (token, of_token) in by_token.iter_mut().enumerate() {
            let zeros_before = zeros;
            for (channel, value) in array.row(token).enumerate() {
                if !value.is_finite() {
                    *if value.is_nan() { &mut nan } else { &mut infinite } += 1;
                    first_non_finite.get_or_insert(Place { token, channel });
                    continue;
                }
                zeros += usize::from(value == 0.0);
                (min, max) = (min.min(value), max.max(value));
                let value = f64::from(value);
                sum += value;
                *of_token += value * value;
                by_channel[channel] += value * value;
            }
            if zeros - zeros_before == by_channel.len() {
                zero_tokens.push(token);
            }
        }
        let finite = (array.rows * array.width() - nan - infinite) as f64;
        let mean = (finite > 0.0).then(|| sum / finite);
        // A second pass, since the mean square less the squared mean cancels.
        let std = mean.map(|mean| {
            let values =
                (0..array.rows).flat_map(|token| array.row(token)).filter(|it| it.is_finite());
            (values.map(|value| (f64::from(value) - mean).powi(2)).sum::<f64>() / finite).sqrt()
        });
        Self {
            min: mean.map(|_| min),
            max: mean.map(|_| max),
            mean,
            std,
            rms: mean.map(|_| (by_token.iter().sum::<f64>() / finite).sqrt()),
            nan,
            infinite,
            first_non_finite,
            zeros,
            zero_tokens,
            outlier_channels: outliers(&by_channel),
            outlier_tokens: outliers(&by_token),
        }
    }

    pub fn largest_magnitude(&self) -> f32 {
        self.min.into_iter().chain(self.max).map(f32::abs).fold(0.0, f32::max)
    }
}

/// Zeros, as in padding or after a ReLU, do not count towards the median.
fn outliers(squares: &[f64]) -> Vec<Outlier> {
    let live: Vec<_> = squares.iter().copied().filter(|&sum| sum > 0.0).collect();
    let Some(median) = tokscope_verify::statistics::median(&live) else { return Vec::new() };
    let all = squares
        .iter()
        .enumerate()
        .map(|(index, sum)| Outlier { index, ratio: (sum / median).sqrt() });
    let standing_out = all.filter(|it| it.ratio > OUTLIER_RATIO);
    standing_out.sorted_by(|a, b| b.ratio.total_cmp(&a.ratio)).take(MOST_OUTLIERS).collect()
}
