//! Writes a file so that it appears whole or not at all.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Component, Path, PathBuf};

use crate::error::{Error, InFile, Result};
use crate::partial::Partial;

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

/// A file that appears under its name only when it is complete. Dropping it leaves nothing.
#[derive(Debug)]
pub struct AtomicFile {
    partial: Partial,
    path: PathBuf,
}

impl AtomicFile {
    /// Starts a file, creating its folder if need be. A symbolic link is followed.
    pub fn create(path: &Path) -> Result<Self> {
        let target = Self::target(path).in_file(path)?;
        let names_folder = path.to_string_lossy().ends_with(std::path::is_separator);
        // Renaming would replace a device or pipe itself.
        let is_special = [path, &target].iter().any(|it| it.exists() && !it.is_file());
        match target.parent().filter(|_| !names_folder && !is_special) {
            Some(folder) => {
                Ok(Self { partial: Partial::file_in(folder).in_file(path)?, path: target })
            }
            None => Err(Error::file(path, "found a folder, pipe or device; name a file")),
        }
    }

    /// The file that writing to `path` would make or replace, with every link and `..` resolved.
    /// Neither it nor its folders need exist.
    pub fn target(path: &Path) -> io::Result<PathBuf> {
        let mut rest = std::path::absolute(path)?;
        'links: for _ in 0..=MOST_LINKS {
            let (mut resolved, mut parts) = (PathBuf::new(), rest.components());
            while let Some(part) = parts.next() {
                if part == Component::ParentDir {
                    resolved.pop();
                    continue;
                }
                if let Ok(link) = resolved.join(part).read_link() {
                    rest = resolved.join(link).components().chain(parts).collect();
                    continue 'links;
                }
                resolved.push(part);
            }
            return Ok(resolved);
        }
        Err(io::Error::other("its symbolic links form a loop; name another file"))
    }

    /// The file being written.
    pub fn file(&self) -> &File {
        self.partial.file()
    }

    /// Flushes the file to the disk and gives it its name.
    pub fn commit(self) -> Result<()> {
        self.file().sync_all().in_file(&self.path)?;
        self.partial.rename(&self.path).in_file(&self.path)
    }

    /// Writes a whole file.
    pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
        let out = Self::create(path)?;
        out.file().write_all(contents.as_ref()).in_file(path)?;
        out.commit()
    }
}

/// Writes through a buffer, and reports a failure of the last flush too.
pub fn write_buffered(
    file: &File,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut out = WholeBuffers(BufWriter::with_capacity(HUGE_PAGE_BYTES, file));
    write(&mut out)?;
    out.flush()
}

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Writes only full buffers until the end, so that Linux can cache the file in huge pages.
struct WholeBuffers<'a>(BufWriter<&'a File>);

impl Write for WholeBuffers<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let room = HUGE_PAGE_BYTES - self.0.buffer().len() % HUGE_PAGE_BYTES;
        self.0.write(&bytes[..bytes.len().min(room)])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
