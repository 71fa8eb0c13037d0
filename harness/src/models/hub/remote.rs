//! One revision of a repository on the hub, whose files go into the standard cache.

use std::fs::File;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tokscope_engine::internal::AtomicFile;

use super::client::{Client, escaped};
use super::transfer::Transfer;
use super::{Repository, cache};

const LONGEST_LISTING: u64 = 64 << 20;

pub struct Remote {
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

impl Remote {
    pub fn connect(id: &Repository) -> Result<Self> {
        let client = Client::new();
        let revision = match id.revision.as_str() {
            super::DEFAULT_REVISION => String::new(),
            other => format!("/revision/{}", escaped(other)),
        };
        let path = format!("api/models/{}/{}{revision}?blobs=true", id.owner, id.name);
        let body = client.send(client.get(&path))?.into_body();
        let text = body.into_with_config().limit(LONGEST_LISTING).read_to_vec()?;
        let listing = serde_json::from_slice(&text).ok().filter(|it: &Listing| {
            !it.sha.is_empty() && it.sha.bytes().all(|byte| byte.is_ascii_alphanumeric())
        });
        let mut listing = listing
            .context("the answer is not a list of files; check that HF_ENDPOINT is a hub")?;
        listing.siblings.retain(|file| {
            Path::new(&file.rfilename).components().all(|part| matches!(part, Component::Normal(_)))
        });
        Ok(Self { client, id: id.clone(), listing })
    }

    pub fn names(&self) -> Vec<String> {
        self.listing.siblings.iter().map(|file| file.rfilename.clone()).collect()
    }

    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        let entry = self.listing.siblings.iter().find(|file| file.rfilename == name);
        let entry =
            entry.with_context(|| format!("the repository has no {name:?}; name one that has"))?;
        let path = self.id.folder()?.join("snapshots").join(&self.listing.sha).join(name);
        if !path.exists() {
            self.download(entry, &path).with_context(|| name.to_owned())?;
        }
        Ok(path)
    }

    /// Points the revision at this commit. Until then, an older whole model stays in use.
    pub fn finish(&self) -> Result<()> {
        let Repository { revision, .. } = &self.id;
        let path = self.id.folder()?.join("refs").join(revision);
        let is_current = std::fs::read_to_string(&path).is_ok_and(|it| it == self.listing.sha);
        if !is_current && *revision != self.listing.sha {
            AtomicFile::write(&path, &self.listing.sha)?;
        }
        Ok(())
    }

    fn download(&self, Entry { rfilename: name, lfs }: &Entry, path: &Path) -> Result<()> {
        let Repository { owner, name: model, revision } = &self.id;
        let parts: Vec<_> = name.split('/').map(escaped).collect();
        let url_path = format!("{owner}/{model}/resolve/{}/{}", escaped(revision), parts.join("/"));
        let transfer = Transfer::look_up(&self.client, url_path, lfs["sha256"].as_str())?;
        ensure!(
            transfer.commit.as_ref().is_none_or(|commit| *commit == self.listing.sha),
            "the repository has just changed; run the command again"
        );
        let blobs = self.id.folder()?.join("blobs");
        let locks = cache::root()?.join(".locks").join(self.id.folder_name());
        for folder in [&blobs, &locks, path.parent().expect("it is in a snapshot")] {
            let advice =
                || format!("{}: set HF_HOME to a folder that can be written", folder.display());
            std::fs::create_dir_all(folder).with_context(advice)?;
        }
        let lock = File::create(locks.join(format!("{}.lock", transfer.tag)))?;
        lock.lock()?;
        let blob = blobs.join(&transfer.tag);
        if !blob.exists() {
            transfer.store(name, &blob)?;
        }
        if !path.exists() {
            // A link whose blob was deleted may be in the way.
            let _ = std::fs::remove_file(path);
            #[cfg(unix)]
            std::os::unix::fs::symlink(
                "../".repeat(parts.len() + 1) + "blobs/" + &transfer.tag,
                path,
            )?;
            #[cfg(not(unix))]
            std::fs::hard_link(&blob, path)?;
        }
        Ok(())
    }
}
