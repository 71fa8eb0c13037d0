//! Turns a PyTorch checkpoint into a safetensors one, once.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tokscope_engine::Config;
use tokscope_engine::internal::{AtomicFile, Bytes, Checksum, Partial, describe_unexpected};
use xxhash_rust::xxh3::Xxh3;

use crate::cache::{Cache, note_source};
use crate::events::Events;
use crate::files::{folder_of, hash_file, size};
use crate::selection;
use crate::selection::names::{LONGEST_SETTINGS, settings_in};

const INDEX: &str = "model.safetensors.index.json";

/// Writes the shards and the index for some PyTorch files into a folder. It takes PyTorch.
pub type Converter = fn(folder: &Path, pickles: &[PathBuf]) -> Result<()>;

/// The converted folder, or `path` itself if it needs no conversion.
pub fn readable(
    path: &Path,
    cache: &Cache,
    convert: Option<Converter>,
    events: &Events,
) -> Result<PathBuf> {
    let pickles = selection::pickles(path)?;
    let Some(first) = pickles.first() else { return Ok(path.to_owned()) };
    let source = folder_of(first);
    pickles.iter().try_for_each(|file| check_container(file))?;
    Config::of_folder(source)?;
    let settings = settings_in(source);
    for file in settings.iter().map(|name| source.join(name)) {
        ensure!(
            file.metadata()?.len() <= LONGEST_SETTINGS as u64,
            "{}: expected at most {}; is it the right file?",
            file.display(),
            size(LONGEST_SETTINGS)
        );
    }
    let mut hasher = Xxh3::new();
    for file in pickles.iter().cloned().chain(settings.iter().map(|name| source.join(name))) {
        hasher.update(hash_file(&file)?.as_bytes());
    }
    let name = format!("models/{:032x}-converted", hasher.digest128());
    let checksum = |cache: &Path, file: &str| Checksum::of(cache, &format!("{name}/{file}"));
    let shard = |number| format!("model-{number:05}-of-{:05}.safetensors", pickles.len());
    let mut files: Vec<_> = (1..=pickles.len()).map(shard).collect();
    files.extend(settings.iter().chain(&[INDEX]).map(|name| name.to_string()));
    let is_whole = |cache: &Path| files.iter().all(|it| checksum(cache, it).verified().is_some());
    let cache = cache.holding(is_whole)?;
    let folder = cache.join(&name);
    if is_whole(&cache) {
        return Ok(folder);
    }
    let convert = convert.with_context(|| {
        format!(
            "{}: found PyTorch's own format, which only PyTorch can read; use a safetensors copy, \
             or have `tokscope pull` convert it once",
            path.display()
        )
    })?;
    events.note(format_args!("converting {} to safetensors, once", path.display()));
    let parent = folder_of(&folder);
    let partial = Partial::folder_in(parent).with_context(|| parent.display().to_string())?;
    convert(partial.path(), &pickles)?;
    // One by one, since another process may be using the folder. It counts once all are recorded.
    std::fs::create_dir_all(&folder)?;
    for file in &files {
        match settings.contains(&file.as_str()) {
            true => AtomicFile::write(&folder.join(file), &*Bytes::map(&source.join(file))?)?,
            false => std::fs::rename(partial.path().join(file), folder.join(file))?,
        }
        checksum(&cache, file).record()?;
    }
    note_source(&folder, &path.display().to_string());
    Ok(folder)
}

/// A failed download should not wait for PyTorch to start.
fn check_container(path: &Path) -> Result<()> {
    let bytes = Bytes::map(path)?;
    let tail = &bytes[bytes.len().saturating_sub(1 << 17)..];
    let problem = match &bytes[..] {
        // A zip archive ends with its table of contents.
        [b'P', b'K', ..] if tail.windows(4).any(|four| four == b"PK\x05\x06") => return Ok(()),
        [b'P', b'K', ..] => "the archive is cut short; download it again".into(),
        [0x80, ..] => {
            "found the format of PyTorch before 1.6, which cannot be read without running \
                       its code; use a safetensors copy, or save it again with a newer PyTorch"
                .into()
        }
        other => describe_unexpected(other, "a PyTorch checkpoint"),
    };
    Err(anyhow::Error::msg(problem)).with_context(|| path.display().to_string())
}
