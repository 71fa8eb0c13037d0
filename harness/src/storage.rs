//! Where the harness keeps derived files.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result};
use tokscope_engine::internal::{Checksum, Partial};

use crate::console;
use crate::outputs::inputs;

static STAND_IN: Mutex<Option<Partial>> = Mutex::new(None);

/// The cache folder or, if that cannot be written, one that lasts until [`clean_up`].
pub fn cache_dir() -> Result<&'static Path> {
    static CHOSEN: OnceLock<Option<PathBuf>> = OnceLock::new();
    let chosen = CHOSEN.get_or_init(|| {
        let usual = tokscope_engine::default_cache_dir();
        let probe = std::fs::create_dir_all(&usual).and_then(|()| tempfile::tempfile_in(&usual));
        let Err(cause) = probe else { return std::path::absolute(usual).ok() };
        console::warn(format_args!(
            "cannot write to {} ({cause}), so nothing is kept for next time; set TOKSCOPE_CACHE to a writable folder",
            usual.display()
        ));
        let stand_in = temporary_folder().ok()?;
        Some(STAND_IN.lock().ok()?.insert(stand_in).path().to_owned())
    });
    chosen.as_deref().context("no folder can be written; set TOKSCOPE_CACHE to a writable one")
}

/// A read-only cache still serves what it `holds`. All else is made in [`cache_dir`].
pub fn cache_holding(holds: impl Fn(&Path) -> bool) -> Result<PathBuf> {
    let usual = std::path::absolute(tokscope_engine::default_cache_dir())?;
    if holds(&usual) { Ok(usual) } else { Ok(cache_dir()?.into()) }
}

/// A derived file by its path inside the cache folder.
pub fn cached_path(name: &str) -> Result<PathBuf> {
    Ok(cache_holding(|cache| cache.join(name).exists())?.join(name))
}

/// The same, with the checksum that tells whether it is still what was written.
pub fn cached_file(name: &str) -> Result<Checksum> {
    let cache = cache_holding(|cache| Checksum::of(cache, name).verified().is_some())?;
    Ok(Checksum::of(&cache, name))
}

/// A folder that is removed when it is dropped, on a signal, or else by a later run.
pub fn temporary_folder() -> Result<Partial> {
    let parent = std::env::temp_dir();
    Partial::folder_in(&parent).with_context(|| parent.display().to_string())
}

/// Removes the partial files that killed runs have left in the cache folder.
pub fn sweep_cache() {
    let cache = tokscope_engine::default_cache_dir();
    for folder in ["", "models", "panels", "references", "gate/builds"] {
        Partial::sweep(&cache.join(folder));
    }
}

pub fn clean_up() {
    if let Ok(mut stand_in) = STAND_IN.lock() {
        stand_in.take();
    }
}

/// In the order of their names. A folder that cannot be read has none.
pub fn children(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten();
    let mut paths: Vec<_> = entries.filter_map(|entry| Some(entry.ok()?.path())).collect();
    paths.sort();
    paths
}

/// Of a file or a whole folder. Links are not followed.
pub fn size_on_disk(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => children(path).iter().map(|it| size_on_disk(it)).sum(),
        Ok(found) if found.is_file() => found.len(),
        _ => 0,
    }
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn hash_file(path: &Path) -> Result<String> {
    inputs::note(path)?;
    let hash = || {
        // Opening a pipe would block for ever.
        anyhow::ensure!(
            path.metadata()?.is_file(),
            "found a folder, pipe or device, expected a file"
        );
        let (mut file, mut hasher) = (File::open(path)?, xxhash_rust::xxh3::Xxh3::new());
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
    let (bytes, name) = (tokscope_engine::internal::Bytes::map(path)?, path.display());
    let [size, most] = [bytes.len(), limit].map(console::size);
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
