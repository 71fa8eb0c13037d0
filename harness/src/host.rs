//! The program that the command runs inside, when that is not its own binary: Python.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::OnceLock;

/// Set before the command starts, and only by a host.
pub static HOST: OnceLock<Host> = OnceLock::new();

/// How a program that has loaded the command as a library runs it.
#[derive(Clone, Debug)]
pub struct Host {
    /// The library, whose hash stands for the build.
    pub library: PathBuf,
    /// The words that start the command again, in another process.
    pub command: Vec<OsString>,
}

/// The file that holds this code.
pub fn own_file() -> std::io::Result<PathBuf> {
    HOST.get().map_or_else(std::env::current_exe, |host| Ok(host.library.clone()))
}
