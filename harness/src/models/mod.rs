//! The command's side of naming a model: the built-in model, `--offline`, the conversion of
//! PyTorch's files, and the guard on inputs.

pub mod builtin;
pub mod derived;
pub mod draft;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};
use tokscope_engine::Model;
use tokscope_engine::internal::{self, Bytes};
pub use tokscope_hub::internal::BUILTIN_NAME;
use tokscope_hub::internal::folder_of;
use tokscope_hub::{Hub, HubOptions};
pub use tokscope_hub::{Located, ModelSpec};

use crate::inputs;
use crate::{console, python, storage};

static OFFLINE: AtomicBool = AtomicBool::new(false);

pub static HUB: LazyLock<Hub> = LazyLock::new(|| {
    let mut options = hub_options();
    options.offline = OFFLINE.load(Ordering::SeqCst);
    options.offline_name = "--offline";
    Hub::with_cache(storage::CACHE.clone(), options)
});

/// Shows progress, knows the built-in model, and converts PyTorch's files.
pub fn hub_options() -> HubOptions {
    let mut options = HubOptions::default();
    options.on_event = Some(Arc::new(console::show_event));
    options.builtin_model = Some(builtin::MODEL);
    options.convert_pickles = Some(unpickle);
    options
}

/// Call it before the first use of [`HUB`].
pub fn go_offline() {
    OFFLINE.store(true, Ordering::SeqCst);
}

fn unpickle(folder: &Path, pickles: &[PathBuf]) -> Result<()> {
    let paths = [folder].into_iter().chain(pickles.iter().map(PathBuf::as_path));
    python::run_script(
        "unpickle.py",
        paths.map(std::path::absolute).collect::<Result<Vec<_>, _>>()?,
    )
}

/// `name` is what the user wrote after `-m`.
pub fn open(name: &str) -> Result<Located> {
    locate(&name.parse()?)
}

/// Downloads and quantizes as needed.
pub fn locate(spec: &ModelSpec) -> Result<Located> {
    HUB.load(spec, fetch(spec)?)
}

/// Downloads as needed, and opens nothing. `None` for the built-in model.
pub fn fetch(spec: &ModelSpec) -> Result<Option<PathBuf>> {
    let fetched = HUB.fetch(spec)?;
    if let Some(path) = &fetched {
        note_inputs(spec, path)?;
    }
    Ok(fetched)
}

/// Covers the files that belong to the model at `path`, but that this command may not read.
fn note_inputs(spec: &ModelSpec, path: &Path) -> Result<()> {
    let is_checkpoint = path.extension().is_some_and(|it| it == "safetensors" || it == "bin");
    match spec.local_path() {
        Some(folder) if folder.is_dir() => inputs::note_model_folder(folder),
        _ if path.is_dir() => inputs::note_model_folder(path),
        _ if is_checkpoint => inputs::note_model_folder(folder_of(path)),
        _ => inputs::note_settings_in(folder_of(path)),
    }
}

/// What to write after `-m` to get exactly this model again, with no further look-up.
pub fn argument(located: &Located) -> &Path {
    located.path().unwrap_or(BUILTIN_NAME.as_ref())
}

/// A path for other programs, for which the built-in model is written out.
pub fn path_on_disk(located: &Located) -> Result<PathBuf> {
    match located.path() {
        Some(path) => Ok(std::path::absolute(path)?),
        None => builtin::model_on_disk(),
    }
}

/// [`path_on_disk`], for a model that PyTorch's side can read.
pub fn path_for_pytorch(located: &Located) -> Result<PathBuf> {
    let name = argument(located).to_string_lossy();
    ensure!(
        !located.model.is_packed(),
        "{name}: found a packed model, but PyTorch's side reads only GGUF; run `tokscope unpack -m \
         {} -o model.gguf`, and name that file",
        console::shell_word(&name)
    );
    path_on_disk(located)
}

pub fn is_packed(path: &Path) -> bool {
    Bytes::map(path).is_ok_and(|bytes| internal::is_packed(&bytes))
}

/// A hash of all that a file made from `model` depends on: its weights, settings and tokenizer.
pub fn source_id(model: &Model) -> String {
    HUB.source_id(model)
}

pub fn parameters(model: &Model) -> usize {
    model.tensors().map(|tensor| tensor.rows() * tensor.columns()).sum()
}

pub fn weight_bytes(model: &Model) -> usize {
    model.tensors().map(|tensor| tensor.size_bytes()).sum()
}
