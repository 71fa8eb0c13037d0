//! Tells whether a file in the cache folder is still what was written, mostly without reading it.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::atomic_file::AtomicFile;
use crate::error::{InFile, Result};

/// File times are coarse: a file changed more lately could change again and keep its times.
pub const SETTLING_TIME: Duration = Duration::from_secs(3);
/// Up to this size, hashing takes a few milliseconds, and is always done.
pub const SMALL_FILE: usize = 8 << 20;
const LONGEST_MEMO: u64 = 4096;

/// A small value in the cache folder. One that is damaged, or lies under another's name, is absent.
#[derive(Debug)]
pub struct Memo(pub PathBuf);

impl Memo {
    /// The value, if it is sound.
    pub fn read(&self) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        open_file(&self.0).ok()?.take(LONGEST_MEMO).read_to_end(&mut bytes).ok()?;
        let (value, check) = bytes.split_last_chunk()?;
        (*check == self.check(value)).then(|| value.to_vec())
    }

    /// Stores a value of under 4,000 bytes.
    pub fn write(&self, value: &[u8]) -> Result<()> {
        AtomicFile::write(&self.0, [value, &self.check(value)].concat())
    }

    fn check(&self, value: &[u8]) -> [u8; 16] {
        let name = self.0.file_name().unwrap_or_default().as_encoded_bytes();
        xxh3_128(&[name, value].concat()).to_le_bytes()
    }
}

/// The hash of a file in the cache folder, with the stamp that the file had when it was hashed.
#[derive(Debug)]
pub struct Checksum {
    path: PathBuf,
    memo: Memo,
    seed: u64,
}

impl Checksum {
    /// The folder of the cache that holds them.
    pub const FOLDER: &str = "checksums";

    /// Of the file at `name` inside `cache_dir`.
    pub fn of(cache_dir: &Path, name: &str) -> Self {
        let memo = Memo(cache_dir.join(Self::FOLDER).join(name.replace('/', "-")));
        Self { path: cache_dir.join(name), memo, seed: 0 }
    }

    /// Accepts only a file that was recorded with the same seed.
    pub fn seeded(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Records the file, which has just been written.
    pub fn record(&self) -> Result<()> {
        let file = open_file(&self.path).in_file(&self.path)?;
        settle(&file);
        let stamp = self.settled_stamp(&file);
        self.remember(self.hash(&file).in_file(&self.path)?, stamp)
    }

    /// The file, if it is as it was recorded.
    pub fn verified(&self) -> Option<File> {
        let (file, recorded) = (open_file(&self.path).ok()?, self.memo.read()?);
        let (hash, known_stamp) = recorded.split_first_chunk()?;
        let stamp = self.settled_stamp(&file);
        if stamp.is_some_and(|stamp| stamp == known_stamp) {
            return Some(file);
        }
        if self.hash(&file).ok()? != *hash {
            return None;
        }
        if stamp.is_some() {
            // Without the new stamp, the next start only hashes again.
            let _ = self.remember(*hash, stamp);
        }
        Some(file)
    }

    fn remember(&self, hash: [u8; 16], stamp: Option<[u8; 16]>) -> Result<()> {
        self.memo.write(&[hash, stamp.unwrap_or_default()].concat())
    }

    fn hash(&self, mut file: &File) -> io::Result<[u8; 16]> {
        let (mut hasher, mut piece) = (Xxh3::with_seed(self.seed), vec![0; 1 << 18]);
        while let count @ 1.. = file.read(&mut piece)? {
            hasher.update(&piece[..count]);
        }
        file.rewind()?;
        Ok(hasher.digest128().to_le_bytes())
    }

    fn settled_stamp(&self, file: &File) -> Option<[u8; 16]> {
        let found = file.metadata().ok().filter(|found| found.len() > SMALL_FILE as u64)?;
        let stamp = stamp(&found, &self.seed.to_le_bytes()).filter(|_| is_settled(&found))?;
        Some(stamp.to_le_bytes())
    }
}

/// Sets a new file's time back. Any later write then shows in the time, so its stamp can be relied
/// on at once. If this fails, the file is hashed until it has settled.
pub fn settle(file: &File) {
    if !file.metadata().is_ok_and(|found| is_settled(&found)) {
        let _ = file.set_modified(SystemTime::now() - 2 * SETTLING_TIME);
    }
}

fn is_settled(file: &Metadata) -> bool {
    file.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > SETTLING_TIME))
}

fn open_file(path: &Path) -> io::Result<File> {
    // Opening a pipe would block for ever.
    if path.metadata()?.is_file() {
        File::open(path)
    } else {
        Err(io::ErrorKind::InvalidInput.into())
    }
}

/// A hash of `salt` and of all that the system changes when a file is written or replaced.
#[cfg(unix)]
pub fn stamp(file: &Metadata, salt: &[u8]) -> Option<u128> {
    use std::os::unix::fs::MetadataExt;

    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    let place = [file.ino(), file.len()].map(u64::to_le_bytes);
    Some(xxh3_128(
        &[salt, place.as_flattened(), times.map(i64::to_le_bytes).as_flattened()].concat(),
    ))
}

#[cfg(not(unix))]
pub fn stamp(file: &Metadata, salt: &[u8]) -> Option<u128> {
    let changed = file.modified().ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_nanos();
    Some(xxh3_128(&[salt, &file.len().to_le_bytes(), &changed.to_le_bytes()].concat()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_memo_that_is_damaged_or_renamed_is_absent() {
        let folder = tempfile::tempdir().unwrap();
        let [memo, other] = ["a", "b"].map(|name| Memo(folder.path().join(name)));
        memo.write(b"value").unwrap();
        assert_eq!(memo.read().unwrap(), b"value");
        std::fs::copy(&memo.0, &other.0).unwrap();
        assert_eq!(other.read(), None);
        let mut bytes = std::fs::read(&memo.0).unwrap();
        bytes[2] ^= 1;
        std::fs::write(&memo.0, bytes).unwrap();
        assert_eq!(memo.read(), None);
    }

    #[test]
    fn a_large_file_is_not_read_again_until_it_changes() {
        let folder = tempfile::tempdir().unwrap();
        let checksum = Checksum::of(folder.path(), "large");
        std::fs::write(checksum.path(), vec![7; SMALL_FILE + 1]).unwrap();
        assert!(checksum.verified().is_none());
        checksum.record().unwrap();
        assert!(Checksum::of(folder.path(), "large").seeded(1).verified().is_none());

        // With a wrong hash on record, only a check that reads nothing can pass.
        let stamp = checksum.settled_stamp(&File::open(checksum.path()).unwrap());
        checksum.remember([0; 16], stamp).unwrap();
        assert!(checksum.verified().is_some());

        checksum.record().unwrap();
        std::fs::write(checksum.path(), vec![7; SMALL_FILE + 1]).unwrap();
        assert!(checksum.verified().is_some());
        std::fs::write(checksum.path(), vec![8; SMALL_FILE + 1]).unwrap();
        assert!(checksum.verified().is_none());
    }
}
