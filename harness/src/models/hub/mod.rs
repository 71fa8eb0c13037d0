//! Models named by hub id. The standard Hugging Face cache is tried before the network.

pub mod cache;
#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod remote;
#[cfg(feature = "hub")]
mod transfer;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tokscope_engine::{Config, Model};

use super::selection::{self, Choice, SETTINGS, TOKENIZER};
use crate::{console, storage};
#[cfg(feature = "hub")]
use remote::Remote;

#[cfg(feature = "hub")]
pub use client::system_certificates;

const DEFAULT_REVISION: &str = "main";

#[derive(Clone, Debug, PartialEq)]
pub struct Repository {
    owner: String,
    name: String,
    revision: String,
}

impl std::fmt::Display for Repository {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
        if self.revision == DEFAULT_REVISION { Ok(()) } else { write!(f, "@{}", self.revision) }
    }
}

fn is_name(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

impl Repository {
    /// `owner/name` or `owner/name@revision`. `None` for text that is more likely a mistyped path.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, DEFAULT_REVISION));
        let (owner, name) = id.split_once('/')?;
        let is_file =
            [".gguf", ".safetensors", ".json", ".bin"].iter().any(|suffix| name.ends_with(suffix));
        (is_name(owner) && is_name(name) && !is_file && revision.split('/').all(is_name))
            .then(|| Self { owner: owner.into(), name: name.into(), revision: revision.into() })
    }

    /// The path to open. `is_derived` says whether a checkpoint has already been quantized here,
    /// which shows that the repository has no such file.
    pub fn model(
        &self,
        quant: Option<&str>,
        is_derived: impl Fn(&Path) -> bool,
    ) -> Result<PathBuf> {
        let cached = self.snapshot().and_then(|snapshot| cached_model(&snapshot, quant));
        let settled = |path: &&PathBuf| match (path.is_dir(), quant) {
            (true, _) => path.join(TOKENIZER).exists() && (quant.is_none() || is_derived(path)),
            (false, Some(quant)) => selection::is_labelled(&path.to_string_lossy(), quant),
            (false, None) => false,
        };
        if let Some(path) = cached.as_ref().filter(settled) {
            return Ok(path.clone());
        }
        let fetched = match (self.connect(), cached) {
            (Err(cause), Some(path)) => {
                if !is_offline() {
                    console::warn(format_args!("{self}: using the cached files ({cause:#})"));
                }
                Ok(path)
            }
            (remote, _) => remote.and_then(|remote| fetch_model(&remote, quant)),
        };
        fetched.with_context(|| self.to_string())
    }

    /// Fetches what the revision now stands for, whatever is cached. Offline, it does nothing.
    pub fn update(&self, quant: Option<&str>) -> Result<()> {
        if !is_offline() {
            let fetched = self.connect().and_then(|remote| fetch_model(&remote, quant));
            fetched.with_context(|| self.to_string())?;
        }
        Ok(())
    }

    /// The folder that holds the tokenizer and its settings.
    pub fn tokenizer(&self) -> Result<PathBuf> {
        if let Some(folder) = self.snapshot().filter(|folder| folder.join(TOKENIZER).exists()) {
            return Ok(folder);
        }
        let fetch = |remote: Remote| {
            let folder = fetch_settings(&remote, TOKENIZER)?;
            remote.finish().map(|()| folder)
        };
        self.connect().and_then(fetch).with_context(|| self.to_string())
    }

    fn connect(&self) -> Result<Remote> {
        ensure!(
            !is_offline(),
            "it is not in the cache, and HF_HUB_OFFLINE or --offline forbids a download"
        );
        Remote::connect(self)
    }
}

static OFFLINE: std::sync::OnceLock<()> = std::sync::OnceLock::new();

pub fn go_offline() {
    OFFLINE.get_or_init(|| ());
}

fn is_offline() -> bool {
    let setting = cache::variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
    OFFLINE.get().is_some() || matches!(setting.as_str(), "1" | "on" | "yes" | "true")
}

/// A model in the snapshot whose files are all there.
fn cached_model(snapshot: &Path, quant: Option<&str>) -> Option<PathBuf> {
    let subfolders = storage::children(snapshot).into_iter();
    let mut places =
        subfolders.filter(|path| quant.is_some() && path.is_dir()).chain([snapshot.to_owned()]);
    places.find_map(|place| {
        let path = selection::in_folder(&place, quant).ok()?;
        let labelled =
            quant.is_some_and(|quant| selection::is_labelled(&path.to_string_lossy(), quant));
        let is_whole = || {
            Model::open(&path).is_ok() || selection::pickles(&path).is_ok_and(|it| !it.is_empty())
        };
        ((labelled || place == snapshot) && is_whole()).then_some(path)
    })
}

fn fetch_model(remote: &Remote, quant: Option<&str>) -> Result<PathBuf> {
    let names = remote.names();
    let path = match selection::choose(&names, quant)? {
        Choice::Gguf(parts) => {
            let paths = parts.iter().map(|part| remote.fetch(part)).collect::<Result<Vec<_>>>()?;
            paths[0].clone()
        }
        Choice::Checkpoint(format) => {
            let folder = fetch_settings(remote, selection::CONFIG)?;
            // A model that cannot be run is refused before its weights are fetched.
            Config::of_folder(&folder)?;
            for name in format.weight_files(&names, |index| remote.fetch(index))? {
                remote.fetch(&name)?;
            }
            folder
        }
    };
    remote.finish().map(|()| path)
}

/// Returns their folder.
fn fetch_settings(remote: &Remote, needed: &str) -> Result<PathBuf> {
    let (path, names) = (remote.fetch(needed)?, remote.names());
    for name in SETTINGS.into_iter().filter(|name| names.iter().any(|listed| listed == name)) {
        remote.fetch(name)?;
    }
    Ok(path.parent().context("the cache has no folder")?.to_owned())
}

/// Without the `hub` feature there is never a connection.
#[cfg(not(feature = "hub"))]
enum Remote {}

#[cfg(not(feature = "hub"))]
impl Remote {
    fn connect(_: &Repository) -> Result<Self> {
        anyhow::bail!(
            "this build cannot download; copy the model here, or build with the `hub` feature"
        )
    }

    fn names(&self) -> Vec<String> {
        match *self {}
    }

    fn fetch(&self, _: &str) -> Result<PathBuf> {
        match *self {}
    }

    fn finish(&self) -> Result<()> {
        match *self {}
    }
}
