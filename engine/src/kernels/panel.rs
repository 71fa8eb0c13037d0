//! The layout that the integer kernels read: sixteen rows side by side, one per vector lane.
//!
//! A *panel* is sixteen rows of a matrix. It is a sequence of blocks, each a header of scales and
//! then its *groups* of 32 columns. A group is the rows' sub-block scales, if the format has them,
//! and then the codes of eight *steps*. Step `s` is 64 bytes: for each row, its codes for columns
//! `4s..4s + 4`. Codes shorter than a byte are cut into *planes* of 4, 2 and 1 bits, low bits
//! first, and a plane packs consecutive steps into each byte, again low bits first.
//!
//! A lane sums its own row in column order whatever the number of tokens, which makes decode and
//! prefill agree to the bit.

use std::array::from_fn;
use std::borrow::Cow;

use tokscope_base::bytes::Bytes;

use crate::format::blocks::{Block, DType, GROUP, Scales, Scheme, Unpacked, with_block};
use crate::format::tensor::Tensor;

/// Part of the name of cached panel files. Change it with the layout. Packed models store the
/// quantized panels of version 1, and must stay readable.
pub(crate) const LAYOUT_VERSION: u32 = 1;

pub(crate) const PANEL_ROWS: usize = 16;
pub(crate) const STEPS: usize = 8;
pub(crate) const STEP_BYTES: usize = 4 * PANEL_ROWS;
/// One f16 a row.
pub(crate) const SCALES_BYTES: usize = 2 * PANEL_ROWS;

/// Some bits of every code in a group.
#[derive(Clone, Copy)]
pub(crate) struct Plane {
    pub width: usize,
    /// Position of these bits in the code. The planes before take as many times 64 bytes.
    pub low_bit: usize,
}

impl Plane {
    /// Where a step's bits lie among the group's codes: a byte offset and a shift.
    #[inline(always)]
    pub const fn place(self, step: usize) -> (usize, usize) {
        let bit = step * self.width;
        ((self.low_bit + bit / 8) * STEP_BYTES, bit % 8)
    }

    pub const fn mask(self) -> u8 {
        u8::MAX >> (8 - self.width)
    }
}

impl Scheme {
    /// The planes of a code: no format has more than two.
    #[inline(always)]
    pub(crate) const fn planes(self) -> (Plane, Option<Plane>) {
        let low = Plane { width: 1 << self.bits.ilog2(), low_bit: 0 };
        let high = Plane { width: self.bits - low.width, low_bit: low.width };
        (low, if high.width > 0 { Some(high) } else { None })
    }

    #[inline(always)]
    fn for_each_plane(self, mut visit: impl FnMut(Plane)) {
        let (low, high) = self.planes();
        visit(low);
        if let Some(high) = high {
            visit(high);
        }
    }

    /// The scales, then the minimums' scales if there are any.
    pub(crate) const fn header_bytes(self) -> usize {
        if self.has_min { 2 * SCALES_BYTES } else { SCALES_BYTES }
    }

    /// For each row, a sub-block's scale and perhaps its minimum, or the scales of two sub-blocks,
    /// which have any minimums in their high nibbles. All rows' first bytes come before their
    /// second ones.
    pub(crate) const fn sub_scale_bytes(self) -> usize {
        match self.scales {
            Scales::Flat => 0,
            Scales::Per32 if !self.has_min => PANEL_ROWS,
            Scales::Per32 | Scales::Per16 => 2 * PANEL_ROWS,
        }
    }

    pub(crate) const fn group_bytes(self) -> usize {
        self.sub_scale_bytes() + self.bits * STEP_BYTES
    }

    pub(crate) const fn groups_per_block(self) -> usize {
        self.len() / GROUP
    }

    pub(crate) const fn panel_block_bytes(self) -> usize {
        self.header_bytes() + self.groups_per_block() * self.group_bytes()
    }

    pub(crate) const fn panel_bytes(self, columns: usize) -> usize {
        columns / self.len() * self.panel_block_bytes()
    }
}

