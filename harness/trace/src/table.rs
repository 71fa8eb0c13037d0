//! One tensor of a trace, read from the mapping a row at a time.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype;
use tokscope_base::bytes::Bytes;

use crate::Precision;
use crate::view::View;

/// A tensor as a file holds it, before it is known to be a hook.
#[derive(Clone, Debug)]
pub struct RawTensor {
    pub name: String,
    pub(crate) dtype: Dtype,
    pub shape: Vec<usize>,
    pub(crate) data: Bytes,
}

/// Far above any context. The ids are checked against it before they are copied.
const MOST_TOKENS: usize = 1 << 24;

impl RawTensor {
    /// The values of an integer tensor, of any width and sign.
    pub(crate) fn whole_numbers(&self) -> Result<impl Iterator<Item = i128>, String> {
        use Dtype::*;
        let Self { name, dtype, data, .. } = self;
        let is_signed = match dtype {
            I8 | I16 | I32 | I64 => true,
            U8 | U16 | U32 | U64 => false,
            _ => return Err(format!("`{name}` has type {dtype}, expected an integer type")),
        };
        Ok(data.chunks_exact(dtype.bitsize() / 8).map(move |bytes| {
            let is_negative = is_signed && bytes.last() >= Some(&0x80);
            let mut wide = [if is_negative { 0xff } else { 0 }; 16];
            wide[..bytes.len()].copy_from_slice(bytes);
            i128::from_le_bytes(wide)
        }))
    }

    /// The values of `tokens` or `positions`.
    pub fn integers(&self) -> Result<Vec<u32>, String> {
        let (Self { name, shape, .. }, values) = (self, self.whole_numbers()?);
        if !matches!(shape[..], [1..=MOST_TOKENS] | [1, 1..=MOST_TOKENS]) {
            return Err(format!(
                "`{name}` has shape {shape:?}, expected [T] with at least one token and at most {MOST_TOKENS}"
            ));
        }
        let narrow = |value| {
            u32::try_from(value)
                .map_err(|_| format!("`{name}` holds {value}, expected 0 to {}", u32::MAX))
        };
        values.map(narrow).collect()
    }

    /// How many values it has, if they are floats, as activations are.
    pub fn float_count(&self) -> Option<usize> {
        Float::of(self.dtype).map(|_| self.data.len() / (self.dtype.bitsize() / 8))
    }

    /// Whether it holds one of the hooks that engines compute for the last tokens only, and only those.
    pub(crate) fn is_tail(&self, hook: &str, tokens: usize) -> bool {
        ["final_norm", "logits"].contains(&hook)
            && self.float_count().is_some()
            && rows_in(&self.shape, tokens).is_some_and(|rows| rows < tokens)
    }

    /// Its floats as a table of one column.
    pub fn flat(&self) -> Option<Table> {
        Some(Table::of_bytes(self.data.clone(), Float::of(self.dtype)?, 1))
    }

    /// A view of its floats, with a row for each of the `tokens` or for the last few. It is a copy
    /// unless the view moves nothing.
    pub fn rows_in_view(&self, view: &View, tokens: usize) -> Result<Table, String> {
        let Self { name, dtype, shape, .. } = self;
        let flat = self.flat().ok_or(format!("{name:?} has type {dtype}, expected floats"))?;
        let gather = view.on(shape).map_err(|problem| format!("{name:?}: {problem}"))?;
        let rows = rows_in(&gather.shape, tokens).ok_or(format!(
            "{name:?}{view} has shape {:?}, expected [{tokens}, width]: one row for each token",
            gather.shape
        ))?;
        let len: usize = gather.shape.iter().product();
        if gather.is_identity() {
            return Ok(Table { width: len / rows, ..flat });
        }
        let value = |index| (f64::from(flat.at(gather.source(index))) / gather.divisor) as f32;
        let values: Vec<_> = (0..len).map(value).collect();
        Ok(Table { stored: flat.stored, ..Table::of_floats(&values, len / rows) })
    }
}

/// How many rows an array has: one for each token, or fewer, for the last tokens.
pub fn rows_in(shape: &[usize], tokens: usize) -> Option<usize> {
    let axes: Vec<_> = shape.iter().copied().skip_while(|&size| size == 1).collect();
    match axes[..] {
        _ if shape.is_empty() || shape.contains(&0) => None,
        [rows, _, ..] if rows == tokens => Some(rows),
        [rows, _] if rows < tokens => Some(rows),
        [] | [_] => Some(1),
        _ => (tokens == 1 && shape[0] == 1).then_some(1),
    }
}

#[derive(Clone, Copy, Debug)]
enum Float {
    F64,
    F32,
    F16,
    BF16,
}

