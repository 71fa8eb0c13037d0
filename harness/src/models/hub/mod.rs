//! Models named by hub id. The standard Hugging Face cache is tried before the network.

pub mod cache;
#[cfg(feature = "hub")]
mod client;
mod environment;
#[cfg(feature = "hub")]
mod remote;
#[cfg(feature = "hub")]
mod retry;
#[cfg(feature = "hub")]
mod screening;
mod snapshot;
#[cfg(feature = "hub")]
mod token;
#[cfg(feature = "hub")]
mod transfer;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use tokscope_engine::{Config, Quant};

use super::selection::{self, Choice, TOKENIZER, VOCABULARIES, adapter};
use crate::console;
#[cfg(feature = "hub")]
use remote::Remote;
use snapshot::Snapshot;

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
        let path = self.find_model(quant, is_derived).with_context(|| self.to_string())?;
        if path.is_file() && self.snapshot().is_some_and(|snapshot| snapshot.has_adapter()) {
            adapter::warn_beside_gguf(self);
        }
        Ok(path)
    }

    fn find_model(
        &self,
        quant: Option<&str>,
        is_derived: impl Fn(&Path) -> bool,
    ) -> Result<PathBuf> {
        let fetch = |remote: Remote| fetch_model(&remote, quant);
        let Some(snapshot) = self.snapshot() else { return fetch(self.connect()?) };
        let path = match snapshot.model(quant) {
            Ok(path) => path,
            Err(problem) => {
                let both = |cause| anyhow!("{cause:#}. Of the cached files: {problem:#}");
                return fetch(self.connect().map_err(both)?);
            }
        };
        let is_the_choice = match (path.is_dir(), quant) {
            (true, None) => true,
            (false, Some(quant)) if selection::is_labelled(&path.to_string_lossy(), quant) => true,
            (is_checkpoint, _) => snapshot
                .would_choose(&path, quant)
                .unwrap_or_else(|| is_checkpoint && is_derived(&path)),
        };
        let missing = if path.is_dir() { snapshot.missing() } else { Vec::new() };
        if is_the_choice && missing.is_empty() {
            return Ok(path);
        }
        let cause = match self.connect().map(fetch) {
            Ok(Err(cause)) if is_the_choice => {
                // The hub may have shown that the cached weights are not the whole model.
                if self.snapshot().is_none_or(|snapshot| snapshot.model(quant).is_err()) {
                    return Err(cause);
                }
                cause
            }
            Ok(fetched) => return fetched,
            Err(cause) => cause,
        };
        self.warn_of_cached(&snapshot, &missing, &cause);
        Ok(path)
    }

    /// `cause` is why the hub gave nothing better.
    fn warn_of_cached(&self, snapshot: &Snapshot, missing: &[&str], cause: &anyhow::Error) {
        if offline_reason().is_none() {
            console::warn(format_args!("{self}: using the cached files ({cause:#})"));
        }
        if !missing.is_empty() {
            let has = if snapshot.is_listed() { "has" } else { "may have" };
            console::warn(format_args!(
                "{self}: the cache lacks {}, which the repository {has}, so the chat template, \
                 special tokens or stop tokens may be wrong; run the command once with the hub in reach",
                missing.join(", ")
            ));
        }
    }

    /// Fetches what the revision now stands for, whatever is cached. Offline, it does nothing.
    pub fn update(&self, quant: Option<&str>) -> Result<()> {
        if offline_reason().is_none() {
            let fetched = self.connect().and_then(|remote| fetch_model(&remote, quant));
            fetched.with_context(|| self.to_string())?;
        }
        Ok(())
    }

    /// The folder that holds the tokenizer and its settings.
    pub fn tokenizer(&self) -> Result<PathBuf> {
        let fetch = |remote: Remote| {
            let names = remote.names();
            let listed = VOCABULARIES.into_iter().find(|name| names.iter().any(|it| it == name));
            let folder = fetch_settings(&remote, listed.unwrap_or(TOKENIZER))?;
            remote.finish().map(|()| folder)
        };
        let fetch = || self.connect().and_then(fetch);
        let has_vocabulary = |snapshot: &Snapshot| {
            VOCABULARIES.iter().any(|name| snapshot.folder.join(name).exists())
        };
        let Some(snapshot) = self.snapshot().filter(has_vocabulary) else {
            return fetch().with_context(|| self.to_string());
        };
        let mut missing = snapshot.missing();
        missing.retain(|name| ![selection::CONFIG, "generation_config.json"].contains(name));
        if !missing.is_empty() {
            match fetch() {
                Ok(folder) => return Ok(folder),
                Err(cause) => self.warn_of_cached(&snapshot, &missing, &cause),
            }
        }
        Ok(snapshot.folder)
    }

    fn connect(&self) -> Result<Remote> {
        match offline_reason() {
            Some(setting) => bail!("it is not in the cache, and {setting} forbids a download"),
            None => Remote::connect(self),
        }
    }
}

