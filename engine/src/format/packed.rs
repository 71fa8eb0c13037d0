//! The container of a packed model: a GGUF file whose quantized matrices are stored as panels.
//!
//! The GGUF file is cut into *pieces*: those matrices, and the bytes between them, which are kept
//! as they are. `docs/packed.md` describes the header and the table of pieces. Files outlive
//! releases, so a change to either, or to the panels, needs a new version beside this one.

use tokscope_base::bytes::Bytes;

use super::blocks::DType;
use super::gguf::{dtype_from_id, id_of};
use super::sniff::describe;
use super::tensor::RowOrder;

/// Not GGUF's, so that other engines refuse the file.
const MAGIC: &[u8; 8] = b"TOKSCOPE";
const VERSION: u64 = 1;
/// The magic, the version, the count of pieces and two for the hash.
const HEADER_WORDS: usize = 5;
const PIECE_WORDS: usize = 6;
const WORD_BYTES: usize = size_of::<u64>();

/// Whether a file that starts with these bytes is a packed model.
pub fn is_packed(start: &[u8]) -> bool {
    start.starts_with(MAGIC)
}

/// What it takes to turn panels back into GGUF's rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Matrix {
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    /// In the GGUF file. Panels have the natural one.
    pub order: RowOrder,
}

#[derive(Clone)]
pub(crate) struct Piece {
    /// Where it starts in the GGUF file.
    pub start: usize,
    /// `None` if `bytes` are the GGUF file's own, not panels.
    pub matrix: Option<Matrix>,
    pub bytes: Bytes,
}

/// A piece in the table.
pub(crate) struct Entry {
    /// Where its bytes are in the packed file.
    pub offset: usize,
    pub len: usize,
    pub matrix: Option<Matrix>,
}

pub(crate) struct Packed {
    /// In the order of the GGUF file, which they cover. There is at least one.
    pub pieces: Vec<Piece>,
    pub gguf_len: usize,
    /// XXH3 of the GGUF file.
    pub gguf_hash: u128,
}

impl Piece {
    /// Where it ends in the GGUF file.
    pub fn end(&self) -> usize {
        let len = self.matrix.map_or(self.bytes.len(), |matrix| matrix.gguf_bytes());
        self.start.saturating_add(len)
    }
}

/// In the word for a matrix's order, the bits from here on count groups of tiled heads.
const TILED_SHIFT: usize = 16;

impl Matrix {
    pub fn gguf_bytes(&self) -> usize {
        let blocks = self.rows.saturating_mul(self.columns / self.dtype.block_len());
        blocks.saturating_mul(self.dtype.block_bytes())
    }

    fn to_words(self) -> [usize; 4] {
        let head = match self.order {
            RowOrder::Natural => 0,
            RowOrder::InterleavedHalves(head) => head,
            RowOrder::Tiled { size, groups, .. } => groups << TILED_SHIFT | size,
            RowOrder::Spaced { .. } => unreachable!("such a matrix is not packed"),
        };
        [id_of(self.dtype) as usize, self.rows, self.columns, head]
    }

    fn from_words([type_id, rows, columns, head]: [usize; 4]) -> Option<Self> {
        let dtype = dtype_from_id(type_id.try_into().ok()?).ok()?;
        let order = match head {
            0 => RowOrder::Natural,
            _ if head >> TILED_SHIFT > 0 => {
                let (groups, size) = (head >> TILED_SHIFT, head % (1 << TILED_SHIFT));
                let members = rows.checked_div(groups * size)?;
                (members * groups * size == rows).then_some(RowOrder::Tiled {
                    size,
                    groups,
                    members,
                })?
            }
            _ if head % 2 == 0 && rows % head == 0 => RowOrder::InterleavedHalves(head),
            _ => return None,
        };
        let is_whole = columns.is_multiple_of(dtype.scheme()?.len());
        (rows > 0 && columns > 0 && is_whole).then_some(Self { dtype, rows, columns, order })
    }
}

/// The bytes before the first piece.
pub(crate) fn header_len(pieces: usize) -> usize {
    pieces.saturating_mul(PIECE_WORDS * WORD_BYTES).saturating_add(HEADER_WORDS * WORD_BYTES)
}

