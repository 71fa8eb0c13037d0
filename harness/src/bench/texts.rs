//! The messages that a draft is tried on.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::storage;

const LONGEST_TEXT: usize = 1 << 20;

const EDIT: &str = "Copy the passage below exactly, but replace the name Marta with Ingrid.

Marta kept the ferry running long after the bridge was built. Every morning she checked the ropes, \
bailed out the night's rain and rang the bell twice, although the road had taken most of her \
passengers. Those who still came were people with time to spare: a beekeeper with his empty frames, \
two sisters on their way to the market, and a retired teacher who liked to count the herons. Marta \
charged them what her father had charged, and wrote each fare in a green notebook. In the winter \
when the river rose and the bridge was closed, the whole town stood in line at her landing, and \
Marta carried them over, twelve at a time, without once raising the price.";
const WRITE: &str = "Explain to a curious child why the seasons change, and why it is summer in \
Australia when it is winter in Europe.";

/// A user's message to answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Text {
    pub name: String,
    pub message: String,
}

impl Text {
    /// The files' texts. Without any: one task that copies from its prompt, and one that cannot.
    pub fn all(files: &[PathBuf]) -> Result<Vec<Self>> {
        if files.is_empty() {
            let tasks = [("edit a passage", EDIT), ("explain", WRITE)];
            return Ok(tasks
                .map(|(name, message)| Self { name: name.into(), message: message.into() })
                .into());
        }
        let read = |path: &PathBuf| {
            let is_ambiguous =
                files.iter().any(|it| it != path && it.file_name() == path.file_name());
            Self::read(path, path.file_name().filter(|_| !is_ambiguous).unwrap_or(path.as_os_str()))
        };
        files.iter().unique().map(read).collect()
    }

    /// A generous estimate, for the memory that it needs.
    pub fn rough_tokens(&self) -> usize {
        self.message.len() / 3
    }

    fn read(path: &Path, name: &OsStr) -> Result<Self> {
        let message = storage::read_text(path, LONGEST_TEXT)?.trim().to_owned();
        ensure!(
            !message.is_empty(),
            "{}: the file is empty; expected a message to the model",
            path.display()
        );
        Ok(Self { name: name.to_string_lossy().into(), message })
    }
}
