//! A model that has been found, with what it was made from.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tokscope_engine::internal::AtomicFile;
use tokscope_engine::{Model, Quant, Tokenizer};

use super::{BUILTIN_NAME, derived, derived_file, selection, tokenizer_file, write_gguf};
use crate::trace::Trace;
use crate::{console, storage};

static BUILTIN_MODEL: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/embedded/model.gguf"));
static BUILTIN_TRACE: &[u8] =
    include_bytes!(concat!(env!("OUT_DIR"), "/embedded/trace.safetensors"));

/// A model that is ready to run.
#[derive(Clone)]
pub struct Located {
    pub model: Model,
    /// As the user wrote it, without the quantization.
    pub name: String,
    /// `None` for the model inside the binary.
    path: Option<PathBuf>,
    /// What it was quantized from, if that was done here.
    pub base: Option<Box<Located>>,
}

impl Located {
    pub(super) fn open(name: String, path: Option<PathBuf>) -> Result<Self> {
        let model = match &path {
            Some(path) => Model::open(path)?,
            None => Model::from_gguf_bytes(BUILTIN_NAME, BUILTIN_MODEL)?,
        };
        Ok(Self { model, name, path, base: None })
    }

    pub(super) fn is_gguf_of(&self, label: &str) -> bool {
        let named = self
            .path
            .as_ref()
            .is_some_and(|path| selection::is_labelled(&path.to_string_lossy(), label));
        self.model.folder().is_none() && (named || self.model.quant_label() == label)
    }

    pub(super) fn quantized(self, quant: Quant) -> Result<Self> {
        let made = derived_file(&self.model, quant)?;
        let path = made.path().to_owned();
        if made.verified().is_none() || Model::open(&path).is_err() {
            console::note(format_args!("quantizing {} to {quant}, once", self.name));
            write_gguf(&self.model, quant, &path)?;
            made.record()?;
            derived::note_source(&path, &format!("{}:{quant}", self.name));
        } else if self.model.tensors().any(|tensor| tensor.dtype().block_len() > 1) {
            let source = self.title();
            console::warn(format_args!("this {quant} was made from {source}, whose losses stay"));
        }
        Ok(Self { base: Some(Box::new(self.clone())), ..Self::open(self.name, Some(path))? })
    }

    /// The name with the quantization, for headings.
    pub fn title(&self) -> String {
        format!("{} ({})", console::printable(&self.name), self.model.quant_label())
    }

    /// What to write after `-m` to get exactly this model again, with no further look-up.
    pub fn argument(&self) -> &Path {
        self.path.as_deref().unwrap_or(BUILTIN_NAME.as_ref())
    }

    /// A path for other programs, for which the built-in model is written out.
    pub fn path_on_disk(&self) -> Result<PathBuf> {
        match &self.path {
            Some(path) => Ok(std::path::absolute(path)?),
            None => written_out("models", "gguf", BUILTIN_MODEL),
        }
    }

    /// The PyTorch trace that comes with the built-in model.
    pub fn builtin_trace(&self) -> Result<Option<Trace>> {
        self.path
            .is_none()
            .then(|| Trace::from_bytes("the built-in reference", BUILTIN_TRACE.into()))
            .transpose()
    }

    /// The same as a file.
    pub fn builtin_trace_on_disk(&self) -> Result<Option<PathBuf>> {
        let write = || written_out("references", "safetensors", BUILTIN_TRACE);
        self.path.is_none().then(write).transpose()
    }

    /// The tokenizer that `--tokenizer` names, or else the model's own.
    pub fn tokenizer(&self, chosen: Option<&str>) -> Result<Tokenizer> {
        match (chosen, &self.base) {
            (Some(chosen), _) => Ok(Tokenizer::open(tokenizer_file(chosen)?)?),
            (None, Some(base)) => base.tokenizer(None),
            (None, None) => Ok(self.model.tokenizer()?),
        }
    }
}

/// Writes a file of the binary into the cache, for other programs.
fn written_out(folder: &str, ending: &str, bytes: &[u8]) -> Result<PathBuf> {
    let id = xxhash_rust::xxh3::xxh3_128(bytes);
    let path = storage::cached_path(&format!("{folder}/{id:032x}.{ending}"))?;
    if !std::fs::read(&path).is_ok_and(|found| found == bytes) {
        AtomicFile::write(&path, bytes)?;
    }
    Ok(path)
}
