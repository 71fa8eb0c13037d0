//! Shared read-only bytes, usually a window on a mapped file.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::{Arc, OnceLock, Weak};

use memmap2::Mmap;

use crate::error::{Error, InFile, Result};

enum Owner {
    Mapped(Mmap),
    Static(&'static [u8]),
    Heap(Vec<u8>),
}

static OBSERVER: OnceLock<fn(&Path, &File, Mapping)> = OnceLock::new();

/// Where a file lies in memory. It does not keep the file mapped.
#[derive(Debug)]
pub struct Mapping {
    /// Those of the whole file.
    pub addresses: Range<usize>,
    owner: Weak<Owner>,
}

impl Mapping {
    /// Has `observer` told of every named file that is mapped from now on, before it is read.
    pub fn observe(observer: fn(&Path, &File, Mapping)) {
        OBSERVER.get_or_init(|| observer);
    }

    /// Whether the file is still mapped.
    pub fn is_in_use(&self) -> bool {
        self.owner.strong_count() > 0
    }
}

/// Read-only bytes that are cheap to clone and to slice.
#[derive(Clone)]
pub struct Bytes {
    owner: Arc<Owner>,
    range: Range<usize>,
}

impl Bytes {
    /// Maps a file. It must not be changed in place while the bytes are in use.
    pub fn map(path: &Path) -> Result<Self> {
        // Opening a pipe would block for ever.
        if !std::fs::metadata(path).in_file(path)?.is_file() {
            return Err(Error::file(path, "found a folder, pipe or device, expected a file"));
        }
        Self::map_opened(path, &File::open(path).in_file(path)?)
    }

    /// Maps the file that was opened at `path`, on the same condition.
    pub fn map_opened(path: &Path, file: &File) -> Result<Self> {
        let bytes = Self::map_file(file).in_file(path)?;
        if let Some(observer) = OBSERVER.get() {
            let start = bytes.as_ptr().addr();
            let addresses = start..start + bytes.len();
            observer(path, file, Mapping { addresses, owner: Arc::downgrade(&bytes.owner) });
        }
        Ok(bytes)
    }

    /// Maps an open file, on the same condition.
    pub fn map_file(file: &File) -> io::Result<Self> {
        // SAFETY: the mapping is read-only, and this project replaces files only by renaming,
        // which leaves mapped pages alone. Other writers are ruled out in `map`'s documentation.
        let mapping = unsafe { Mmap::map(file)? };
        Ok(Self { range: 0..mapping.len(), owner: Arc::new(Owner::Mapped(mapping)) })
    }

    /// Moves `bytes` to the start of a cache line, as they would lie in a mapped file.
    pub fn aligned(mut bytes: Vec<u8>) -> Self {
        const LINE: usize = 64;
        let len = bytes.len();
        bytes.reserve_exact(LINE);
        bytes.resize(len + LINE, 0);
        let start = bytes.as_ptr().addr().wrapping_neg() % LINE;
        bytes.copy_within(..len, start);
        Self { range: start..start + len, owner: Arc::new(Owner::Heap(bytes)) }
    }

    /// A window on these bytes, or `None` if it reaches past their end.
    pub fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let end = start.checked_add(len).filter(|&end| end <= self.range.len())?;
        let range = self.range.start + start..self.range.start + end;
        Some(Self { owner: Arc::clone(&self.owner), range })
    }

    /// Asks for huge pages where the file system can give them. They spare the reader of all the
    /// bytes most address translations, but make any reader fetch 2 MiB at a time.
    pub fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        if let Owner::Mapped(mapping) = &*self.owner {
            // A refusal only costs speed.
            let _ = mapping.advise_range(memmap2::Advice::HugePage, self.range.start, self.len());
        }
    }

    /// Takes mapped pages out of this process's resident set. They come back when read again.
    pub fn release(&self) {
        #[cfg(unix)]
        if let Owner::Mapped(mapping) = &*self.owner {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the mapping is shared and read-only, so dropped pages are reloaded from
            // the file with the same contents. A refusal only costs memory.
            let _ = unsafe { mapping.unchecked_advise_range(advice, self.range.start, self.len()) };
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let all: &[u8] = match &*self.owner {
            Owner::Mapped(mapping) => mapping,
            Owner::Static(bytes) => bytes,
            Owner::Heap(bytes) => bytes,
        };
        &all[self.range.clone()]
    }
}

impl From<&'static [u8]> for Bytes {
    fn from(bytes: &'static [u8]) -> Self {
        Self { range: 0..bytes.len(), owner: Arc::new(Owner::Static(bytes)) }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), owner: Arc::new(Owner::Heap(bytes)) }
    }
}

impl std::fmt::Debug for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Bytes({} long)", self.range.len())
    }
}
