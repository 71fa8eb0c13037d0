//! The standard Hugging Face cache, which other programs share.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::environment;
use super::snapshot::Snapshot;
use crate::events::Events;
use crate::files::children;
use crate::repository::Repository;

#[derive(Clone)]
pub struct Store {
    /// `None` for where the environment puts it.
    pub folder: Option<PathBuf>,
    /// What to call the option that forbids requests, if it is set.
    pub offline: Option<&'static str>,
    pub events: Events,
}

impl Store {
    pub fn root(&self) -> Result<PathBuf> {
        let named =
            || ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"].into_iter().find_map(environment::path);
        let root =
            self.folder.clone().or_else(named).or_else(|| Some(environment::home()?.join("hub")));
        root.context("found no home folder; set HF_HOME to a folder for downloads")
    }

    /// Every repository of models, with its folder.
    pub fn repositories(&self) -> Result<Vec<(Repository, PathBuf)>> {
        let named = |folder: PathBuf| {
            let name = folder.file_name()?.to_str()?.strip_prefix("models--")?;
            Some((Repository::parse(&name.replacen("--", "/", 1))?, folder))
        };
        Ok(children(&self.root()?).into_iter().filter_map(named).collect())
    }

    pub fn folder_of(&self, id: &Repository) -> Result<PathBuf> {
        Ok(self.root()?.join(id.folder_name()))
    }

    /// The commit that the revision last stood for.
    pub fn snapshot(&self, id: &Repository) -> Option<Snapshot> {
        let folder = self.folder_of(id).ok()?;
        let known = std::fs::read_to_string(folder.join("refs").join(&id.revision));
        let commit = known.as_deref().map_or(id.revision.as_str(), str::trim);
        Snapshot::open(&folder, commit)
    }

    /// The setting that forbids requests, if one does.
    pub fn offline_reason(&self) -> Option<&'static str> {
        let mut names = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter();
        // The first that is set decides, even if it says no.
        let set = names.find(|name| environment::variable(name).is_some());
        self.offline.or(set.filter(|name| environment::flag(name)))
    }
}
