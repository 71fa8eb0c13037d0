//! One revision of a repository on the hub, whose files go into the standard cache.

use std::fs::File;
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tokscope_base::text::printable;
use tokscope_engine::internal::AtomicFile;

use super::client::{Client, escaped, escaped_path};
use super::store::Store;
use super::transfer::{Extent, Transfer};
use super::{environment, snapshot};
use crate::repository::Repository;

pub struct Remote<'a> {
    store: &'a Store,
    client: Client,
    id: Repository,
    listing: Listing,
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    rfilename: String,
    #[serde(default)]
    lfs: serde_json::Value,
}

impl<'a> Remote<'a> {
    pub fn connect(store: &'a Store, id: &Repository) -> Result<Self> {
        let client = Client::new(store.events.clone());
        let mut listing = client.listing("models", id, |it: &Listing| {
            !it.sha.is_empty() && it.sha.bytes().all(|byte| byte.is_ascii_alphanumeric())
        })?;
        listing.siblings.retain(|file| {
            Path::new(&file.rfilename).components().all(|part| matches!(part, Component::Normal(_)))
        });
        let remote = Self { store, client, id: id.clone(), listing };
        remote.keep_listing()?;
        Ok(remote)
    }

    fn snapshot_folder(&self) -> Result<PathBuf> {
        Ok(self.store.folder_of(&self.id)?.join("snapshots").join(&self.listing.sha))
    }

    /// With it, a later run can tell without a request whether the snapshot is complete.
    fn keep_listing(&self) -> Result<()> {
        if self.snapshot_folder()?.is_dir() {
            let path = snapshot::listing_path(&self.store.folder_of(&self.id)?, &self.listing.sha);
            // A cache that is read-only still serves what it has.
            let _ = AtomicFile::write(&path, serde_json::to_vec(&self.names())?);
        }
        Ok(())
    }

    pub fn names(&self) -> Vec<String> {
        self.listing.siblings.iter().map(|file| file.rfilename.clone()).collect()
    }

    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        self.fetch_up_to(name, Extent::Whole)
    }

    /// Any of the files can hold a type that cannot be run, so all their headers come first.
    pub fn fetch_weights(&self, names: &[String]) -> Result<Vec<PathBuf>> {
        for name in names.iter().filter(|name| names.len() > 1 && !name.ends_with(".bin")) {
            self.fetch_up_to(name, Extent::Header)?;
        }
        names.iter().map(|name| self.fetch(name)).collect()
    }

    fn fetch_up_to(&self, name: &str, extent: Extent) -> Result<PathBuf> {
        let entry = self.listing.siblings.iter().find(|file| file.rfilename == name);
        let entry =
            entry.with_context(|| format!("the repository has no {name:?}; name one that has"))?;
        let path = self.snapshot_folder()?.join(name);
        if !path.exists() {
            self.download(entry, &path, extent).with_context(|| printable(name))?;
        }
        Ok(path)
    }

    /// Points the revision at this commit. Until then, an older whole model stays in use.
    pub fn finish(&self) -> Result<()> {
        self.keep_listing()?;
        let Repository { revision, .. } = &self.id;
        let path = self.store.folder_of(&self.id)?.join("refs").join(revision);
        let is_current = std::fs::read_to_string(&path).is_ok_and(|it| it == self.listing.sha);
        if !is_current && *revision != self.listing.sha {
            AtomicFile::write(&path, &self.listing.sha)?;
        }
        Ok(())
    }

    fn download(
        &self,
        Entry { rfilename: name, lfs }: &Entry,
        path: &Path,
        extent: Extent,
    ) -> Result<()> {
        let Repository { owner, name: model, revision } = &self.id;
        let url_path =
            format!("{owner}/{model}/resolve/{}/{}", escaped(revision), escaped_path(name));
        let transfer = Transfer::look_up(&self.client, url_path, lfs["sha256"].as_str())?;
        ensure!(
            transfer.commit.as_ref().is_none_or(|commit| *commit == self.listing.sha),
            "the repository has just changed; try again"
        );
        let blobs = self.store.folder_of(&self.id)?.join("blobs");
        let locks = self.store.root()?.join(".locks").join(self.id.folder_name());
        for folder in [&blobs, &locks, path.parent().expect("it is in a snapshot")] {
            let advice =
                || format!("{}: set HF_HOME to a folder that can be written", folder.display());
            std::fs::create_dir_all(folder).with_context(advice)?;
        }
        let lock = File::create(locks.join(format!("{}.lock", transfer.tag)))?;
        lock.lock()?;
        let blob = blobs.join(&transfer.tag);
        if !blob.exists() && !path.exists() {
            transfer.store(name, &blob, extent)?;
        }
        if blob.exists() && !path.exists() {
            let up = "../".repeat(name.split('/').count() + 1);
            link(&blob, path, &format!("{up}blobs/{}", transfer.tag))?;
        }
        Ok(())
    }
}

/// Makes `blob` appear at `path`, from where it is reached by `relative`.
fn link(blob: &Path, path: &Path, relative: &str) -> std::io::Result<()> {
    // A link whose blob was deleted may be in the way.
    let _ = std::fs::remove_file(path);
    // Windows follows a link only if its target has that system's separators.
    let relative: PathBuf = Path::new(relative).components().collect();
    if !environment::flag("HF_HUB_DISABLE_SYMLINKS") && symlink(relative, path).is_ok() {
        return Ok(());
    }
    // Windows lets few users make a symbolic link. FAT and exFAT have neither kind of link.
    std::fs::hard_link(blob, path).or_else(|_| std::fs::rename(blob, path))
}
