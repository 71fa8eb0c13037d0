//! The scales that are tried for a sub-block, and rounding on them.
//!
//! A weight is `step × level − min`. The grids are kept side by side, so that the compiler tries
//! several in each instruction.

use std::array::from_fn;

use half::f16;
use tokscope_engine::internal::{CODEBOOK, Scales, Scheme, Unpacked};

/// Grids that are tried at once.
pub const LANES: usize = 16;
/// A value for each of them.
pub type Lanes = [f32; LANES];
/// How many times `LANES` grids a sub-block tries.
const ROUNDS: usize = 4;
/// Room above a block's largest scale, since compensation moves the weights before they are rounded.
const HEADROOM: f32 = 1.05;

/// Some grids that a block can store.
#[derive(Clone, Copy, Default)]
pub struct Grids {
    pub steps: Lanes,
    pub mins: Lanes,
}

/// The least and the greatest level.
fn level_range(scheme: Scheme) -> (f32, f32) {
    let (first, last) = if scheme.bits == 8 { (0x81, 0x7f) } else { (0, (1 << scheme.bits) - 1) };
    (scheme.level(first).into(), scheme.level(last).into())
}

/// The lowest and the highest weight. K formats cannot store a lowest above zero.
fn range(scheme: Scheme, weights: &[f32]) -> (f32, f32) {
    let start = if scheme.scales == Scales::Flat { weights[0] } else { 0.0 };
    weights.iter().fold((start, start), |(low, high), &it| (low.min(it), high.max(it)))
}

fn round(value: f32, low: f32, high: f32) -> f32 {
    // Adding 1.5 × 2²³ pushes the fraction out. These comparisons also take NaN to `low`.
    const SHIFT: f32 = 12_582_912.0;
    let value = if value > low { value } else { low };
    (if value < high { value } else { high }) + SHIFT - SHIFT
}

fn to_half(value: f32) -> [u8; 2] {
    f16::from_f32_const(value).to_le_bytes()
}

fn half_value(half: [u8; 2]) -> f32 {
    f16::from_le_bytes(half).to_f32_const()
}

/// A block with the scales that its sub-blocks' own are multiples of, and no codes yet.
pub fn start_block(scheme: Scheme, weights: &[f32]) -> Unpacked {
    let mut block = Unpacked::default();
    if scheme.scales != Scales::Flat {
        let (lowest, highest) = level_range(scheme);
        let (mut step, mut min) = (0.0f32, 0.0f32);
        for (low, high) in weights.chunks(scheme.sub_block_len()).map(|it| range(scheme, it)) {
            step = step.max(if scheme.has_min {
                (high - low) / highest
            } else {
                high.max(-low) / -lowest
            });
            min = min.max(-low);
        }
        let unit = HEADROOM / scheme.sub_scale_range().1;
        (block.scale, block.min_scale) = (to_half(step * unit), to_half(min * unit));
    }
    block
}

impl Grids {
    /// Grids around the one that just spans `weights`: finer ones that clip them, and coarser ones.
    pub fn around(scheme: Scheme, block: &Unpacked, weights: &[f32]) -> [Self; ROUNDS] {
        let (lowest, highest) = level_range(scheme);
        let (low, high) = range(scheme, weights);
        let (scale, min_scale) = (half_value(block.scale), half_value(block.min_scale));
        let (least, most) = scheme.sub_scale_range();
        let storable = |value: f32, unit: f32| match scheme.scales {
            Scales::Flat => half_value(to_half(value)),
            Scales::Per32 | Scales::Per16 => unit * round(value / unit, least, most),
        };
        let between = |from: f32, to: f32, index: usize, count: usize| {
            from + (to - from) * index as f32 / (count - 1) as f32
        };
        let grid = |index: usize| {
            const COUNT: usize = ROUNDS * LANES;
            const SIDE: usize = COUNT.isqrt();
            if scheme.has_min {
                // Each end is moved inwards by so many steps.
                let [up, down] =
                    [index / SIDE, index % SIDE].map(|it| between(-0.5, 0.9, it, SIDE));
                let step = (high - low) / (highest + up + down);
                return (storable(step, scale), storable(-(low + up * step), min_scale));
            }
            let peak = if high > -low { high } else { low };
            // The peak goes to either end of the levels, more often to the one that reaches further.
            let (end, index, count) = match index.checked_sub(COUNT * 5 / 8) {
                None => (lowest, index, COUNT * 5 / 8),
                Some(index) => (highest, index, COUNT * 3 / 8),
            };
            let last_step = if scheme.has_codebook { 20.0 } else { 1.0 };
            let level = between(0.88 * end, end + 1.3 * last_step * end.signum(), index, count);
            (storable(peak / level, scale), 0.0)
        };
        from_fn(|round| {
            let grids: [_; LANES] = from_fn(|lane| grid(round * LANES + lane));
            Self { steps: grids.map(|it| it.0), mins: grids.map(|it| it.1) }
        })
    }

    /// Makes one of the grids that of a sub-block.
    pub fn store(&self, lane: usize, scheme: Scheme, block: &mut Unpacked, sub_block: usize) {
        let (step, min) = (self.steps[lane], self.mins[lane]);
        if scheme.scales == Scales::Flat {
            (block.scale, block.min_scale) = (to_half(step), to_half(min));
        } else {
            block.sub_scales[sub_block] = (step / half_value(block.scale)).round() as i8;
            block.sub_mins[sub_block] = (min / half_value(block.min_scale)).round() as u8;
        }
    }
}

/// The levels that are nearest to values in steps.
#[inline(always)]
pub fn nearest_levels(scheme: Scheme, values: Lanes) -> Lanes {
    if !scheme.has_codebook {
        let (lowest, highest) = level_range(scheme);
        return values.map(|value| round(value, lowest, highest));
    }
    let mut levels = [f32::from(CODEBOOK[0]); LANES];
    for pair in CODEBOOK.windows(2) {
        let (below, above) = (f32::from(pair[0]), f32::from(pair[1]));
        for (level, value) in levels.iter_mut().zip(values) {
            *level += if value > (below + above) / 2.0 { above - below } else { 0.0 };
        }
    }
    levels
}

/// The code that stands for a level.
pub fn code_of(scheme: Scheme, level: f32) -> u8 {
    match scheme.has_codebook {
        true => CODEBOOK.iter().filter(|&&it| it < level as i8).count() as u8,
        false => (level as i8 + scheme.zero) as u8,
    }
}
