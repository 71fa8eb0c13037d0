//! Models named by hub id. The standard Hugging Face cache is tried before the network.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokscope_engine::Model;

#[cfg(feature = "hub")]
use super::download::Remote;
use super::selection::{self, Choice, INDEX, SETTINGS, TOKENIZER};
use crate::console;

#[derive(Clone, Debug, PartialEq)]
pub struct Repository {
    pub owner: String,
    pub name: String,
}

impl std::fmt::Display for Repository {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)
    }
}

impl Repository {
    /// `None` for text that is more likely a mistyped path.
    pub fn parse(text: &str) -> Option<Self> {
        let (owner, name) = text.split_once('/')?;
        let valid = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        let is_file =
            [".gguf", ".safetensors", ".json"].iter().any(|suffix| name.ends_with(suffix));
        (valid(owner) && valid(name) && !is_file)
            .then(|| Self { owner: owner.into(), name: name.into() })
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
                console::warn(format_args!("{self}: using the cached files ({cause:#})"));
                Ok(path)
            }
            (remote, _) => remote.and_then(|remote| fetch_model(&remote, quant)),
        };
        fetched.with_context(|| self.to_string())
    }

    pub fn file(&self, name: &str) -> Result<PathBuf> {
        match self.snapshot().map(|snapshot| snapshot.join(name)).filter(|path| path.exists()) {
            Some(path) => Ok(path),
            None => self
                .connect()
                .and_then(|remote| remote.fetch(name))
                .with_context(|| self.to_string()),
        }
    }

    fn connect(&self) -> Result<Remote> {
        let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        let offline = matches!(offline.as_str(), "1" | "on" | "yes" | "true");
        anyhow::ensure!(!offline, "HF_HUB_OFFLINE is set, so nothing can be downloaded; unset it");
        Remote::connect(self)
    }

    pub fn snapshot(&self) -> Option<PathBuf> {
        let folder = cache_root()?.join(format!("models--{}--{}", self.owner, self.name));
        let commit = std::fs::read_to_string(folder.join("refs/main")).ok()?;
        Some(folder.join("snapshots").join(commit.trim()))
    }
}

fn cache_root() -> Option<PathBuf> {
    let from_env = |name| std::env::var_os(name).map(PathBuf::from);
    from_env("HF_HUB_CACHE").or_else(|| from_env("HUGGINGFACE_HUB_CACHE")).or_else(|| {
        let user_cache =
            || from_env("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        Some(from_env("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")))?.join("hub"))
    })
}

/// A model in the snapshot whose files are all there.
fn cached_model(snapshot: &Path, quant: Option<&str>) -> Option<PathBuf> {
    let subfolders = snapshot.read_dir().ok()?.filter_map(|entry| Some(entry.ok()?.path()));
    let mut places =
        subfolders.filter(|path| quant.is_some() && path.is_dir()).chain([snapshot.to_owned()]);
    places.find_map(|place| {
        let path = selection::in_folder(&place, quant).ok()?;
        let labelled =
            quant.is_some_and(|quant| selection::is_labelled(&path.to_string_lossy(), quant));
        ((labelled || place == snapshot) && Model::open(&path).is_ok()).then_some(path)
    })
}

fn fetch_model(remote: &Remote, quant: Option<&str>) -> Result<PathBuf> {
    let names = remote.names();
    if let Choice::Gguf(parts) = selection::choose(names, quant)? {
        let paths = parts.iter().map(|part| remote.fetch(part)).collect::<Result<Vec<_>>>()?;
        return Ok(paths[0].clone());
    }
    let has = |name: &str| names.iter().any(|listed| listed == name);
    let config = remote.fetch(selection::CONFIG)?;
    for name in SETTINGS.into_iter().skip(1).filter(|name| has(name)) {
        remote.fetch(name)?;
    }
    let weights: BTreeSet<String> = if has("model.safetensors") {
        ["model.safetensors".into()].into()
    } else if has(INDEX) {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let index: Index =
            serde_json::from_slice(&std::fs::read(remote.fetch(INDEX)?)?).context(INDEX)?;
        index.weight_map.into_values().collect()
    } else {
        names
            .iter()
            .filter(|name| name.ends_with(".safetensors") && !name.contains('/'))
            .cloned()
            .collect()
    };
    for name in &weights {
        remote.fetch(name)?;
    }
    Ok(config.parent().context("the cache has no folder")?.to_owned())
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

    fn names(&self) -> &[String] {
        match *self {}
    }

    fn fetch(&self, _: &str) -> Result<PathBuf> {
        match *self {}
    }
}
