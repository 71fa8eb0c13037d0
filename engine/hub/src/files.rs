//! Small reads of files and folders.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokscope_engine::internal::{Bytes, Partial};
use unit_prefix::NumberPrefix;

/// As in `1.50 MiB`.
pub fn size(bytes: usize) -> String {
    match NumberPrefix::binary(bytes as f64) {
        NumberPrefix::Standalone(number) => format!("{number:.0} B"),
        NumberPrefix::Prefixed(prefix, number) => format!("{number:.2} {prefix}B"),
    }
}

/// `.` for a bare name.
pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

/// A folder that is removed when it is dropped, on a signal, or else by a later run.
pub fn temporary_folder() -> Result<Partial> {
    let parent = std::env::temp_dir();
    Partial::folder_in(&parent).with_context(|| parent.display().to_string())
}

/// In the order of their names. A folder that cannot be read has none.
pub fn children(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten();
    let mut paths: Vec<_> = entries.filter_map(|entry| Some(entry.ok()?.path())).collect();
    paths.sort();
    paths
}

/// Whether `text` is exactly so many hexadecimal digits.
pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Its XXH3-128, in hexadecimal.
pub fn hash_file(path: &Path) -> Result<String> {
    let hash = || {
        // Opening a pipe would block for ever.
        anyhow::ensure!(
            path.metadata()?.is_file(),
            "found a folder, pipe or device, expected a file"
        );
        let mut file = File::open(path)?;
        let mut hasher = xxhash_rust::xxh3::Xxh3::new();
        let mut piece = vec![0; 1 << 18];
        while let count @ 1.. = file.read(&mut piece)? {
            hasher.update(&piece[..count]);
        }
        Ok(format!("{:032x}", hasher.digest128()))
    };
    hash().with_context(|| path.display().to_string())
}

/// A text file of at most `limit` bytes, without its byte-order mark.
pub fn read_text(path: &Path, limit: usize) -> Result<String> {
    let bytes = Bytes::map(path)?;
    let name = path.display();
    let [size, most] = [bytes.len(), limit].map(size);
    anyhow::ensure!(
        bytes.len() <= limit,
        "{name}: found {size}, expected at most {most}; is it the right file?"
    );
    Ok(text_of(&bytes, &name.to_string())?.to_owned())
}

/// Without its byte-order mark.
pub fn text_of<'a>(bytes: &'a [u8], name: &str) -> Result<&'a str> {
    let text = str::from_utf8(bytes).map_err(|cause| {
        anyhow::anyhow!(
            "{name}: byte {} is not UTF-8 text; save the file as UTF-8",
            cause.valid_up_to()
        )
    })?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}
