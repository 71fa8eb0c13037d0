//! Stops the command when another program overwrites a file that it has mapped.
//!
//! Reading past the new end is a SIGBUS. Reading before it is worse: it gives other weights.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokscope_engine::internal::Mapping;
use xxhash_rust::xxh3::Xxh3;

use crate::console;

/// So many pieces of so many bytes tell a file that was overwritten from one that was only touched.
const PIECES: u64 = 16;
const PIECE_BYTES: u64 = 4096;

static WATCHED: Mutex<Vec<Watched>> = Mutex::new(Vec::new());

struct Watched {
    path: PathBuf,
    mapping: Mapping,
    as_mapped: Metadata,
    sample: u64,
}

fn watched() -> MutexGuard<'static, Vec<Watched>> {
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn watch(path: &Path, file: &File, mapping: Mapping) {
    let len = mapping.addresses.len() as u64;
    if let (Ok(as_mapped), Ok(sample)) = (file.metadata(), sample(file, len)) {
        watched().push(Watched { path: path.into(), mapping, as_mapped, sample });
    }
}

fn sample(mut file: &File, len: u64) -> io::Result<u64> {
    let mut hasher = Xxh3::new();
    let mut piece = vec![0; PIECE_BYTES.min(len) as usize];
    let count = len.div_ceil(PIECE_BYTES).min(PIECES);
    for index in 0..count {
        file.seek(SeekFrom::Start((len - piece.len() as u64) * index / (count - 1).max(1)))?;
        file.read_exact(&mut piece)?;
        hasher.update(&piece);
    }
    Ok(hasher.digest())
}

/// Ends the command if a file has been overwritten. It costs one `stat` for each.
pub fn check() {
    let mut watched = watched();
    watched.retain(|it| it.mapping.is_in_use());
    let overwritten =
        watched.iter_mut().find_map(|it| it.is_overwritten().then(|| it.path.clone()));
    drop(watched);
    if let Some(path) = overwritten {
        fail(&path, "overwritten or cut short");
    }
}

/// Ends the command if `address` lies in a mapped file.
#[cfg(unix)]
pub fn explain_fault(address: usize) {
    let holds = |it: &&Watched| it.mapping.is_in_use() && it.mapping.addresses.contains(&address);
    let path = watched().iter().find(holds).map(|it| it.path.clone());
    if let Some(path) = path {
        fail(&path, "overwritten or cut short, or its disk failed,");
    }
}

fn fail(path: &Path, event: &str) -> ! {
    super::fail(format_args!(
        "{}: the file was {event} while it was in use; run the command again. To replace a file \
         that is in use, write the new one beside it and rename it with mv",
        path.display()
    ))
}

impl Watched {
    fn is_overwritten(&mut self) -> bool {
        let is_changed = |now: &Metadata| {
            // A file that was renamed over it leaves the mapping alone.
            is_same_inode(now, &self.as_mapped)
                && (now.len() != self.as_mapped.len()
                    || now.modified().ok() != self.as_mapped.modified().ok())
        };
        let Some(now) = self.path.metadata().ok().filter(is_changed) else { return false };
        let Ok(file) = File::open(&self.path) else { return false };
        if sample(&file, self.mapping.addresses.len() as u64).ok() != Some(self.sample) {
            return true;
        }
        console::warn(format_args!(
            "{} was modified while it was in use; if its contents changed, run the command again",
            console::printable(&self.path.to_string_lossy())
        ));
        self.as_mapped = now;
        false
    }
}

#[cfg(unix)]
fn is_same_inode(a: &Metadata, b: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

/// Windows lets nobody write to a mapped file.
#[cfg(not(unix))]
fn is_same_inode(_: &Metadata, _: &Metadata) -> bool {
    false
}
