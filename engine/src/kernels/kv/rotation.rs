//! A fixed random rotation that takes `n log n` steps: sign flips and Walsh-Hadamard transforms.

/// A head whose size is no power of two gets transforms of its two overlapping ends, this often.
const UNEVEN_ROUNDS: usize = 3;

pub(super) struct Rotation {
    /// The size of a transform.
    span: usize,
    steps: Vec<Step>,
}

/// Sign flips and one transform, of the channels from `start` on.
struct Step {
    start: usize,
    /// ±1 over the square root of the transform's size.
    signs: Vec<f32>,
}

impl Rotation {
    /// More `rounds` come closer to a uniformly random rotation.
    pub fn new(dim: usize, seed: u64, rounds: usize) -> Self {
        let span = 1 << dim.ilog2();
        let mut state = seed;
        let starts =
            if span == dim { vec![0; rounds] } else { [0, dim - span].repeat(UNEVEN_ROUNDS) };
        let size = (span as f32).sqrt().recip();
        let mut signs = || {
            (0..span).map(|_| if split_mix(&mut state) >> 63 == 0 { size } else { -size }).collect()
        };
        Self {
            span,
            steps: starts.into_iter().map(|start| Step { start, signs: signs() }).collect(),
        }
    }

    pub fn apply(&self, head: &mut [f32]) {
        for Step { start, signs } in &self.steps {
            let part = &mut head[*start..][..self.span];
            flip(part, signs);
            hadamard(part);
            if *start > 0 {
                // The next round's transforms then each get some of both ends.
                head.rotate_left(self.span / 2);
            }
        }
    }

    pub fn undo(&self, head: &mut [f32]) {
        for Step { start, signs } in self.steps.iter().rev() {
            if *start > 0 {
                head.rotate_right(self.span / 2);
            }
            let part = &mut head[*start..][..self.span];
            hadamard(part);
            flip(part, signs);
        }
    }
}

/// SplitMix64. The signs are part of the format, so they depend on no library's version.
fn split_mix(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

fn flip(values: &mut [f32], signs: &[f32]) {
    values.iter_mut().zip(signs).for_each(|(value, sign)| *value *= sign);
}

/// Unscaled, in Sylvester's order.
fn hadamard(values: &mut [f32]) {
    let mut half = 1;
    // The first stages have a fixed size, which lets the compiler use vectors for them too.
    if let (blocks @ [_, ..], _) = values.as_chunks_mut::<16>() {
        for block in blocks {
            for half in [1, 2, 4, 8] {
                stage(block, half);
            }
        }
        half = 16;
    }
    while half < values.len() {
        stage(values, half);
        half *= 2;
    }
}

#[inline(always)]
fn stage(values: &mut [f32], half: usize) {
    for pair in values.chunks_exact_mut(2 * half) {
        let (low, high) = pair.split_at_mut(half);
        low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
    }
}
