//! The folder of derived files, and the content ids that name them.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::bytes::Bytes;
use crate::error::{Error, InFile, Result};

/// Where derived files are kept: `$TOKSCOPE_CACHE`, else `tokscope` in `$XDG_CACHE_HOME` or
/// `~/.cache`. Everything in it can be deleted, and is made again when needed.
pub fn default_cache_dir() -> PathBuf {
    let from_env = |name| std::env::var_os(name).filter(|dir| !dir.is_empty()).map(PathBuf::from);
    from_env("TOKSCOPE_CACHE").unwrap_or_else(|| {
        let base =
            from_env("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        base.unwrap_or_else(std::env::temp_dir).join("tokscope")
    })
}

/// A file that appears under its name only when it is complete. Dropping it leaves nothing.
#[derive(Debug)]
pub struct AtomicFile {
    partial: tempfile::NamedTempFile,
    path: PathBuf,
}

impl AtomicFile {
    /// Starts a file, creating its folder if need be. A symbolic link is followed.
    pub fn create(path: &Path) -> Result<Self> {
        let path = match std::fs::canonicalize(path) {
            Ok(real) if real.is_file() => real,
            // Renaming would replace the device or pipe itself.
            Ok(_) => return Err(Error::file(path, "found a folder, pipe or device; name a file")),
            Err(_) => path.to_owned(),
        };
        let folder =
            path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(".".as_ref());
        std::fs::create_dir_all(folder).in_file(&path)?;
        // The builder's own way of opening would make the file private, whatever the umask.
        let open = |name: &Path| File::options().read(true).write(true).create_new(true).open(name);
        let partial = tempfile::Builder::new().prefix(".partial-").make_in(folder, open);
        Ok(Self { partial: partial.in_file(&path)?, path })
    }

    /// The file being written.
    pub fn file(&self) -> &File {
        self.partial.as_file()
    }

    /// Flushes the file to the disk and gives it its name.
    pub fn commit(self) -> Result<()> {
        self.file().sync_all().in_file(&self.path)?;
        self.partial
            .persist(&self.path)
            .map(drop)
            .map_err(|failed| failed.error)
            .in_file(&self.path)
    }

    /// Writes a whole file.
    pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
        let out = Self::create(path)?;
        out.file().write_all(contents.as_ref()).in_file(path)?;
        out.commit()
    }
}

/// Writes through a buffer, and reports a failure of the last flush too.
pub(crate) fn write_buffered(
    file: &File,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 20, file);
    write(&mut out)?;
    out.flush()
}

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
        let stamp = self.stamp.filter(|_| self.bytes.len() > PIECE);
        let memo = cache_dir.zip(stamp).map(|(dir, stamp)| dir.join(format!("ids/{stamp:032x}")));
        let remembered = memo.as_ref().and_then(|memo| std::fs::read(memo).ok()?.try_into().ok());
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
            let _ = AtomicFile::write(&memo, id.to_le_bytes());
        }
        id
    }
}

#[cfg(unix)]
fn stamp(path: &Path) -> Option<u128> {
    use std::os::unix::fs::MetadataExt;
    use std::time::UNIX_EPOCH;

    let file = std::fs::metadata(path).ok()?;
    // File times are coarse: a file changed just now could change again and keep its times.
    let settled = UNIX_EPOCH.elapsed().ok()?.as_secs() as i64 > file.ctime() + 2;
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    let identity =
        format!("{:?} {} {} {times:?}", path.canonicalize().ok()?, file.ino(), file.len());
    settled.then(|| xxh3_128(identity.as_bytes()))
}

#[cfg(not(unix))]
fn stamp(_: &Path) -> Option<u128> {
    None
}
