//! Downloads from the Hugging Face hub into its standard cache.

use std::path::{Component, Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::ProgressBar;

use super::hub::Repository;
use crate::console;

pub struct Remote {
    repository: HFRepositorySync<RepoTypeModel>,
    names: Vec<String>,
    /// The cached folder, if it is of the repository's latest commit.
    snapshot: Option<PathBuf>,
}

impl Remote {
    pub fn connect(id: &Repository) -> Result<Self> {
        let client = HFClient::builder().retry_max_attempts(2).build_sync().map_err(explain)?;
        let repository = client.model(&id.owner, &id.name);
        let info = repository.info().send().map_err(explain)?;
        let snapshot =
            id.snapshot().filter(|folder| info.sha.is_some_and(|commit| folder.ends_with(commit)));
        let files = info.siblings.unwrap_or_default();
        let inside = |name: &String| {
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
        };
        Ok(Self {
            repository,
            snapshot,
            names: files.into_iter().map(|file| file.rfilename).filter(inside).collect(),
        })
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        ensure!(
            self.names.iter().any(|listed| listed == name),
            "the repository has no {name:?}; name one that has"
        );
        if let Some(cached) =
            self.snapshot.as_ref().map(|folder| folder.join(name)).filter(|path| path.exists())
        {
            return Ok(cached);
        }
        let bar = console::byte_progress(name);
        let path = self.repository.download_file().filename(name).progress(Bar(bar.clone())).send();
        bar.finish_and_clear();
        path.map_err(explain)
    }
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                if self.0.is_hidden() {
                    let size = console::size(*total_bytes as usize);
                    console::note(format_args!("fetching {} ({size})", self.0.message()));
                }
                self.0.set_length(*total_bytes);
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.0.set_position(*bytes_completed)
            }
            DownloadEvent::Complete => {}
        }
    }
}

fn explain(cause: HFError) -> anyhow::Error {
    match cause {
        HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            anyhow!(
                "no such file or folder here, and the hub has no such model or refuses it; check the \
             spelling, and set HF_TOKEN if it is private or gated"
            )
        }
        other => anyhow!(
            "cannot download ({other}); check the network, HF_ENDPOINT and the free disk space"
        ),
    }
}
