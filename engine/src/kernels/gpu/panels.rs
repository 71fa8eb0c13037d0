//! How a matrix lies in a device's memory, for `shaders/panels.wgsl`.
//!
//! A file's blocks are not aligned to words, so a row is rearranged, at the same width in bits: the
//! low bits of all codes, any high bits, the blocks' f16 scales and the sub-blocks' byte scales.
//! All formats then share one kernel. A *panel* is 16 such rows, interleaved word by word, so that
//! neighbouring threads read neighbouring words.

use super::source::Source;
use crate::format::blocks::{Block, DType, GROUP, Scales, Scheme, Unpacked, with_block};
use crate::format::tensor::Tensor;

pub(crate) const PANEL_ROWS: usize = 16;
/// The most threads that share one row of a matrix-vector product.
const MOST_LANES: usize = 16;

/// The type and the length of a row.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct RowFormat {
    pub dtype: DType,
    pub columns: usize,
}

fn low_bits(scheme: Scheme) -> usize {
    1 << scheme.bits.ilog2()
}

fn scale_count(scheme: Scheme) -> usize {
    1 + usize::from(scheme.has_min)
}

/// Appends a field of `bits` bits from each code, the first code's lowest.
#[inline(always)]
fn push_fields(bytes: &mut Vec<u8>, codes: &[u8], shift: usize, bits: usize) {
    let pack = |codes: &[u8]| {
        let field =
            |(index, code): (usize, &u8)| (code >> shift & (255 >> (8 - bits))) << (index * bits);
        codes.iter().enumerate().map(field).sum::<u8>()
    };
    bytes.extend(codes.chunks_exact(8 / bits).map(pack));
}

fn rearrange<B: Block>(stored: &[u8]) -> [Vec<u8>; 4] {
    let scheme = B::SCHEME;
    let [mut low, mut high, mut scales, mut sub_scales] = [const { Vec::new() }; 4];
    let mut block = Unpacked::default();
    for packed in bytemuck::cast_slice::<u8, B>(stored) {
        packed.unpack(&mut block);
        let codes = &mut block.codes[..scheme.len()];
        if scheme.bits == 8 {
            codes.iter_mut().for_each(|code| *code ^= 128);
        }
        push_fields(&mut low, codes, 0, low_bits(scheme));
        if scheme.bits > low_bits(scheme) {
            push_fields(&mut high, codes, low_bits(scheme), scheme.bits - low_bits(scheme));
        }
        scales.extend([block.scale, block.min_scale][..scale_count(scheme)].as_flattened());
        if scheme.scales != Scales::Flat {
            for index in 0..scheme.len() / scheme.sub_block_len() {
                let pair = [block.sub_scales[index] as u8, block.sub_mins[index]];
                sub_scales.extend(&pair[..scale_count(scheme)]);
            }
        }
    }
    [low, high, scales, sub_scales]
}

impl RowFormat {
    /// `None` for a type without a kernel. Unless `exact`, such a type may have a stand-in.
    pub fn of(matrix: &Tensor, exact: bool) -> Option<Self> {
        let dtype = matrix.stand_in().filter(|_| !exact).map_or(matrix.dtype(), |it| it.dtype);
        (dtype.is_float() || dtype.scheme().is_some())
            .then_some(Self { dtype, columns: matrix.columns() })
    }

    /// The words in each of a row's four parts. Floats have only the first, padded to whole groups.
    fn parts(self) -> [usize; 4] {
        let Self { dtype, columns } = self;
        let Some(scheme) = dtype.scheme() else {
            return [dtype.bytes_for(columns.next_multiple_of(GROUP)) / 4, 0, 0, 0];
        };
        let sub_blocks = match scheme.scales {
            Scales::Flat => 0,
            Scales::Per32 | Scales::Per16 => columns / scheme.sub_block_len(),
        };
        let bits = [
            columns * low_bits(scheme),
            columns * (scheme.bits - low_bits(scheme)),
            columns / scheme.len() * 16 * scale_count(scheme),
            sub_blocks * 8 * scale_count(scheme),
        ];
        bits.map(|bits| bits.div_ceil(32))
    }

    pub fn panel_bytes(self) -> usize {
        self.parts().iter().sum::<usize>() * PANEL_ROWS * 4
    }

    /// It depends on nothing but the columns, for it sets the order of summation.
    pub fn lanes(self) -> usize {
        let groups = self.columns.div_ceil(GROUP);
        groups.div_ceil(groups.div_ceil(MOST_LANES))
    }

    /// Fills zeroed words with the panel that starts at row `first`.
    pub fn pack(self, matrix: &Tensor, first: usize, panel: &mut [u32]) {
        for (lane, row) in (first..matrix.rows().min(first + PANEL_ROWS)).enumerate() {
            let stored = match matrix.stand_in() {
                Some(stand_in) => matrix.converted_row(row, stand_in),
                None => matrix.copy_row(row),
            };
            let parts = with_block!(self.dtype, B => rearrange::<B>(&stored),
                _ => [stored, Vec::new(), Vec::new(), Vec::new()]);
            let mut lines = panel.as_chunks_mut::<PANEL_ROWS>().0.iter_mut();
            for (mut bytes, words) in parts.into_iter().zip(self.parts()) {
                bytes.resize(4 * words, 0);
                for (word, line) in bytes.as_chunks().0.iter().zip(&mut lines) {
                    line[lane] = u32::from_le_bytes(*word);
                }
            }
        }
    }

    pub fn source(self) -> Source {
        let [low, high, scales, sub_scales] = self.parts();
        let floats = [DType::F32, DType::F16, DType::BF16];
        // Floats take nothing from it.
        let scheme = self.dtype.scheme().unwrap_or(Scheme::centred(4, Scales::Flat));
        Source::default()
            .with_file("panels")
            .with_code("const F32 = 0u;\nconst F16 = 1u;\nconst BLOCKS = 3u;\n")
            .with("FORMAT", floats.iter().position(|&it| it == self.dtype).unwrap_or(3))
            .with("COLUMNS", self.columns)
            .with("LANES", self.lanes())
            .with("ROW_WORDS", low + high + scales + sub_scales)
            .with("HIGH_AT", low)
            .with("SCALES_AT", low + high)
            .with("SUB_SCALES_AT", low + high + scales)
            .with("LOW_BITS", low_bits(scheme))
            .with("HIGH_BITS", scheme.bits - low_bits(scheme))
            .with("ZERO", if scheme.bits == 8 { 128 } else { scheme.zero as usize })
            .with("HAS_CODEBOOK", scheme.has_codebook)
            .with("BLOCK", scheme.len())
            .with("SUB_BLOCK", scheme.sub_block_len())
            .with("SCALE_COUNT", scale_count(scheme))
    }
}