pub(crate) fn header(entries: &[Entry], gguf_hash: u128) -> Vec<u8> {
    let mut out = MAGIC.to_vec();
    out.extend(VERSION.to_le_bytes());
    out.extend((entries.len() as u64).to_le_bytes());
    out.extend(gguf_hash.to_le_bytes());
    for Entry { offset, len, matrix } in entries {
        let words = [*offset, *len].into_iter().chain(matrix.map_or([0; 4], Matrix::to_words));
        out.extend(words.flat_map(|word| (word as u64).to_le_bytes()));
    }
    out
}

pub(crate) fn damaged(problem: impl std::fmt::Display) -> String {
    format!("{problem}; the packed model is damaged, so copy or pack it again")
}

fn words<const N: usize>(bytes: &[u8]) -> [usize; N] {
    std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]) as usize)
}

impl Packed {
    pub fn parse(file: &Bytes) -> Result<Self, String> {
        if file.starts_with(super::gguf::MAGIC) {
            return Err("found a GGUF file, which is not packed; use it as it is".into());
        } else if !is_packed(file) {
            return Err(describe(file, "a packed model"));
        }
        let slice = |start: usize, len: usize| {
            file.slice(start, len).ok_or_else(|| {
                let needed = start.saturating_add(len);
                damaged(format_args!("found {} bytes, expected at least {needed}", file.len()))
            })
        };
        let [_, version, count, low, high] = words(&slice(0, header_len(0))?);
        if version as u64 != VERSION {
            return Err(format!(
                "found a packed model of version {version}, expected {VERSION}; update tokscope, \
                 or unpack it with the release that packed it"
            ));
        }
        let table = slice(0, header_len(count))?;
        let mut pieces = Vec::new();
        let mut gguf_len = 0;
        for entry in table[header_len(0)..].chunks(PIECE_WORDS * WORD_BYTES) {
            let [offset, len, shape @ ..] = words::<PIECE_WORDS>(entry);
            let invalid = || damaged(format_args!("piece {} is no matrix", pieces.len()));
            let matrix = (shape != [0; 4]).then(|| Matrix::from_words(shape).ok_or_else(invalid));
            let matrix = matrix.transpose()?;
            let piece = Piece { start: gguf_len, matrix, bytes: slice(offset, len)? };
            gguf_len = piece.end();
            pieces.push(piece);
        }
        // No type's panels are smaller than its rows.
        if gguf_len > file.len() || pieces.first().is_none_or(|first| first.matrix.is_some()) {
            return Err(damaged("its pieces do not make a GGUF file"));
        }
        Ok(Self { pieces, gguf_len, gguf_hash: (high as u128) << 64 | low as u128 })
    }

    /// The start of the GGUF file, with all of its header.
    pub fn gguf_header(&self) -> &Bytes {
        &self.pieces[0].bytes
    }

    /// These bytes of the GGUF file, if they are kept as they were.
    pub fn plain(&self, start: usize, len: usize) -> Option<Bytes> {
        if len == 0 {
            return self.gguf_header().slice(0, 0);
        }
        let piece = self.pieces_from(start).first().filter(|piece| piece.matrix.is_none())?;
        piece.bytes.slice(start - piece.start, len)
    }

    /// The matrices that make up exactly these bytes of the GGUF file, with `start` as their 0.
    pub fn matrices(&self, start: usize, len: usize) -> Option<Vec<Piece>> {
        let end = start.checked_add(len)?;
        let pieces = self.pieces_from(start);
        let pieces = &pieces[..pieces.partition_point(|piece| piece.start < end)];
        let is_exact = pieces.first()?.start == start && pieces.last()?.end() == end;
        let relative = |piece: &Piece| Piece { start: piece.start - start, ..piece.clone() };
        (is_exact && pieces.iter().all(|piece| piece.matrix.is_some()))
            .then(|| pieces.iter().map(relative).collect())
    }

    fn pieces_from(&self, start: usize) -> &[Piece] {
        &self.pieces[self.pieces.partition_point(|piece| piece.end() <= start)..]
    }
}
