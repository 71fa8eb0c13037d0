//! Limits in units of the healthy spread, for a stated rate of false alarms.
//!
//! A healthy engine's errors are taken to be normal, and at most [`SLACK`] times the spread that
//! was measured. At worst all values of a row move together, so that the row has the tail of a
//! single normal variable.

/// The chance that a healthy engine fails. Four tests share it.
pub const FALSE_ALARM_RATE: f64 = 1e-3;
const RATE_OF_A_TEST: f64 = FALSE_ALARM_RATE / 4.0;

/// Covers engines that round in more places than the reference, and the error of the measurement.
const SLACK: f64 = 1.5;

/// The chance that a standard normal variable is further than `size` from 0.
fn tail(size: f64) -> f64 {
    libm::erfc(size / std::f64::consts::SQRT_2)
}

fn size_with_tail(chance: f64) -> f64 {
    let (mut low, mut high) = (0.0, 40.0);
    for _ in 0..50 {
        let middle = (low + high) / 2.0;
        *(if tail(middle) > chance { &mut low } else { &mut high }) = middle;
    }
    high
}

/// For each one of so many rows, by the union bound.
pub fn of_any_row(rows: usize) -> f64 {
    SLACK * size_with_tail(RATE_OF_A_TEST / rows.max(1) as f64)
}

/// For the median of independent rows, in one of so many groups. If each row exceeds a size with
/// the chance p, half of n rows do with a chance of at most (4p(1 - p))^(n/2).
pub fn of_median_row(rows: usize, groups: usize) -> f64 {
    let product = (RATE_OF_A_TEST / groups as f64).powf(2.0 / rows.max(1) as f64);
    let chance = (1.0 - (1.0 - product).sqrt()) / 2.0;
    // Below this size, a row of many independent values has the heavier tail.
    SLACK * size_with_tail(chance).max(1.25)
}

/// For the sum of the margins by which greedy choices lose, by Chernoff's bound. Each row lists
/// the margins by which its rivals trail the best token; a rival wins only if rounding closes that.
pub fn of_total_regret(margins: &[Vec<f64>]) -> f64 {
    let bound = |slope: f64| {
        let gain = |margin: &f64| {
            // The chance is 0 in f64 long before the exponential overflows.
            let size = (margin / SLACK).min(30.0);
            tail(size) / 2.0 * (slope * size).exp_m1()
        };
        let cumulant: f64 =
            margins.iter().map(|row| row.iter().map(gain).sum::<f64>().ln_1p()).sum();
        SLACK * (cumulant - RATE_OF_A_TEST.ln()) / slope
    };
    (1..=60).map(|step| bound(f64::from(step) / 10.0)).fold(f64::INFINITY, f64::min)
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_pcg::Pcg64;

    use super::*;
    use crate::statistics::median;

    fn normal(random: &mut Pcg64) -> f64 {
        let (radius, turn): (f64, f64) = (random.random(), random.random());
        (-2.0 * (1.0 - radius).ln()).sqrt() * (std::f64::consts::TAU * turn).cos()
    }

    #[test]
    fn sizes_are_those_of_the_normal_table() {
        assert!((size_with_tail(0.05) - 1.959964).abs() < 1e-6);
        assert!((size_with_tail(0.001) - 3.290527).abs() < 1e-6);
    }

    #[test]
    fn the_worst_healthy_engine_fails_no_more_often_than_is_stated_and_a_worse_one_does() {
        const ROWS: usize = 32;
        let margins: Vec<_> = (0..ROWS).map(|row| vec![row as f64 / 4.0]).collect();
        let limits = [of_any_row(ROWS), of_median_row(ROWS, 1), of_total_regret(&margins)];
        let mut random = Pcg64::seed_from_u64(1);
        let mut alarms = |spread: f64, trials: usize| {
            let fails = |_: &usize| {
                let errors = [(); ROWS].map(|()| spread * normal(&mut random));
                let lost = errors.iter().zip(&margins).filter(|(error, it)| **error > it[0]);
                let regret: f64 = lost.map(|(_, margin)| margin[0]).sum();
                let sizes = errors.map(f64::abs);
                sizes.iter().any(|size| *size > limits[0])
                    || median(&sizes).unwrap() > limits[1]
                    || regret > limits[2]
            };
            (0..trials).filter(fails).count() as f64 / trials as f64
        };
        assert!(alarms(SLACK, 40_000) <= FALSE_ALARM_RATE);
        assert!(alarms(4.0 * SLACK, 1000) > 0.99);
    }
}
