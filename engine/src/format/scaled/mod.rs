//! The quantized matrices of safetensors checkpoints, whose codes, scales and zero points are
//! separate tensors: FP8, GPTQ, AWQ and compressed-tensors. They are decoded in place.

mod floats;
mod gather;
mod integers;
mod method;
mod packing;
mod parts;

use std::sync::Arc;

use tokscope_base::bytes::Bytes;

use super::blocks::{DOUBLED_E2M1, DType, GROUP, StandIn};
pub(crate) use gather::assemble;
use gather::is_part;
pub(crate) use method::Method;
use packing::{Codes, Scales, Zeros};

/// A weight is `scale × (code − zero)`, in f32. Stacked matrices count as one.
#[derive(Debug)]
pub(crate) struct Scaled {
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    codes: Codes,
    scales: Scales,
    /// `None` for floats.
    zeros: Option<Zeros>,
    /// Columns that share a scale and a zero point. The last group may be short.
    group_len: usize,
    /// Each column's group, if they are not in order.
    groups: Option<Vec<u32>>,
    /// `None` if the rows are not whole blocks.
    pub stand_in: Option<StandIn>,
    /// Whether the checkpoint asks for quantized activations or keys and values too.
    pub has_activation_scheme: bool,
}

/// The rows of a [`Scaled`] from one on.
#[derive(Clone, Debug)]
pub(crate) struct ScaledRows {
    pub whole: Arc<Scaled>,
    pub first: usize,
}

impl Scaled {
    fn new(
        dtype: DType,
        [rows, columns]: [usize; 2],
        codes: Codes,
        scales: Scales,
        zeros: Option<Zeros>,
        group_len: usize,
    ) -> Self {
        Self {
            dtype,
            rows,
            columns,
            codes,
            scales,
            zeros,
            group_len,
            groups: None,
            stand_in: None,
            has_activation_scheme: false,
        }
    }

    /// One code in each byte.
    pub fn codes(&self, row: usize) -> Vec<u8> {
        self.codes.row(row, self.columns)
    }

    pub fn decode(&self, row: usize, values: &mut [f32]) {
        assert!(row < self.rows && values.len() == self.columns);
        self.dtype.decode(&self.codes(row), values);
        let grid = |group| (self.scales.get(row, group), f32::from(self.zero(row, group)));
        let apply = |value: &mut f32, (scale, zero): (f32, f32)| *value = (*value - zero) * scale;
        let grids: Vec<_> = (0..self.group_count()).map(grid).collect();
        match &self.groups {
            Some(groups) => {
                values.iter_mut().zip(groups).for_each(|(it, &at)| apply(it, grids[at as usize]));
            }
            None => {
                for (values, grid) in values.chunks_mut(self.group_len).zip(grids) {
                    values.iter_mut().for_each(|value| apply(value, grid));
                }
            }
        }
    }

    /// Appends a row in the stand-in's type.
    pub fn convert(&self, row: usize, stand_in: StandIn, out: &mut Vec<u8>) {
        if stand_in.rounds_codes {
            let mut values = vec![0.0; self.columns];
            self.decode(row, &mut values);
            for block in values.chunks_exact(GROUP) {
                // Rounding would turn a damaged weight into 0, and hide it.
                match block.iter().fold(true, |all, value| all & value.is_finite()) {
                    true => stand_in.dtype.encode(block, out),
                    false => stand_in.push_levels(f32::NAN, [1; GROUP], out),
                }
            }
            return;
        }
        for (block, codes) in self.codes(row).as_chunks::<GROUP>().0.iter().enumerate() {
            let group = block * GROUP / self.group_len;
            let (scale, zero) = (self.scales.get(row, group), self.zero(row, group));
            let (step, levels) = match self.dtype {
                DType::F4_E2M1 => (scale / 2.0, codes.map(|it| DOUBLED_E2M1[usize::from(it)])),
                _ => (scale, codes.map(|code| code.wrapping_sub(zero) as i8)),
            };
            stand_in.push_levels(step, levels, out);
        }
    }

    fn zero(&self, row: usize, group: usize) -> u8 {
        self.zeros.as_ref().map_or(0, |zeros| zeros.get(row, group))
    }

    fn group_count(&self) -> usize {
        self.columns.div_ceil(self.group_len)
    }

    /// The smallest type whose levels hold every `code − zero`, if blocks lie within groups.
    fn choose_stand_in(&self) -> Option<StandIn> {
        if !self.columns.is_multiple_of(GROUP) {
            return None;
        }
        let is_centred = || {
            let middle = 1 << (self.dtype.bits() - 1);
            let is_middle = |group| (0..self.rows).all(|row| self.zero(row, group) == middle);
            (0..self.group_count()).all(is_middle)
        };
        Some(match self.dtype {
            _ if self.groups.is_some() || !self.group_len.is_multiple_of(GROUP) => StandIn::ROUNDED,
            DType::INT2 | DType::INT3 => StandIn::keeping_codes(DType::Q4_0),
            DType::INT4 if is_centred() => StandIn::keeping_codes(DType::Q4_0),
            DType::INT4 | DType::F4_E2M1 => StandIn::keeping_codes(DType::Q5_0),
            DType::INT8 if is_centred() => StandIn::keeping_codes(DType::Q8_0),
            _ => StandIn::ROUNDED,
        })
    }

    fn tensors(&self) -> impl Iterator<Item = &Bytes> {
        let zeros = self.zeros.as_ref().and_then(Zeros::bytes);
        [self.codes.bytes(), &self.scales.data].into_iter().chain(zeros)
    }

    /// The share of `rows` in the codes, scales and zero points.
    pub fn size_bytes(&self, rows: usize) -> usize {
        let all: usize = self.tensors().map(|bytes| bytes.len()).sum();
        (all as u128 * rows as u128 / self.rows as u128) as usize
    }

    pub fn release(&self) {
        self.tensors().for_each(Bytes::release);
    }

    /// What the settings, rather than the tensors, say about the weights. It is part of a model's id.
    pub fn reading(&self) -> String {
        let is_v1 = matches!(self.zeros, Some(Zeros::LessOne(_)));
        format!("{} {}x{} {is_v1}\n", self.dtype, self.scales.block_rows, self.group_len)
    }
}
