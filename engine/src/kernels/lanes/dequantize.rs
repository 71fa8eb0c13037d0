//! Dequantizes compressed keys and values, a page of one head at a time, into the level-1 cache.

use super::Lanes;
use crate::kernels::isa::KvDequantization;
use crate::kernels::kv::PAGE_TOKENS;
use crate::kernels::scalar::dequantize_kv_from;

/// Columns that stay in registers while their rows go by, in vectors.
const BAND: usize = 4;

#[inline(always)]
pub fn dequantize_kv<L: Lanes>(lanes: L, mut job: KvDequantization<'_>) {
    let mut scales = [0.0; PAGE_TOKENS];
    for (halves, out) in job.scales.chunks_exact(L::COUNT).zip(scales.chunks_exact_mut(L::COUNT)) {
        // SAFETY: the chunk holds `COUNT` values.
        lanes.store(unsafe { lanes.load_f16(halves.as_ptr()) }, out);
    }
    let done = match job.bits {
        1 => whole_vectors::<L, 1>(lanes, &mut job, &scales),
        2 => whole_vectors::<L, 2>(lanes, &mut job, &scales),
        3 => whole_vectors::<L, 3>(lanes, &mut job, &scales),
        4 => whole_vectors::<L, 4>(lanes, &mut job, &scales),
        _ => whole_vectors::<L, 8>(lanes, &mut job, &scales),
    };
    if done < job.out.columns() {
        dequantize_kv_from(done, &mut job);
    }
}

/// Returns the number of columns done.
#[inline(always)]
fn whole_vectors<L: Lanes, const BITS: usize>(
    lanes: L,
    job: &mut KvDequantization<'_>,
    scales: &[f32],
) -> usize {
    let mut column = 0;
    bands::<L, BITS, BAND>(lanes, job, scales, &mut column);
    bands::<L, BITS, 2>(lanes, job, scales, &mut column);
    bands::<L, BITS, 1>(lanes, job, scales, &mut column);
    column
}

#[inline(always)]
fn bands<L: Lanes, const BITS: usize, const VECTORS: usize>(
    lanes: L,
    job: &mut KvDequantization<'_>,
    scales: &[f32],
    column: &mut usize,
) {
    let KvDequantization { scales_rows, first_row, .. } = *job;
    let (words, levels): (&[f32], _) = (bytemuck::cast_slice(job.words), *job.levels);
    let (out, width) = (&mut job.out, VECTORS * L::COUNT);
    let (rows, columns) = (out.rows(), out.columns());
    while *column + width <= columns {
        let (start, mut factors) = (*column, [lanes.zero(); VECTORS]);
        if !scales_rows {
            factors = load(lanes, &scales[start..]);
        }
        for index in 0..rows {
            let bit = (first_row + index) * BITS;
            let (at, shift) = (bit / 32 * columns + start, (bit % 32) as u32);
            let mut codes: [_; VECTORS] = load(lanes, &words[at..]);
            for codes in &mut codes {
                *codes = lanes.bits_down(*codes, shift);
            }
            if BITS == 3 && shift > 29 {
                for (codes, high) in
                    codes.iter_mut().zip(load::<L, VECTORS>(lanes, &words[at + columns..]))
                {
                    *codes = lanes.join_bits(*codes, high, 32 - shift);
                }
            }
            if scales_rows {
                factors = [lanes.splat(scales[first_row + index]); VECTORS];
            }
            let out = &mut out.row(index)[start..][..width];
            for vector in 0..VECTORS {
                let level = match BITS {
                    8 => lanes.low_byte(codes[vector]),
                    _ => lanes.look_up::<BITS>(codes[vector], levels),
                };
                lanes.store(lanes.mul(level, factors[vector]), &mut out[vector * L::COUNT..]);
            }
        }
        *column += width;
    }
}

#[inline(always)]
fn load<L: Lanes, const VECTORS: usize>(lanes: L, values: &[f32]) -> [L::Vector; VECTORS] {
    let (values, mut vectors) = (&values[..VECTORS * L::COUNT], [lanes.zero(); VECTORS]);
    for (index, vector) in vectors.iter_mut().enumerate() {
        *vector = lanes.load(&values[index * L::COUNT..]);
    }
    vectors
}