/// Lays up to sixteen stored rows out as one panel. Missing rows read as zero.
pub(crate) fn pack<B: Block>(rows: impl Iterator<Item = impl AsRef<[u8]>>, panel: &mut [u8]) {
    panel.fill(0);
    let mut unpacked = Unpacked::default();
    for (lane, row) in rows.enumerate() {
        let blocks: &[B] = bytemuck::cast_slice(row.as_ref());
        for (block, out) in blocks.iter().zip(panel.chunks_exact_mut(B::SCHEME.panel_block_bytes()))
        {
            block.unpack(&mut unpacked);
            write_lane(B::SCHEME, &unpacked, lane, out);
        }
    }
}

#[inline(always)]
fn write_lane(scheme: Scheme, from: &Unpacked, lane: usize, block: &mut [u8]) {
    let (header, groups) = block.split_at_mut(scheme.header_bytes());
    for (scales, half) in header.chunks_exact_mut(SCALES_BYTES).zip([from.scale, from.min_scale]) {
        scales[2 * lane..][..2].copy_from_slice(&half);
    }
    for (index, group) in groups.chunks_exact_mut(scheme.group_bytes()).enumerate() {
        let (sub_scales, codes) = group.split_at_mut(scheme.sub_scale_bytes());
        match scheme.scales {
            Scales::Flat => {}
            Scales::Per32 => {
                sub_scales[lane] = from.sub_scales[index] as u8;
                if scheme.has_min {
                    sub_scales[PANEL_ROWS + lane] = from.sub_mins[index];
                }
            }
            Scales::Per16 => {
                for (sub_block, at) in (2 * index..).zip([lane, PANEL_ROWS + lane]) {
                    let min = if scheme.has_min { from.sub_mins[sub_block] << 4 } else { 0 };
                    sub_scales[at] = from.sub_scales[sub_block] as u8 | min;
                }
            }
        }
        let steps = &from.codes.as_chunks::<4>().0[index * STEPS..][..STEPS];
        let words = codes.as_chunks_mut::<4>().0;
        scheme.for_each_plane(|plane| {
            let mask = u32::from_le_bytes([plane.mask(); 4]);
            for (step, four) in steps.iter().enumerate() {
                let (offset, shift) = plane.place(step);
                let bits = (u32::from_le_bytes(*four) >> plane.low_bit & mask) << shift;
                let word = &mut words[offset / 4 + lane];
                *word = (u32::from_le_bytes(*word) | bits).to_le_bytes();
            }
        });
    }
}

/// Reads one row of one block of a panel back.
#[inline(always)]
pub(crate) fn read_lane(scheme: Scheme, block: &[u8], lane: usize, into: &mut Unpacked) {
    let (header, groups) = block.split_at(scheme.header_bytes());
    let halves = [&mut into.scale, &mut into.min_scale];
    for (scales, half) in header.chunks_exact(SCALES_BYTES).zip(halves) {
        *half = from_fn(|byte| scales[2 * lane + byte]);
    }
    for (index, group) in groups.chunks_exact(scheme.group_bytes()).enumerate() {
        let (sub_scales, codes) = group.split_at(scheme.sub_scale_bytes());
        match scheme.scales {
            Scales::Flat => {}
            Scales::Per32 => {
                into.sub_scales[index] = sub_scales[lane] as i8;
                if scheme.has_min {
                    into.sub_mins[index] = sub_scales[PANEL_ROWS + lane];
                }
            }
            Scales::Per16 => {
                for (sub_block, byte) in
                    (2 * index..).zip([sub_scales[lane], sub_scales[PANEL_ROWS + lane]])
                {
                    into.sub_scales[sub_block] =
                        if scheme.has_min { byte & 15 } else { byte } as i8;
                    into.sub_mins[sub_block] = byte >> 4;
                }
            }
        }
        let words = codes.as_chunks::<4>().0;
        let steps = &mut into.codes.as_chunks_mut::<4>().0[index * STEPS..][..STEPS];
        for (step, four) in steps.iter_mut().enumerate() {
            let mut code = 0;
            scheme.for_each_plane(|plane| {
                let (offset, shift) = plane.place(step);
                let mask = u32::from_le_bytes([plane.mask(); 4]);
                let word = u32::from_le_bytes(words[offset / 4 + lane]);
                code |= (word >> shift & mask) << plane.low_bit;
            });
            *four = code.to_le_bytes();
        }
    }
}

