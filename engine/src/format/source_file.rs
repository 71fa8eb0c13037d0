//! A mapped file of a model, and the hash that names what is derived from it.

use std::path::{Path, PathBuf};

use tokscope_base::Result;
use tokscope_base::bytes::Bytes;
use tokscope_base::checksum::{Memo, SMALL_FILE};
use xxhash_rust::xxh3::Xxh3;

/// One of the files that a model was read from.
#[derive(Clone, Debug)]
pub(crate) struct SourceFile {
    pub path: PathBuf,
    pub bytes: Bytes,
    /// Changes whenever the contents may have. `None` if that cannot be promised.
    stamp: Option<u128>,
}

impl SourceFile {
    pub fn open(path: &Path) -> Result<Self> {
        let before = stamp(path);
        let bytes = Bytes::map(path)?;
        Ok(Self { path: path.to_owned(), bytes, stamp: before.filter(|_| before == stamp(path)) })
    }

    pub fn in_memory(name: &Path, bytes: Bytes) -> Self {
        Self { path: name.to_owned(), bytes, stamp: None }
    }

    /// A hash of the contents. That of a large file is remembered in the cache folder.
    pub fn content_id(&self, cache_dir: Option<&Path>) -> u128 {
        const PIECE: usize = 8 << 20;
        let stamp = self.stamp.filter(|_| self.bytes.len() > SMALL_FILE);
        let memo =
            cache_dir.zip(stamp).map(|(dir, stamp)| Memo(dir.join(format!("ids/{stamp:032x}"))));
        let remembered = memo.as_ref().and_then(|memo| memo.read()?.try_into().ok());
        if let Some(id) = remembered {
            return u128::from_le_bytes(id);
        }
        let mut hasher = Xxh3::new();
        for start in (0..self.bytes.len()).step_by(PIECE) {
            if let Some(piece) = self.bytes.slice(start, PIECE.min(self.bytes.len() - start)) {
                hasher.update(&piece);
                piece.release();
            }
        }
        let id = hasher.digest128();
        if let Some(memo) = memo {
            // Without the memo, the next start only hashes again.
            let _ = memo.write(&id.to_le_bytes());
        }
        id
    }
}

#[cfg(unix)]
fn stamp(path: &Path) -> Option<u128> {
    use std::os::unix::fs::MetadataExt;
    use std::time::UNIX_EPOCH;

    use tokscope_base::checksum::{self, SETTLING_TIME};

    let (file, real) = (path.metadata().ok()?, path.canonicalize().ok()?);
    let age = UNIX_EPOCH.elapsed().ok()?.as_secs() as i64 - file.ctime();
    let is_settled = age >= SETTLING_TIME.as_secs() as i64;
    checksum::stamp(&file, real.as_os_str().as_encoded_bytes()).filter(|_| is_settled)
}

#[cfg(not(unix))]
fn stamp(_: &Path) -> Option<u128> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hash is Python's `xxhash.xxh3_128_hexdigest(b"GGUF")`.
    #[test]
    fn a_files_id_is_pinned() {
        let file = SourceFile::in_memory("m".as_ref(), b"GGUF".to_vec().into());
        assert_eq!(file.content_id(None), 0xa565ef0a119640415f7e3134490cd933);
    }
}
