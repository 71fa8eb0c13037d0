//! Turns what the user wrote after `-m` into a model.

pub mod derived;
pub mod draft;
pub mod hub;
mod located;
mod pickle;
pub mod selection;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tokscope_engine::internal::{Bytes, Checksum};
use tokscope_engine::{Model, Quant};
use xxhash_rust::xxh3::Xxh3;

use crate::outputs::inputs;
use crate::{console, storage};
use hub::Repository;
pub use located::Located;

pub const BUILTIN_NAME: &str = "built-in";

/// A model as the user named it: a place, and perhaps a quantization.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    place: Place,
    quant: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
enum Place {
    Builtin,
    Local(PathBuf),
    Hub(Repository),
}

impl ModelSpec {
    pub fn parse(text: Option<&str>) -> Result<Self> {
        let text = text.unwrap_or(BUILTIN_NAME);
        let is_label = |label: &str| {
            !label.is_empty()
                && label.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
        };
        let (place, quant) = match text.rsplit_once(':') {
            Some((place, quant)) if is_label(quant) && !Path::new(text).exists() => {
                (place, Some(quant.to_ascii_uppercase()))
            }
            _ => (text, None),
        };
        let place = if place == BUILTIN_NAME || (place.is_empty() && quant.is_some()) {
            Place::Builtin
        } else if Path::new(place).exists() {
            Place::Local(place.into())
        } else if let Some(repository) = Repository::parse(place) {
            Place::Hub(repository)
        } else {
            bail!(
                "{}: no such file or folder; expected a .gguf or .safetensors file, a Hugging Face \
                 folder, or a hub id of the form owner/name",
                console::printable(place)
            );
        };
        Ok(Self { place, quant })
    }

    pub fn with_quant(&self, quant: &str) -> Self {
        Self { place: self.place.clone(), quant: Some(quant.to_ascii_uppercase()) }
    }

    pub fn at_revision(self, revision: &str) -> Result<Self> {
        let name = self.name();
        ensure!(
            matches!(self.place, Place::Hub(_)) && !name.contains('@'),
            "--revision needs a hub id without a revision of its own, not {name}"
        );
        let repository = Repository::parse(&format!("{name}@{revision}")).with_context(|| {
            format!("found the revision {revision:?}, expected a branch, a tag or a commit")
        })?;
        Ok(Self { place: Place::Hub(repository), ..self })
    }

    /// Asks the hub for the latest files, which `locate` does only if some are missing.
    pub fn update(&self) -> Result<()> {
        match &self.place {
            Place::Hub(repository) => repository.update(self.quant()),
            _ => Ok(()),
        }
    }

    pub fn quant(&self) -> Option<&str> {
        self.quant.as_deref()
    }

    pub fn name(&self) -> String {
        match &self.place {
            Place::Builtin => BUILTIN_NAME.into(),
            Place::Local(path) => path.display().to_string(),
            Place::Hub(repository) => repository.to_string(),
        }
    }

    /// Downloads and quantizes as needed.
    pub fn locate(&self) -> Result<Located> {
        let path = match &self.place {
            Place::Builtin => None,
            Place::Local(folder) if folder.is_dir() => {
                Some(selection::in_folder(folder, self.quant())?)
            }
            Place::Local(file) => Some(file.clone()),
            Place::Hub(repository) => {
                Some(repository.model(self.quant(), |folder| self.is_derived_from(folder))?)
            }
        };
        path.iter().try_for_each(|path| self.note_inputs(path))?;
        let readable = path.as_deref().map(pickle::readable).transpose()?;
        let found = Located::open(self.name(), readable.clone());
        let found = match path.filter(|path| Some(path) != readable.as_ref()) {
            Some(source) => {
                found.with_context(|| format!("{}, once converted", source.display()))?
            }
            None => found?,
        };
        match self.quant() {
            Some(label) if !found.is_gguf_of(label) => found.quantized(label.parse()?),
            _ => Ok(found),
        }
    }

    /// Covers the files that belong to the model at `path`, but that this command may not read.
    fn note_inputs(&self, path: &Path) -> Result<()> {
        let is_checkpoint = path.extension().is_some_and(|it| it == "safetensors" || it == "bin");
        match &self.place {
            Place::Local(folder) if folder.is_dir() => inputs::note_model_folder(folder),
            _ if path.is_dir() => inputs::note_model_folder(path),
            _ if is_checkpoint => inputs::note_model_folder(selection::folder_of(path)),
            _ => inputs::note_settings_in(selection::folder_of(path)),
        }
    }

    fn is_derived_from(&self, folder: &Path) -> bool {
        let quant = self.quant().and_then(|label| label.parse().ok());
        let made = quant
            .zip(Model::open(folder).ok())
            .and_then(|(quant, model)| derived_file(&model, quant).ok());
        made.is_some_and(|made| made.path().exists())
    }
}

/// The `tokenizer.json` that a file, a folder or a hub id stands for. If that is missing, the engine
/// reads an older form beside it.
pub fn tokenizer_file(name: &str) -> Result<PathBuf> {
    let path = Path::new(name);
    if path.exists() {
        return Ok(if path.is_dir() { path.join(selection::TOKENIZER) } else { path.to_owned() });
    }
    let missing = || {
        format!(
            "{name}: no such file; expected a tokenizer.json, its folder, or a hub id of the form owner/name"
        )
    };
    Ok(Repository::parse(name).with_context(missing)?.tokenizer()?.join(selection::TOKENIZER))
}

pub fn parameters(model: &Model) -> usize {
    model.tensors().map(|tensor| tensor.rows() * tensor.columns()).sum()
}

pub fn weight_bytes(model: &Model) -> usize {
    model.tensors().map(|tensor| tensor.size_bytes()).sum()
}

pub fn write_gguf(model: &Model, quant: Quant, path: &Path) -> Result<()> {
    let bar = console::byte_progress(&quant.to_string());
    let warnings = model.write_gguf(quant, path, |done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    })?;
    bar.finish_and_clear();
    warnings.iter().for_each(console::warn);
    Ok(())
}

/// A hash of all that a file made from `model` depends on: its weights, settings and tokenizer.
pub fn source_id(model: &Model) -> String {
    let mut hasher = Xxh3::new();
    hasher.update(model.content_id(Some(&tokscope_engine::default_cache_dir())).as_bytes());
    if let Some(folder) = model.folder() {
        hash_settings(folder, &mut hasher);
    }
    hasher.update(env!("CARGO_PKG_VERSION").as_bytes());
    format!("{:032x}", hasher.digest128())
}

/// A file that is too long or cannot be read is left out, and the engine refuses it if it is needed.
pub fn hash_settings(folder: &Path, hasher: &mut Xxh3) {
    for name in selection::settings_in(folder) {
        let bytes = Bytes::map(&folder.join(name)).ok();
        if let Some(bytes) = bytes.filter(|it| it.len() <= selection::LONGEST_SETTINGS) {
            hasher.update(&bytes);
        }
    }
}

fn derived_file(model: &Model, quant: Quant) -> Result<Checksum> {
    storage::cached_file(&format!("models/{}-{quant}.gguf", source_id(model)))
}