/// Dequantizes one row of a panel.
pub(crate) fn decode_lane<B: Block>(panel: &[u8], lane: usize, values: &mut [f32]) {
    let mut unpacked = Unpacked::default();
    let blocks = panel.chunks_exact(B::SCHEME.panel_block_bytes());
    for (block, values) in blocks.zip(values.chunks_exact_mut(B::SCHEME.len())) {
        read_lane(B::SCHEME, block, lane, &mut unpacked);
        unpacked.weights(B::SCHEME, values);
    }
}

impl Tensor {
    /// The type that its panels hold.
    pub(crate) fn panel_dtype(&self) -> DType {
        self.stand_in().map_or(self.dtype(), |stand_in| stand_in.dtype)
    }

    /// The weights that the fast path multiplies. They differ only where a stand-in rounds.
    #[doc(hidden)]
    pub fn as_multiplied(&self) -> Self {
        let Some(stand_in) = self.stand_in() else { return self.clone() };
        let matrix = Self::without_rows(self.name(), stand_in.dtype, self.rows(), self.columns());
        matrix.attach_panels(self.panels.get().cloned().unwrap_or_else(|| {
            let mut panels = vec![0; self.panel_count() * self.panel_bytes()];
            self.pack_panels(0, &mut panels);
            Bytes::aligned(panels)
        }));
        matrix
    }

    /// Bytes in one panel; 0 for a type without integer kernels.
    pub(crate) fn panel_bytes(&self) -> usize {
        self.panel_dtype().scheme().map_or(0, |scheme| scheme.panel_bytes(self.columns()))
    }

    pub(crate) fn panel_count(&self) -> usize {
        self.rows().div_ceil(PANEL_ROWS)
    }

    /// Fills `out` with panels, starting at panel `first`.
    pub(crate) fn pack_panels(&self, first: usize, out: &mut [u8]) {
        for (index, out) in (first..).zip(out.chunks_exact_mut(self.panel_bytes())) {
            let rows = (index * PANEL_ROWS..self.rows()).take(PANEL_ROWS);
            let rows = rows.map(|row| match self.stand_in() {
                Some(stand_in) => Cow::Owned(self.converted_row(row, stand_in)),
                None if self.is_slice() => Cow::Owned(self.copy_row(row)),
                None => Cow::Borrowed(self.row(row)),
            });
            with_block!(self.panel_dtype(), B => pack::<B>(rows, out), _ => unreachable!());
        }
    }

    pub(crate) fn panels(&self) -> Option<&[u8]> {
        self.panels.get().map(|panels| &panels[..])
    }

    pub(crate) fn attach_panels(&self, panels: Bytes) {
        assert_eq!(panels.len(), self.panel_count() * self.panel_bytes());
        self.panels.get_or_init(|| panels);
    }

    /// `read_row` from the panels where there are any, which keeps a second copy of a tied
    /// embedding out of memory. A stand-in's panels may hold other values.
    pub(crate) fn read_resident_row(&self, row: usize, values: &mut [f32]) {
        let panels = self.panels().filter(|_| self.stand_in().is_none());
        let Some(panels) = panels else { return self.read_row(row, values) };
        let panel = &panels[row / PANEL_ROWS * self.panel_bytes()..];
        let lane = row % PANEL_ROWS;
        with_block!(self.dtype(), B => decode_lane::<B>(panel, lane, values), _ => unreachable!());
    }
}
