//! Reads the archives that `numpy.savez` and `numpy.savez_compressed` write.

use std::io::{Cursor, Read};

use tokscope_base::bytes::Bytes;
use zip::{CompressionMethod, ZipArchive};

use crate::npy::{self, Arrays};

/// Stored members are mapped, but compressed ones are unpacked into memory.
const MOST_UNPACKED: u64 = 8 << 30;

/// The second mark starts an archive with no members.
pub(crate) fn is_zip(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"PK\x05\x06")
}

pub(crate) fn read(path: &str, bytes: &Bytes) -> Result<Arrays, String> {
    let damaged = |cause: &dyn std::fmt::Display| {
        format!("the .npz file is cut short or damaged ({cause}); write it again with numpy.savez")
    };
    let mut archive = ZipArchive::new(Cursor::new(&bytes[..])).map_err(|it| damaged(&it))?;
    let mut unpacked = 0u64;
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index).map_err(|it| damaged(&it))?;
        if member.compression() != CompressionMethod::Stored {
            unpacked = unpacked.saturating_add(member.size());
        }
    }
    if unpacked > MOST_UNPACKED {
        return Err(format!(
            "it unpacks to {unpacked} bytes, expected at most {MOST_UNPACKED}; save it with numpy.savez, which does not compress"
        ));
    }
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        let member = archive.by_index(index).map_err(|it| damaged(&it))?;
        let file = String::from_utf8_lossy(member.name_raw()).into_owned();
        let Some(name) = file.strip_suffix(".npy") else { continue };
        let size = member.size();
        let contents = match (member.compression(), member.data_start()) {
            (CompressionMethod::Stored, Some(start)) => bytes
                .slice(start as usize, size as usize)
                .ok_or_else(|| damaged(&"a member lies past its end"))?,
            _ => {
                let mut contents = Vec::new();
                // The checksum is compared only once the end is reached.
                let mut bounded = member.take(size.saturating_add(1));
                bounded.read_to_end(&mut contents).map_err(|it| damaged(&it))?;
                contents.into()
            }
        };
        let array = npy::parse(name, &contents);
        arrays.push((name.to_owned(), array.map_err(|it| format!("{path}: {file}: {it}"))));
    }
    if arrays.is_empty() {
        return Err("found a zip archive with no .npy file in it; save the arrays with numpy.savez, or as safetensors, and not with torch.save".into());
    }
    Ok(arrays)
}
