//! Judges a GGUF file by its header, which arrives long before its weights.

use tokscope_base::bytes::Bytes;

use crate::arch;
use crate::format::gguf::{MAGIC, dtype_of, reader};

/// Refuses an architecture or a tensor type that is not implemented, given a file's first bytes.
/// False if they do not hold a whole header.
pub fn check_gguf_header(start: &Bytes) -> Result<bool, String> {
    if start.len() < 8 || !start.starts_with(MAGIC) {
        return Ok(false);
    }
    let Some((metadata, types)) = reader::tensor_types(start)? else { return Ok(false) };
    // Only the first part of a split model has its settings.
    if metadata.count("split.no")?.unwrap_or(0) == 0 {
        arch::gguf::family(&metadata)?;
    }
    for (name, id) in types {
        dtype_of(name, id)?;
    }
    Ok(true)
}
