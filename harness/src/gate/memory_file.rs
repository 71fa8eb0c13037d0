//! A file in memory that other processes can open, and that goes when the gate does.

use std::fs::File;
use std::io;
use std::path::PathBuf;

pub struct MemoryFile {
    pub path: PathBuf,
    _open: File,
}

impl MemoryFile {
    /// `None` where the system has no such files.
    #[cfg(target_os = "linux")]
    pub fn with(write: impl FnOnce(&mut File) -> io::Result<()>) -> Option<Self> {
        use std::os::fd::AsRawFd;

        use rustix::fs::{MemfdFlags, memfd_create};

        let mut file = File::from(memfd_create("tokscope", MemfdFlags::CLOEXEC).ok()?);
        write(&mut file).ok()?;
        let path = PathBuf::from(format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()));
        path.exists().then_some(Self { path, _open: file })
    }

    #[cfg(not(target_os = "linux"))]
    pub fn with(_: impl FnOnce(&mut File) -> io::Result<()>) -> Option<Self> {
        None
    }
}
