//! Where the harness keeps derived files.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use tokscope_engine::default_cache_dir;
use tokscope_engine::internal::{Checksum, Partial};
use tokscope_hub::internal::Cache;
pub use tokscope_hub::internal::{children, is_hex, read_text, temporary_folder, text_of};

use crate::console;
use crate::inputs;

pub static CACHE: LazyLock<Cache> =
    LazyLock::new(|| Cache::new(default_cache_dir(), Some(Arc::new(console::show_event))));

/// The cache folder or, if that cannot be written, one that lasts until [`clean_up`].
pub fn cache_dir() -> Result<&'static Path> {
    CACHE.writable()
}

/// A derived file by its path inside the cache folder.
pub fn cached_path(name: &str) -> Result<PathBuf> {
    CACHE.path(name)
}

/// The same, with the checksum that tells whether it is still what was written.
pub fn cached_file(name: &str) -> Result<Checksum> {
    CACHE.file(name)
}

/// Removes the partial files that killed runs have left in the cache folder.
pub fn sweep_cache() {
    let cache = default_cache_dir();
    for folder in ["", "models", "panels", "references", "gate/builds"] {
        Partial::sweep(&cache.join(folder));
    }
}

pub fn clean_up() {
    CACHE.remove_fallback();
}

/// The bytes of a file or a whole folder. Links are not followed.
pub fn size_on_disk(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => children(path).iter().map(|it| size_on_disk(it)).sum(),
        Ok(found) if found.is_file() => found.len(),
        _ => 0,
    }
}

/// Also counts the file among the command's inputs.
pub fn hash_file(path: &Path) -> Result<String> {
    inputs::note(path)?;
    tokscope_hub::internal::hash_file(path)
}
