//! Rounding on GPUs that cannot be emulated from a hook's inputs, but only allowed for.

use tokscope_engine::internal::Op;
use tokscope_trace::{Precision, Trace};

use super::oracle::rounding::peak;
use super::oracle::tolerance::Tolerance;
use super::oracle::{Rows, Site, fp8, row_scores, rows_of};
use crate::verdict::score::Score;

/// Allows for a matmul's input that was recorded after its quantization to FP8.
pub fn accept_quantized(
    site: &Site<'_>,
    trace: &Trace,
    tolerance: Tolerance,
    expected: &mut Rows,
    found: &Rows,
) {
    let mut matmuls = site.graph().nodes().iter().filter(|node| node.op.is_matmul());
    if matmuls.any(|node| node.inputs[0] == site.node.id) {
        let peaks =
            site.token_blocks().map(|tokens| peak(&rows_of(&trace[&site.node.name], &tokens)));
        fp8::accept_quantized(expected, found, peaks.fold(0.0, f32::max), tolerance.unit);
    }
}

/// A precision, other than the declared one, under which this failing hook would pass.
pub fn coarser_precision(
    site: &Site<'_>,
    trace: &Trace,
    declared: Precision,
    score: &Score,
) -> Option<Precision> {
    let (op, stored) = (&site.node.op, trace.storage());
    let is_attention = matches!(op, Op::Attention(_));
    let passes = |precision: Precision| {
        // FP8 counts only where quantization, not bf16's wider limits, is what lets the hook pass.
        let tolerance =
            Tolerance::new(if precision == Precision::Fp8 { declared } else { precision }, stored);
        [vec![score.worst().0]].into_iter().chain(site.token_blocks()).all(|tokens| {
            let (mut expected, found) =
                (site.evaluate(&tokens), rows_of(&trace[&site.node.name], &tokens));
            let allowed = site.allowance(tolerance, &tokens, &expected);
            if precision == Precision::Fp8 {
                accept_quantized(site, trace, tolerance, &mut expected, &found);
            }
            !row_scores(&expected, &found, &allowed).iter().any(|row| row.fails())
        })
    };
    let in_sums = match declared {
        Precision::F32 | Precision::F64 if is_attention => Some(Precision::Tf32),
        Precision::F16 if is_attention || op.is_matmul() => Some(Precision::F16Accumulate),
        _ => None,
    };
    let quantized = (declared != Precision::Fp8 && !op.is_choice()).then_some(Precision::Fp8);
    in_sums.into_iter().chain(quantized).find(|&precision| passes(precision))
}
