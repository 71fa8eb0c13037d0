//! The standard Hugging Face cache, which other programs share.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Repository;

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn home() -> Option<PathBuf> {
    let user_cache = variable("XDG_CACHE_HOME").map(PathBuf::from);
    let user_cache = user_cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(user_cache?.join("huggingface")))
}

pub fn root() -> Result<PathBuf> {
    let named = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
    let root = named.map(PathBuf::from).or_else(|| Some(home()?.join("hub")));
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

    /// The folder of the commit that the revision last stood for.
    pub fn snapshot(&self) -> Option<PathBuf> {
        let folder = self.folder().ok()?;
        let known = std::fs::read_to_string(folder.join("refs").join(&self.revision));
        let commit = known.as_deref().map_or(self.revision.as_str(), str::trim);
        Some(folder.join("snapshots").join(commit)).filter(|path| path.is_dir())
    }
}
