//! Lists and removes what we have made in the cache folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokscope_engine::default_cache_dir;
use tokscope_engine::internal::AtomicFile;

use crate::storage::{self, children, is_hex};

/// Each folder, and what it holds.
const KINDS: [(&str, &str); 6] = [
    ("models", "a converted model"),
    ("panels", "weights in the kernels' layout"),
    ("references", "PyTorch traces"),
    ("python", "the PyTorch environment"),
    ("gate", "the gate's builds"),
    ("ids", "hashes of large files"),
];

/// A model that we made, or everything else of one kind.
#[derive(serde::Serialize)]
pub struct Derived {
    pub name: String,
    pub holds: String,
    pub bytes: u64,
    #[serde(skip)]
    paths: Vec<PathBuf>,
}

fn source_note(made: &Path) -> PathBuf {
    made.with_added_extension("source")
}

/// For the listing, which can do without.
pub fn note_source(made: &Path, source: &str) {
    let _ = AtomicFile::write(&source_note(made), source);
}

/// The cache folder may be one that holds the user's files too.
fn is_ours(kind: &str, path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.split(['-', '.']).next().unwrap_or_default();
    match kind {
        "gate" => ["tree", "target", "builds", "index", "lock"].contains(&stem),
        _ => is_hex(stem, 32) || is_hex(stem, 16) || name.starts_with(".partial-"),
    }
}

pub fn list() -> Vec<Derived> {
    let mut found = Vec::new();
    let mut add = |name: String, holds: String, paths: Vec<PathBuf>| {
        let bytes = paths.iter().map(|path| storage::size_on_disk(path)).sum();
        found.push(Derived { name, holds, bytes, paths });
    };
    for (kind, holds) in KINDS {
        let mut paths = children(&default_cache_dir().join(kind));
        paths.retain(|path| is_ours(kind, path));
        if kind != "models" && !paths.is_empty() {
            add(kind.into(), holds.into(), std::mem::take(&mut paths));
        }
        for path in paths.into_iter().filter(|it| it.extension().is_none_or(|it| it != "source")) {
            let source = storage::read_text(&source_note(&path), 4096);
            let name = format!("{kind}/{}", path.file_name().unwrap_or_default().display());
            add(name, source.unwrap_or(holds.into()), vec![source_note(&path), path]);
        }
    }
    found
}

impl Derived {
    /// By its own name, by its source, by its kind, or by `all`.
    pub fn is_called(&self, name: &str) -> bool {
        let kind = self.name.split('/').next().unwrap_or_default();
        [&self.name, &self.holds, kind, "all"].iter().any(|it| it.eq_ignore_ascii_case(name))
    }

    pub fn remove(&self) -> Result<()> {
        for path in &self.paths {
            match path.symlink_metadata() {
                Ok(found) if found.is_dir() => std::fs::remove_dir_all(path),
                Ok(_) => std::fs::remove_file(path),
                Err(_) => Ok(()),
            }
            .with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Ok(())
    }
}
