//! Weights that the engine converts to another type for its kernels. The conversion and the kernel
//! are judged apart, so that neither's limit has to cover the other's error.

use std::borrow::Cow;

use itertools::Itertools;
use rayon::prelude::*;
use tokscope_engine::{DType, Engine, Node, Tensor};

use crate::verdict::{Check, Failure};

/// The most that rounding to f16 changes a normal number, as a share of it.
const F16_UNIT: f32 = 1.0 / 2048.0;
/// The most that it changes a subnormal one.
const F16_FLOOR: f32 = 1.0 / (1 << 25) as f32;
/// IQ2's magnitudes 8, 25 and 43 become 7.9, 25.28 and 42.66.
const IQ2_SHARE: f32 = 0.1 / 8.0;

fn is_converted(engine: &Engine, node: &Node) -> bool {
    let has_stand_in = node.weights.iter().any(|matrix| matrix.stand_in().is_some());
    has_stand_in && node.op.is_matmul() && !engine.options().exact
}

/// The node with the weights that its kernel multiplies.
pub fn as_multiplied<'a>(engine: &Engine, node: &'a Node) -> Cow<'a, Node> {
    if !is_converted(engine, node) {
        return Cow::Borrowed(node);
    }
    let mut copy = node.clone();
    copy.weights = node.weights.iter().map(Tensor::as_multiplied).collect();
    Cow::Owned(copy)
}

/// Says what the kernels were judged on, if that is not the weights themselves.
pub fn note(engine: &Engine) -> Option<String> {
    let nodes = engine.model().graph().nodes().iter();
    let nodes = nodes.filter(|node| is_converted(engine, node));
    let describe = |matrix: &Tensor| {
        let to = matrix.stand_in().filter(|it| it.rounds_codes)?.dtype;
        Some(format!("{} to {to}", matrix.dtype()))
    };
    let kinds = nodes.flat_map(|node| &node.weights).filter_map(describe).unique().join(", ");
    (!kinds.is_empty()).then(|| {
        format!(
            "the fast path rounds weights ({kinds}); that rounding and the kernels are judged \
             apart, and the fast drift includes both"
        )
    })
}

/// Finds a weight that its conversion has moved further than rounding can.
pub fn check(stored: &Node, multiplied: &Node) -> Option<Failure> {
    let pairs = stored.weights.iter().zip(&multiplied.weights);
    pairs.filter(|(from, to)| from.dtype() != to.dtype()).find_map(|(from, to)| {
        let rounds_codes = from.stand_in().is_some_and(|it| it.rounds_codes);
        let buffers = || [(); 2].map(|()| vec![0.0; from.columns()]);
        let rows = (0..from.rows()).into_par_iter().map_init(buffers, |[expected, found], row| {
            from.read_row(row, expected);
            to.read_row(row, found);
            excess_in(to.dtype(), rounds_codes, expected, found).map(|excess| (row, excess))
        });
        let (row, Excess { column, error, limit }) = rows.find_map_first(|excess| excess)?;
        let detail = format!(
            "converting {} from {} to {} moved the weight in row {row}, column {column}",
            from.name(),
            from.dtype(),
            to.dtype()
        );
        let error = if error.is_finite() { error.into() } else { f64::MAX };
        Some(Failure {
            cause: Some("the conversion is wrong, or a scale is too large for f16".into()),
            check: Some(Check::Kernel),
            detail,
            ..Failure::new(&stored.name, 0, error, limit.into())
        })
    })
}

/// The error and its limit are shares of the largest weight among 32.
#[derive(Debug, PartialEq)]
struct Excess {
    column: usize,
    error: f32,
    limit: f32,
}

fn excess_in(to: DType, rounds_codes: bool, expected: &[f32], found: &[f32]) -> Option<Excess> {
    let (of_peak, of_weight) = match (rounds_codes, to) {
        (false, _) => (0.0, F16_UNIT),
        // The second unit is for the f32 arithmetic that chose the code.
        (true, DType::Q8_0) => (0.5 / 127.0 * (1.0 + 2.0 * F16_UNIT), F16_UNIT),
        (true, _) => (0.0, IQ2_SHARE + F16_UNIT),
    };
    // A weight is at most this many times its block's scale.
    let steps = (1 << (to.bits() - 1)) * if to.block_len() > 32 { 31 } else { 1 };
    let floor = F16_FLOOR * steps as f32;
    expected.chunks(32).zip(found.chunks(32)).enumerate().find_map(|(block, (expected, found))| {
        let peak = expected.iter().fold(0.0f32, |peak, it| peak.max(it.abs()));
        expected.iter().zip(found).enumerate().find_map(|(at, (expected, found))| {
            let error = (found - expected).abs();
            let limit = of_peak * peak + of_weight * expected.abs() + floor;
            // A weight that is not finite in the file is reported as that.
            let is_over = expected.is_finite() && (error > limit || error.is_nan());
            is_over.then(|| Excess {
                column: 32 * block + at,
                error: error / peak,
                limit: limit / peak,
            })
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_that_is_one_step_off_is_found() {
        let expected: Vec<_> = (0..64).map(|at| (127 - at % 32) as f32 / 128.0).collect();
        for (to, rounds_codes) in [(DType::Q8_0, true), (DType::Q8_0, false), (DType::Q6_K, true)] {
            assert_eq!(excess_in(to, rounds_codes, &expected, &expected), None);
            let step = if to == DType::Q6_K { 1.0 / 32.0 } else { 1.0 / 128.0 };
            for change in [step, f32::NAN] {
                let mut found = expected.clone();
                found[40] += change;
                assert_eq!(excess_in(to, rounds_codes, &expected, &found).unwrap().column, 40);
            }
        }
    }
}
