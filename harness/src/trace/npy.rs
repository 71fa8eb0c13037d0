//! Reads a folder of NumPy `.npy` files in place.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use safetensors::Dtype;
use tokscope_engine::internal::Bytes;

use super::table::RawTensor;

/// The arrays whose names, without `.npy`, are `wanted`, and how many others there are.
pub(super) fn read_folder(
    folder: &Path,
    wanted: impl Fn(&str) -> bool,
) -> Result<(Vec<RawTensor>, usize)> {
    let (mut tensors, mut skipped) = (Vec::new(), 0);
    for entry in folder.read_dir().with_context(|| folder.display().to_string())? {
        let path = entry?.path();
        match path.file_name().and_then(|name| name.to_str()?.strip_suffix(".npy")) {
            Some(name) if wanted(name) => {
                let tensor = parse(name, &Bytes::map(&path)?);
                tensors.push(tensor.map_err(|problem| anyhow!("{}: {problem}", path.display()))?);
            }
            Some(_) => skipped += 1,
            None => {}
        }
    }
    tensors.sort_by(|a, b| a.name.cmp(&b.name));
    Ok((tensors, skipped))
}

fn parse(name: &str, bytes: &Bytes) -> Result<RawTensor, String> {
    let damaged = || "found no whole .npy header; write the file again with numpy.save".to_owned();
    let (header, start) = split_header(bytes).ok_or_else(damaged)?;
    let field = |key: &str| Some(header.split_once(key)?.1.split_once(':')?.1.trim_start());
    let kind =
        field("descr").and_then(|rest| rest.split(['\'', '"']).nth(1)).ok_or_else(damaged)?;
    let dtype = match kind {
        "<f8" => Dtype::F64,
        "<f4" => Dtype::F32,
        "<f2" => Dtype::F16,
        "<i8" | "<u8" => Dtype::I64,
        "<i4" | "<u4" => Dtype::I32,
        _ => {
            return Err(format!(
                "the type is {kind:?}, expected little-endian floats or integers; save it as float32"
            ));
        }
    };
    let sizes = field("shape")
        .and_then(|rest| Some(rest.strip_prefix('(')?.split_once(')')?.0))
        .ok_or_else(damaged)?;
    let sizes = sizes.split(',').map(str::trim).filter(|size| !size.is_empty());
    let shape: Vec<usize> =
        sizes.map(str::parse).collect::<Result<_, _>>().map_err(|_| damaged())?;
    if field("fortran_order").ok_or_else(damaged)?.starts_with("True")
        && shape.iter().filter(|&&size| size > 1).count() > 1
    {
        return Err("the array is in Fortran order; save numpy.ascontiguousarray of it".into());
    }
    let needed = shape.iter().fold(dtype.bitsize() / 8, |len, &size| len.saturating_mul(size));
    let found = bytes.len() - start;
    let data = bytes.slice(start, needed).filter(|_| needed == found);
    let data = data.ok_or_else(|| format!("found {found} bytes of data, but the shape {shape:?} needs {needed}; it is cut short or damaged, so write it again"))?;
    Ok(RawTensor { name: name.into(), dtype, shape, data })
}

/// The header's text, and where the data starts.
fn split_header(bytes: &[u8]) -> Option<(&str, usize)> {
    let (start, len) = match bytes.strip_prefix(b"\x93NUMPY")? {
        [1, _, a, b, ..] => (10, usize::from(u16::from_le_bytes([*a, *b]))),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([*a, *b, *c, *d]) as usize),
        _ => return None,
    };
    Some((str::from_utf8(bytes.get(start..)?.get(..len)?).ok()?, start + len))
}
