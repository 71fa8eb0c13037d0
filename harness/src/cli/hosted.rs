//! What the Python package needs of the command. None of it is part of the API.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use crate::bench::merge;
use crate::host::HOST;
pub use crate::host::Host;
pub use crate::models::hub_options;

/// Runs a command line, the program's name included, and returns its exit status. It takes over
/// the process's signals, so a host must exit afterwards.
pub fn main(host: Host, words: Vec<OsString>) -> u8 {
    HOST.get_or_init(|| host);
    super::run_words(words.into_iter())
}

/// The rows of whatever `report` reads.
pub fn sweep_rows(path: &Path) -> Result<Value> {
    let parts = merge::files_in(path)?.into_iter().map(|file| merge::read(&file, None));
    Ok(serde_json::to_value(merge::join(parts.collect::<Result<_>>()?).rows)?)
}
