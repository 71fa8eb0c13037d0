//! Quantizes activations to int8. The corrections are plain sums of the codes.

use std::arch::aarch64::*;

use bytemuck::{Zeroable, cast};

use crate::format::blocks::GROUP;
use crate::kernels::isa::Int8Group;

#[target_feature(enable = "neon")]
pub(super) fn quantize_activations(values: &[f32], out: &mut [Int8Group], stride: usize) {
    for (values, out) in values.as_chunks::<GROUP>().0.iter().zip(out.iter_mut().step_by(stride)) {
        let vectors: [float32x4_t; 8] = cast(*values);
        // Compared as integers, NaN is the largest magnitude, so it is passed on.
        let magnitudes = vectors.into_iter().map(|vector| cast(vabsq_f32(vector)));
        let amax = vmaxvq_u32(magnitudes.fold(vdupq_n_u32(0), |a, b| vmaxq_u32(a, b)));
        let (scale, inverse) = Int8Group::scale_and_inverse(cast(amax));
        let round = |index: usize| cast(vcvtnq_s32_f32(vmulq_n_f32(vectors[index], inverse)));
        let eight = |first: usize| cast(vuzp1q_s16(round(first), round(first + 1)));
        let codes = [vuzp1q_s8(eight(0), eight(2)), vuzp1q_s8(eight(4), eight(6))];
        let first = i32::from(vaddlvq_s8(codes[0]));
        let all = first + i32::from(vaddlvq_s8(codes[1]));
        let sum = scale * all as f32;
        *out = Int8Group {
            codes: cast(codes),
            scale,
            sum,
            correction: all,
            first_correction: first,
            ..Int8Group::zeroed()
        };
    }
}
