//! Hidden files and folders that hold unfinished work, and the removal of those left behind.
//!
//! Each is locked for as long as its process lives, so one that can be locked is stale.

mod unlocked;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

const PREFIX: &str = ".partial-tokscope-";
const RANDOM_LETTERS: usize = 12;

/// Those of this process.
static LIVE: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn live() -> MutexGuard<'static, Vec<PathBuf>> {
    LIVE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A hidden file or folder that is removed when it is dropped, unless it has been renamed.
#[derive(Debug)]
pub struct Partial {
    path: PathBuf,
    /// Holds the lock. Windows cannot open a folder.
    handle: Option<File>,
}

impl Partial {
    /// Makes an empty file in `parent`.
    pub fn file_in(parent: &Path) -> io::Result<Self> {
        // tempfile's own way of opening would make the file private, whatever the umask.
        Self::create(parent, |path| File::create_new(path).map(Some))
    }

    /// Makes an empty folder in `parent`, which only this user can write to.
    pub fn folder_in(parent: &Path) -> io::Result<Self> {
        let builder = &mut std::fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(builder, 0o755);
        Self::create(parent, |path| builder.create(path).map(|()| File::open(path).ok()))
    }

    fn create(parent: &Path, make: impl Fn(&Path) -> io::Result<Option<File>>) -> io::Result<Self> {
        std::fs::create_dir_all(parent)?;
        Self::sweep(parent);
        let mut builder = tempfile::Builder::new();
        builder.prefix(PREFIX).rand_bytes(RANDOM_LETTERS).disable_cleanup(true);
        let mut live = live();
        loop {
            let (handle, path) = builder.make_in(parent, &make)?.into_parts();
            // Where there are no locks, a sweep gets none either, and removes nothing.
            let _ = handle.as_ref().map(File::lock);
            // Another process may have swept it before it was locked.
            if path.exists() {
                live.push(path.to_path_buf());
                return Ok(Self { path: path.to_path_buf(), handle });
            }
        }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(&self) -> &File {
        self.handle.as_ref().expect("a file is held open")
    }

    /// Gives it its final name.
    pub fn rename(self, to: &Path) -> io::Result<()> {
        let _not_while_abandoning = live();
        std::fs::rename(&self.path, to)
    }

    /// Removes all of this process's, which is about to end. A thread that then makes, renames or
    /// drops one waits for ever.
    pub fn abandon_all() {
        let live = live();
        live.iter().for_each(|path| remove(path));
        std::mem::forget(live);
    }

    /// Removes those in `folder` whose process has ended.
    pub fn sweep(folder: &Path) {
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            if entry.file_name().to_str().is_some_and(|name| name.starts_with('.')) {
                let _ = remove_if_stale(&entry.path());
            }
        }
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        let mut live = live();
        remove(&self.path);
        live.retain(|path| *path != self.path);
    }
}

/// What cannot be removed now is left to a later sweep.
fn remove(path: &Path) {
    let _ = std::fs::remove_file(path).or_else(|_| std::fs::remove_dir_all(path));
}

fn remove_if_stale(path: &Path) -> io::Result<()> {
    let found = path.symlink_metadata()?;
    if !found.is_file() && !found.is_dir() {
        return Ok(());
    }
    if is_random_after(path, PREFIX, RANDOM_LETTERS) {
        // Over NFS, a process's own locks do not hold against it.
        let is_own = live().iter().any(|own| own.file_name() == path.file_name());
        if !is_own {
            let handle = File::options().read(true).write(found.is_file()).open(path)?;
            handle.try_lock()?;
            remove(path);
        }
    } else if unlocked::is_stale(path, &found)? {
        remove(path);
    }
    Ok(())
}

/// Whether its name is `prefix` and so many letters or digits.
fn is_random_after(path: &Path, prefix: &str, letters: usize) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.strip_prefix(prefix).is_some_and(|rest| {
        rest.len() == letters && rest.bytes().all(|byte| byte.is_ascii_alphanumeric())
    })
}
