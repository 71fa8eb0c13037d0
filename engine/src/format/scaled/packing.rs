//! Where the code, the scale and the zero point of a weight lie in their tensors.

use half::bf16;
use tokscope_base::bytes::Bytes;

use crate::format::blocks::{e8m0, half_value};

const WORD: usize = 4;

/// Lines of small numbers. Each line is a stream of bits, low bits first, cut into 32-bit words.
#[derive(Debug)]
pub(super) struct Streams {
    data: Bytes,
    bits: usize,
    line_stride: usize,
    word_stride: usize,
}

impl Streams {
    /// Each line is a row of the tensor.
    pub fn in_rows(data: Bytes, bits: usize, lines: usize) -> Self {
        Self { line_stride: data.len() / lines, word_stride: WORD, data, bits }
    }

    /// Each line is a column of a tensor of words.
    pub fn in_columns(data: Bytes, bits: usize, lines: usize) -> Self {
        Self { line_stride: WORD, word_stride: lines * WORD, data, bits }
    }

    #[inline]
    fn get(&self, line: usize, index: usize) -> u8 {
        let byte = |at: usize| {
            self.data[line * self.line_stride + at / WORD * self.word_stride + at % WORD]
        };
        field(byte, self.bits, index)
    }

    fn line(&self, line: usize, len: usize) -> Vec<u8> {
        let (data, bytes) = (&self.data[line * self.line_stride..], (len * self.bits).div_ceil(8));
        let stream = match self.word_stride {
            WORD => data[..bytes].to_vec(),
            stride => data.chunks(stride).flat_map(|it| [it[0], it[1], it[2], it[3]]).collect(),
        };
        match self.bits {
            8 => stream[..len].to_vec(),
            bits => (0..len).map(|index| field(|at| stream[at], bits, index)).collect(),
        }
    }
}

#[inline]
fn field(byte: impl Fn(usize) -> u8, bits: usize, index: usize) -> u8 {
    let (at, shift) = (index * bits / 8, index * bits % 8);
    let high = if shift + bits > 8 { byte(at + 1) } else { 0 };
    (u16::from_le_bytes([byte(at), high]) >> shift) as u8 & u8::MAX >> (8 - bits)
}

/// AWQ puts a word's even rows before its odd ones.
fn awq_place(row: usize) -> usize {
    row / 8 * 8 + row % 8 / 2 + row % 2 * 4
}

#[derive(Debug)]
pub(super) enum Codes {
    /// A line for each row.
    Unsigned(Streams),
    /// The same, of signed bytes. They are read with 128 added.
    Signed(Streams),
    /// A line for each column.
    Awq(Streams),
}

impl Codes {
    pub fn row(&self, row: usize, columns: usize) -> Vec<u8> {
        match self {
            Self::Unsigned(rows) => rows.line(row, columns),
            Self::Signed(rows) => rows.line(row, columns).iter().map(|code| code ^ 0x80).collect(),
            Self::Awq(Streams { data, line_stride, .. }) => {
                let (at, shift) = (awq_place(row) / 2, awq_place(row) % 2 * 4);
                data.chunks_exact(*line_stride).map(|line| line[at] >> shift & 15).collect()
            }
        }
    }

    pub fn bytes(&self) -> &Bytes {
        let (Self::Unsigned(streams) | Self::Signed(streams) | Self::Awq(streams)) = self;
        &streams.data
    }
}

/// Stored ones have a line for each group.
#[derive(Debug)]
pub(super) enum Zeros {
    All(u8),
    Plain(Streams),
    /// GPTQ's first format stores each zero point less one.
    LessOne(Streams),
    Awq(Streams),
}

impl Zeros {
    pub fn get(&self, row: usize, group: usize) -> u8 {
        match self {
            Self::All(zero) => *zero,
            Self::Plain(zeros) => zeros.get(group, row),
            Self::Awq(zeros) => zeros.get(group, awq_place(row)),
            Self::LessOne(zeros) if zeros.bits == 3 => (zeros.get(group, row) + 1) & 7,
            // GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next.
            Self::LessOne(Streams { data, bits, line_stride, .. }) => {
                let stored = data[group * line_stride..].as_chunks().0[row * bits / 32];
                let mask = (1 << bits) - 1;
                let word = u32::from_le_bytes(stored).wrapping_add(u32::MAX / mask);
                (word >> (row * bits % 32) & mask) as u8
            }
        }
    }

    pub fn bytes(&self) -> Option<&Bytes> {
        match self {
            Self::All(_) => None,
            Self::Plain(zeros) | Self::LessOne(zeros) | Self::Awq(zeros) => Some(&zeros.data),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum ScaleType {
    F32,
    F16,
    BF16,
    E8M0,
}

/// A grid of scales for each stacked matrix.
#[derive(Debug)]
pub(super) struct Scales {
    pub data: Bytes,
    pub dtype: ScaleType,
    /// Rows of one matrix.
    pub matrix_rows: usize,
    /// Rows that share a scale. A matrix's last block may be short.
    pub block_rows: usize,
    /// Scales from one matrix to the next, one block of rows to the next, and one group to the next.
    pub strides: [usize; 3],
}

impl Scales {
    pub fn get(&self, row: usize, group: usize) -> f32 {
        let (matrix, block) = (row / self.matrix_rows, row % self.matrix_rows / self.block_rows);
        let [per_matrix, per_block, per_group] = self.strides;
        self.dtype.read(&self.data, matrix * per_matrix + block * per_block + group * per_group)
    }
}

impl ScaleType {
    #[inline]
    pub fn read(self, data: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(data.as_chunks().0[index]),
            Self::F16 => half_value(data.as_chunks().0[index]),
            Self::BF16 => bf16::from_le_bytes(data.as_chunks().0[index]).to_f32(),
            Self::E8M0 => e8m0(data[index]),
        }
    }
}
