//! The standard Hugging Face cache, which other programs share.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::snapshot::Snapshot;
use super::{Repository, environment};

pub fn home() -> Option<PathBuf> {
    let user_cache = environment::path("XDG_CACHE_HOME");
    let user_cache = user_cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    environment::path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")))
}

pub fn root() -> Result<PathBuf> {
    let named = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"].into_iter().find_map(environment::path);
    let root = named.or_else(|| Some(home()?.join("hub")));
    root.context("found no home folder; set HF_HOME to a folder for downloads")
}

/// Every repository of models, with its folder.
pub fn repositories() -> Result<Vec<(Repository, PathBuf)>> {
    let named = |folder: PathBuf| {
        let name = folder.file_name()?.to_str()?.strip_prefix("models--")?;
        Some((Repository::parse(&name.replacen("--", "/", 1))?, folder))
    };
    Ok(crate::storage::children(&root()?).into_iter().filter_map(named).collect())
}

impl Repository {
    pub(super) fn folder_name(&self) -> String {
        format!("models--{}--{}", self.owner, self.name)
    }

    pub(super) fn folder(&self) -> Result<PathBuf> {
        Ok(root()?.join(self.folder_name()))
    }

    /// The commit that the revision last stood for.
    pub(super) fn snapshot(&self) -> Option<Snapshot> {
        let folder = self.folder().ok()?;
        let known = std::fs::read_to_string(folder.join("refs").join(&self.revision));
        let commit = known.as_deref().map_or(self.revision.as_str(), str::trim);
        Snapshot::open(&folder, commit)
    }
}