static OFFLINE: std::sync::OnceLock<()> = std::sync::OnceLock::new();

pub fn go_offline() {
    OFFLINE.get_or_init(|| ());
}

/// The setting that forbids requests, if one does.
fn offline_reason() -> Option<&'static str> {
    let mut names = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter();
    // The first that is set decides, even if it says no.
    let set = names.find_map(|name| Some((name, environment::variable(name)?)));
    let variable = set.filter(|(_, value)| environment::is_true(value)).map(|(name, _)| name);
    OFFLINE.get().map(|()| "--offline").or(variable)
}

/// A model that cannot be run is refused before its weights are fetched.
fn fetch_model(remote: &Remote, quant: Option<&str>) -> Result<PathBuf> {
    let (names, find) = (remote.names(), |name: &str| remote.fetch(name));
    let path = match selection::choose(&names, quant, &find)? {
        Choice::Gguf(parts) => {
            if let Some(label) = selection::unsupported_label(&parts[0]) {
                bail!(
                    "{} has the type {label}, which is not implemented, so it was not downloaded; \
                     choose another, such as :Q2_K, :IQ4_XS, :Q4_K_M or :Q8_0",
                    console::printable(&parts[0])
                );
            }
            check_makeable(quant.filter(|quant| !selection::is_labelled(&parts[0], quant)))?;
            remote.fetch_weights(&parts)?.swap_remove(0)
        }
        Choice::Checkpoint(format) => {
            check_makeable(quant)?;
            Config::of_folder(selection::folder_of(&remote.fetch(selection::CONFIG)?))?;
            let weights = Vec::from_iter(format.weight_files(&names, &find)?);
            let folder = fetch_settings(remote, selection::CONFIG)?;
            remote.fetch_weights(&weights)?;
            folder
        }
    };
    remote.finish().map(|()| path)
}

/// For a type that the repository does not have, and that would be made from what it has.
fn check_makeable(quant: Option<&str>) -> Result<()> {
    let parsed = quant.map(str::parse::<Quant>).transpose();
    parsed.map(drop).context("the repository has no file of this type, and none can be made")
}

/// Returns their folder.
fn fetch_settings(remote: &Remote, needed: &str) -> Result<PathBuf> {
    let (path, names) = (remote.fetch(needed)?, remote.names());
    for name in selection::settings_among(|name| names.iter().any(|listed| listed == name)) {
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
        bail!("this build cannot download; copy the model here, or build with the `hub` feature")
    }

    fn names(&self) -> Vec<String> {
        match *self {}
    }

    fn fetch(&self, _: &str) -> Result<PathBuf> {
        match *self {}
    }

    fn fetch_weights(&self, _: &[String]) -> Result<Vec<PathBuf>> {
        match *self {}
    }

    fn finish(&self) -> Result<()> {
        match *self {}
    }
}
