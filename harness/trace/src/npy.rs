//! Reads NumPy's `.npy` files in place.

use std::path::Path;

use anyhow::{Context, Result};
use safetensors::Dtype;
use tokscope_base::bytes::Bytes;

use crate::format::check_rank;
use crate::table::RawTensor;
use crate::view::{Change, View};

/// Each array's name, without `.npy`, and its contents or why they cannot be read.
pub(crate) type Arrays = Vec<(String, Result<RawTensor, String>)>;

/// NumPy itself refuses a header of more than 10,000 bytes.
const LONGEST_HEADER: usize = 1 << 16;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    descr: String,
    fortran_order: bool,
    shape: Vec<usize>,
}

impl Header {
    /// The text is a Python dictionary, which is JSON5 but for its tuples and booleans. The crates
    /// for `.npy` files read it with a parser generator, which is a far larger build.
    fn parse(text: &str) -> Result<Self, String> {
        let spellings = [("(", "["), (")", "]"), ("True", "true"), ("False", "false")];
        let json =
            spellings.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to));
        json5::from_str(&json).map_err(|_| {
            format!(
                "found the header {:?}, expected that of a plain array of numbers; save it as float32 with numpy.save",
                text.trim_end().chars().take(120).collect::<String>()
            )
        })
    }
}

pub(crate) fn read_folder(folder: &Path) -> Result<Arrays> {
    let mut arrays = Vec::new();
    for entry in folder.read_dir().with_context(|| folder.display().to_string())? {
        let path = entry?.path();
        if let Some(name) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".npy")) {
            let read = || {
                parse(name, &Bytes::map(&path).map_err(|error| error.to_string())?)
                    .map_err(|problem| format!("{}: {problem}", path.display()))
            };
            arrays.push((name.to_owned(), read()));
        }
    }
    arrays.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(arrays)
}

pub(crate) fn parse(name: &str, bytes: &Bytes) -> Result<RawTensor, String> {
    let (text, start) = split_header(bytes)
        .ok_or("found no whole .npy header; write the file again with numpy.save")?;
    let Header { descr: kind, fortran_order, shape } = Header::parse(text)?;
    let dtype = match kind.as_str() {
        "<f8" => Dtype::F64,
        "<f4" => Dtype::F32,
        "<f2" => Dtype::F16,
        // NumPy has no bf16 of its own, and saves that of ml_dtypes as two raw bytes.
        "<V2" | "|V2" => Dtype::BF16,
        "|b1" => Dtype::BOOL,
        "<i8" => Dtype::I64,
        "<u8" => Dtype::U64,
        "<i4" => Dtype::I32,
        "<u4" => Dtype::U32,
        "<i2" => Dtype::I16,
        "<u2" => Dtype::U16,
        "|i1" | "<i1" => Dtype::I8,
        "|u1" | "<u1" => Dtype::U8,
        _ => {
            return Err(format!(
                "the type is {kind:?}, expected little-endian floats or integers; save it as float32"
            ));
        }
    };
    check_rank(shape.len()).map_err(|it| format!("the array {it}"))?;
    let needed = shape.iter().fold(dtype.bitsize() / 8, |len, &size| len.saturating_mul(size));
    let found = bytes.len() - start;
    let data = bytes.slice(start, needed).filter(|_| needed == found);
    let data = data.ok_or_else(|| format!("found {found} bytes of data, but the shape {shape:?} needs {needed}; it is cut short or damaged, so write it again"))?;
    let data = if fortran_order && needed > 0 { in_row_major(&data, &shape) } else { data };
    Ok(RawTensor { name: name.into(), dtype, shape, data })
}

/// An array in Fortran order is the transpose of one with the reversed shape.
fn in_row_major(data: &[u8], shape: &[usize]) -> Bytes {
    let reversed: Vec<_> = shape.iter().rev().copied().collect();
    let transposed = View::default().then(Change::Transpose(Vec::new()));
    let gather = transposed.on(&reversed).expect("any shape can be reversed");
    let count: usize = shape.iter().product();
    let size = data.len() / count;
    let values = (0..count).flat_map(|index| &data[gather.source(index) * size..][..size]);
    Vec::from_iter(values.copied()).into()
}

/// The header's text, and where the data starts.
fn split_header(bytes: &[u8]) -> Option<(&str, usize)> {
    let (start, len) = match bytes.strip_prefix(b"\x93NUMPY")? {
        [1, _, a, b, ..] => (10, usize::from(u16::from_le_bytes([*a, *b]))),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([*a, *b, *c, *d]) as usize),
        _ => return None,
    };
    let header = bytes.get(start..)?.get(..len).filter(|_| len <= LONGEST_HEADER)?;
    Some((str::from_utf8(header).ok()?, start + len))
}
