//! What a bundle needs to know of a 64-bit Linux executable.

use std::fmt;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Arch {
    #[value(alias = "arm64")]
    Aarch64,
    #[value(name = "x86_64", alias = "x86-64", alias = "amd64")]
    X86_64,
}

/// As `uname -m` puts it.
impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Aarch64 { "aarch64" } else { "x86_64" })
    }
}

const FILE_HEADER_BYTES: usize = 64;
const SEGMENT_HEADER_BYTES: usize = 56;
const INTERPRETER_SEGMENT: usize = 3;

pub struct Elf<'a> {
    pub arch: Arch,
    /// It needs the system's libraries.
    pub is_dynamic: bool,
    /// The file up to the end of its last segment. Only symbols and section headers follow.
    pub loaded: &'a [u8],
}

impl<'a> Elf<'a> {
    /// `None` for any other file, or one that is cut short.
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let arch = match file.get(..20)? {
            [0x7f, b'E', b'L', b'F', 2, 1, .., 183, 0] => Arch::Aarch64,
            [0x7f, b'E', b'L', b'F', 2, 1, .., 62, 0] => Arch::X86_64,
            _ => return None,
        };
        // A library, such as the Python package's, has no entry point.
        number(file, 24, 8).filter(|&entry| entry != 0)?;
        let (table_start, count) = (number(file, 32, 8)?, number(file, 56, 2)?);
        let table = file.get(table_start..)?.get(..count * SEGMENT_HEADER_BYTES)?;
        let mut end = FILE_HEADER_BYTES.max(table_start + table.len());
        let mut is_dynamic = false;
        for segment in table.chunks(SEGMENT_HEADER_BYTES) {
            let (offset, size) = (number(segment, 8, 8)?, number(segment, 32, 8)?);
            end = end.max(offset.checked_add(size)?);
            is_dynamic |= number(segment, 0, 4)? == INTERPRETER_SEGMENT;
        }
        Some(Self { arch, is_dynamic, loaded: file.get(..end)? })
    }

    /// Without symbols, as `llvm-strip --strip-sections` leaves it. This machine's `strip` may not
    /// know the board's CPU.
    pub fn stripped(&self) -> Vec<u8> {
        let mut file = self.loaded.to_vec();
        // The section headers' offset, and then their size, their count and the index of their names.
        file[40..48].fill(0);
        file[58..64].fill(0);
        file
    }
}

fn number(bytes: &[u8], offset: usize, len: usize) -> Option<usize> {
    let mut wide = [0; 8];
    wide[..len].copy_from_slice(bytes.get(offset..offset + len)?);
    u64::from_le_bytes(wide).try_into().ok()
}
