//! Stops a command whose `-o` is one of its inputs.
//!
//! The output is declared before the command starts, and every file that is then mapped or hashed
//! is compared with it. So a command needs no check of its own, and the refusal precedes the work.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, ensure};
use same_file::is_same_file;
use tokscope_engine::internal::{AtomicFile, Bytes, is_packed};
use tokscope_hub::internal::{ADAPTER_CONFIG, SETTINGS, children, settings_in};

/// A file that appears under one of these names changes which weights a folder stands for.
const WEIGHTS: [&str; 5] = [
    ADAPTER_CONFIG,
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];

static OUTPUT: OnceLock<Output> = OnceLock::new();
static INPUTS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

struct Output {
    as_given: PathBuf,
    target: PathBuf,
}

impl Output {
    /// By any spelling or link.
    fn is(&self, path: &Path) -> bool {
        self.target.is_file() && path.is_file() && is_same_file(&self.target, path).unwrap_or(false)
    }

    fn refuse_if(&self, clashes: bool, problem: impl std::fmt::Display) -> Result<()> {
        ensure!(!clashes, "{}: {problem}; name another with -o", self.as_given.display());
        Ok(())
    }

    fn refuse_in_model(&self, clashes: bool, folder: &Path) -> Result<()> {
        let problem = "this file is an input of the command, as a part of the model in";
        self.refuse_if(clashes, format_args!("{problem} {}", folder.display()))
    }
}

/// `path` is what `-o` names, a file or a folder.
pub fn declare_output(path: &Path) -> Result<()> {
    let target = AtomicFile::target(path).with_context(|| path.display().to_string())?;
    let output = OUTPUT.get_or_init(|| Output { as_given: path.into(), target });
    output.refuse_if(
        output.target.is_file() && is_download(&output.target),
        "this file is an input that was downloaded from the hub, and other programs share it",
    )
}

fn is_download(file: &Path) -> bool {
    file.ancestors().any(|folder| {
        let repository = folder.parent().and_then(Path::file_name).unwrap_or_default();
        repository.to_string_lossy().starts_with("models--")
            && ["blobs", "snapshots", "refs"].iter().any(|name| folder.ends_with(name))
    })
}

pub fn note(input: &Path) -> Result<()> {
    let Some(output) = OUTPUT.get() else { return Ok(()) };
    INPUTS.lock().unwrap_or_else(PoisonError::into_inner).extend(input.canonicalize());
    output.refuse_if(output.is(input), "this file is an input of the command")
}

pub fn contains(path: &Path) -> bool {
    let inputs = INPUTS.lock().unwrap_or_else(PoisonError::into_inner);
    path.canonicalize().is_ok_and(|path| inputs.contains(&path))
}

/// All that a model's folder holds is an input, read or not, but for GGUF files, packed or not, and
/// traces.
pub fn note_model_folder(folder: &Path) -> Result<()> {
    let Some(output) = OUTPUT.get() else { return Ok(()) };
    let is_inside = output.target.starts_with(AtomicFile::target(folder)?)
        || children(folder).iter().any(|child| output.is(child));
    let is_part = is_inside && output.target.is_file() && !is_gguf_or_trace(&output.target);
    output.refuse_in_model(is_part, folder)?;
    // Even where they are absent, since the model would read them next time.
    let is_weights_or_settings = SETTINGS
        .iter()
        .chain(&WEIGHTS)
        .any(|name| AtomicFile::target(&folder.join(name)).is_ok_and(|path| path == output.target));
    output.refuse_in_model(is_weights_or_settings, folder)
}

/// A GGUF file needs no settings, but those beside it are likely its original's.
pub fn note_settings_in(folder: &Path) -> Result<()> {
    settings_in(folder).iter().try_for_each(|name| note(&folder.join(name)))
}

fn is_gguf_or_trace(path: &Path) -> bool {
    const MARK: &[u8] = br#""tokscope-trace""#;
    const LONGEST_HEADER: u64 = 100 << 20;
    let Ok(bytes) = File::open(path).and_then(|file| Bytes::map_file(&file)) else { return false };
    let header = bytes
        .split_first_chunk()
        .and_then(|(len, rest)| rest.get(..u64::from_le_bytes(*len).min(LONGEST_HEADER) as usize));
    bytes.is_empty()
        || bytes.starts_with(b"GGUF")
        || is_packed(&bytes)
        || header.is_some_and(|header| header.windows(MARK.len()).any(|text| text == MARK))
}