impl Float {
    fn of(dtype: Dtype) -> Option<Self> {
        match dtype {
            Dtype::F64 => Some(Self::F64),
            Dtype::F32 => Some(Self::F32),
            Dtype::F16 => Some(Self::F16),
            Dtype::BF16 => Some(Self::BF16),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Table {
    data: Bytes,
    float: Float,
    /// The type in the file, which a copy of the values remembers.
    stored: Precision,
    pub width: usize,
    /// The dump has rows from this token on. Earlier ones are the reference's own, or zeros.
    pub first_recorded: usize,
    /// The head size, if the file has the two halves of each head alternating.
    pub(crate) interleaved_head: Option<usize>,
    /// The soft cap of the logits, if the file has them from before it.
    pub pending_cap: Option<f64>,
}

impl Table {
    pub(crate) fn new(tensor: &RawTensor, tokens: usize) -> Result<Self, String> {
        let (RawTensor { name, shape, .. }, mut data) = (tensor, tensor.data.clone());
        let float = match Float::of(tensor.dtype) {
            Some(float) => float,
            // Integers, as `topk` returns them.
            None if name.ends_with(".experts") => {
                let numbers = tensor.whole_numbers()?;
                data = Vec::from_iter(numbers.flat_map(|it| (it as f32).to_le_bytes())).into();
                Float::F32
            }
            None => {
                let other = tensor.dtype;
                return Err(format!("{name:?} has type {other}, expected F32, F16, BF16 or F64"));
            }
        };
        match shape[..] {
            [rows, width @ (1..)] | [1, rows, width @ (1..)] if rows == tokens => {
                Ok(Self::of_bytes(data, float, width))
            }
            _ => Err(format!(
                "{name:?} has shape {shape:?}, expected [{tokens}, width]: one row for each token, with heads side by side; the name map `auto` finds other layouts"
            )),
        }
    }

    fn of_bytes(data: Bytes, float: Float, width: usize) -> Self {
        let stored = match float {
            Float::F64 => Precision::F64,
            Float::F32 => Precision::F32,
            Float::F16 => Precision::F16,
            Float::BF16 => Precision::BF16,
        };
        let (interleaved_head, pending_cap) = (None, None);
        Self { data, float, stored, width, first_recorded: 0, interleaved_head, pending_cap }
    }

    /// A copy of whole rows.
    pub fn of_floats(values: &[f32], width: usize) -> Self {
        Self::of_bytes(bytemuck::cast_slice(values).to_vec().into(), Float::F32, width)
    }

    /// These rows in place of the last of `all`.
    pub fn ending(&self, all: &[f32]) -> Self {
        let mut values = all.to_vec();
        let first_recorded = all.len() / self.width - self.rows();
        let Self { stored, pending_cap, .. } = *self;
        Self { pending_cap: None, ..self.clone() }
            .read(0, &mut values[first_recorded * self.width..]);
        Self { stored, first_recorded, pending_cap, ..Self::of_floats(&values, self.width) }
    }

    pub fn rows(&self) -> usize {
        let size = match self.float {
            Float::F64 => 8,
            Float::F32 => 4,
            Float::F16 | Float::BF16 => 2,
        };
        self.data.len() / size / self.width
    }

    pub fn precision(&self) -> Precision {
        self.stored
    }

    /// One value of a table of one column.
    pub fn at(&self, index: usize) -> f32 {
        let mut value = [0.0];
        self.read(index, &mut value);
        value[0]
    }

    /// Fills `out` with whole rows, from token `first` on.
    pub fn read(&self, first: usize, out: &mut [f32]) {
        let count = out.len();
        let bytes = |size: usize| &self.data[first * self.width * size..][..count * size];
        match self.float {
            Float::F64 => convert(bytes(8), out, |value| f64::from_le_bytes(value) as f32),
            Float::F32 => bytemuck::cast_slice_mut(out).copy_from_slice(bytes(4)),
            Float::F16 => match bytemuck::try_cast_slice::<u8, f16>(bytes(2)) {
                Ok(aligned) => aligned.convert_to_f32_slice(out),
                Err(_) => convert(bytes(2), out, |value| f16::from_le_bytes(value).to_f32()),
            },
            Float::BF16 => convert(bytes(2), out, |value| bf16::from_le_bytes(value).to_f32()),
        }
        if let Some(cap) = self.pending_cap {
            let filled = self.first_recorded.saturating_sub(first) * self.width;
            for value in out.iter_mut().skip(filled).filter(|value| value.is_finite()) {
                *value = (cap * (f64::from(*value) / cap).tanh()) as f32;
            }
        }
        if let Some(size) = self.interleaved_head {
            let mut stored = vec![0.0; size];
            for head in out.chunks_exact_mut(size) {
                stored.copy_from_slice(head);
                for (pair, [first, second]) in stored.as_chunks().0.iter().enumerate() {
                    (head[pair], head[pair + size / 2]) = (*first, *second);
                }
            }
        }
    }

    pub fn row(&self, token: usize) -> Vec<f32> {
        let mut row = vec![0.0; self.width];
        self.read(token, &mut row);
        row
    }
}

fn convert<const N: usize>(bytes: &[u8], out: &mut [f32], to_f32: impl Fn([u8; N]) -> f32) {
    for (out, value) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = to_f32(*value);
    }
}
