//! The folder of derived files, such as quantized models.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result};
use tokscope_engine::internal::{AtomicFile, Checksum, Partial};

use crate::events::{Events, OnEvent};
use crate::files::temporary_folder;

/// A temporary folder takes its place if it cannot be written. Clones share that folder, and the
/// last of them removes it.
#[derive(Clone)]
pub struct Cache(Arc<Folders>);

struct Folders {
    configured: PathBuf,
    writable: OnceLock<Option<PathBuf>>,
    fallback: Mutex<Option<Partial>>,
    events: Events,
}

impl Cache {
    /// `folder` is made when a file first goes into it.
    pub fn new(folder: PathBuf, on_event: Option<OnEvent>) -> Self {
        Self(Arc::new(Folders {
            configured: folder,
            writable: OnceLock::new(),
            fallback: Mutex::new(None),
            events: Events(on_event),
        }))
    }

    /// The folder that was asked for, whether or not it can be written.
    pub fn configured(&self) -> &Path {
        &self.0.configured
    }

    /// Where new files go.
    pub fn writable(&self) -> Result<&Path> {
        let Folders { configured, writable, fallback, events } = &*self.0;
        let chosen = writable.get_or_init(|| {
            let probe = std::fs::create_dir_all(configured)
                .and_then(|()| tempfile::tempfile_in(configured));
            let Err(cause) = probe else { return std::path::absolute(configured).ok() };
            events.warn(format_args!(
                "cannot write to {} ({cause}), so nothing is kept for next time; set TOKSCOPE_CACHE to a writable folder",
                configured.display()
            ));
            let folder = temporary_folder().ok()?;
            Some(fallback.lock().ok()?.insert(folder).path().to_owned())
        });
        chosen.as_deref().context("no folder can be written; set TOKSCOPE_CACHE to a writable one")
    }

    /// A read-only cache still serves what it `holds`. All else is made in the writable folder.
    pub fn holding(&self, holds: impl Fn(&Path) -> bool) -> Result<PathBuf> {
        let configured = std::path::absolute(self.configured())?;
        if holds(&configured) { Ok(configured) } else { Ok(self.writable()?.into()) }
    }

    /// A derived file by its path inside the cache folder.
    pub fn path(&self, name: &str) -> Result<PathBuf> {
        Ok(self.holding(|cache| cache.join(name).exists())?.join(name))
    }

    /// The same, with the checksum that tells whether it is still what was written.
    pub fn file(&self, name: &str) -> Result<Checksum> {
        let cache = self.holding(|cache| Checksum::of(cache, name).verified().is_some())?;
        Ok(Checksum::of(&cache, name))
    }

    /// For a cache in a static, which is never dropped.
    pub fn remove_fallback(&self) {
        if let Ok(mut fallback) = self.0.fallback.lock() {
            fallback.take();
        }
    }
}

/// The file that says what `made` was made from.
pub fn source_note(made: &Path) -> PathBuf {
    made.with_added_extension("source")
}

/// Only listings read it, so a failure is ignored.
pub fn note_source(made: &Path, source: &str) {
    let _ = AtomicFile::write(&source_note(made), source);
}
