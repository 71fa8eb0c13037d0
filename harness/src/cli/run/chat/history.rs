//! The messages of earlier chats. rustyline locks the file, and lets only its owner read it.
//!
//! A chat goes on without it, so every failure is a warning.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rustyline::history::{FileHistory, History};

use crate::{console, storage};

pub const MOST_ENTRIES: usize = 1000;
/// Longer messages are recalled only within their chat, so that the file stays small.
const LONGEST_ENTRY: usize = 8 << 10;
const FILE: &str = "chat-history";

pub struct SavedHistory {
    path: PathBuf,
    entries: FileHistory,
}

impl SavedHistory {
    pub fn open() -> Option<Self> {
        let path = storage::cache_dir().ok()?.join(FILE);
        let entries = or_warn(load(&path), &path)?;
        Some(Self { path, entries })
    }

    pub fn entries(&self) -> impl Iterator<Item = &String> {
        self.entries.iter()
    }

    /// Saves at once, since a signal may end the chat. `None` if that fails.
    pub fn with(mut self, message: &str) -> Option<Self> {
        if message.len() <= LONGEST_ENTRY {
            let saved = self.entries.add(message).and_then(|_| self.entries.append(&self.path));
            or_warn(saved.map_err(Into::into), &self.path)?;
        }
        Some(self)
    }
}

fn load(path: &Path) -> Result<FileHistory> {
    let mut entries = FileHistory::new();
    entries.set_max_len(MOST_ENTRIES)?;
    if let Ok(found) = path.symlink_metadata() {
        // Saving would rewrite whatever a link leads to, and change its mode.
        ensure!(found.is_file(), "expected a plain file");
        entries.load(path)?;
    }
    Ok(entries)
}

fn or_warn<T>(outcome: Result<T>, path: &Path) -> Option<T> {
    let warn = |cause: &anyhow::Error| {
        console::warn(format_args!(
            "{}: {cause}; this chat's history is not saved. Delete the file, or use --no-history",
            path.display()
        ))
    };
    outcome.inspect_err(warn).ok()
}
