//! Loops that do nothing but read memory, or multiply and add, as fast as the CPU can.

use std::hint::black_box;

use super::Lanes;
use crate::kernels::prefetch::{LINE_BYTES, prefetch};

/// Reads every cache line of `bytes`, as several interleaved streams: one alone leaves some CPUs'
/// prefetchers idle.
#[inline(always)]
pub fn read_through(bytes: &[u8]) -> f32 {
    const STREAMS: usize = 4;
    const AHEAD: usize = 1024;
    let lines = bytes.as_chunks::<LINE_BYTES>().0;
    let stream_len = lines.len() / STREAMS;
    let mut sum = 0;
    for step in 0..stream_len {
        for stream in 0..STREAMS {
            let line = &lines[stream * stream_len + step];
            prefetch(line.as_ptr().wrapping_add(AHEAD));
            sum ^= line[0];
        }
    }
    f32::from(sum)
}

/// Returns the number of multiply-adds done.
#[inline(always)]
pub fn spin<L: Lanes>(lanes: L, rounds: usize) -> usize {
    const CHAINS: usize = 12;
    let (factor, mut sums) = black_box((lanes.splat(0.5), [lanes.splat(1.0); CHAINS]));
    for _ in 0..rounds {
        for sum in &mut sums {
            *sum = lanes.mul_add(factor, factor, *sum);
        }
    }
    black_box(sums);
    rounds * CHAINS * L::COUNT
}
