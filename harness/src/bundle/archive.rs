//! The bundle's format: a shell header of 4,096 bytes, a tar archive, and the SHA-256 of both.
//!
//! The header checks that sum and starts the installer, which is the archive's first file and checks
//! the sum again. Damage to one of the two is thus found by the other. A damaged header is still run,
//! so it is one block with no comment and no command that deletes, and may not overwrite a file.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::console;

const FORMAT: u32 = 1;
const HEADER_BYTES: usize = 4096;
const HEADER: &str = include_str!("header.sh");

pub struct Member {
    path: String,
    mode: u32,
    bytes: u64,
    source: Source,
}

enum Source {
    Memory(Vec<u8>),
    File(PathBuf),
}

impl Member {
    pub fn program(path: &str, bytes: Vec<u8>) -> Self {
        let len = bytes.len() as u64;
        Self { path: path.into(), mode: 0o755, bytes: len, source: Source::Memory(bytes) }
    }

    pub fn text(path: &str, text: &str) -> Self {
        Self { mode: 0o644, ..Self::program(path, text.into()) }
    }

    pub fn file(path: String, source: &Path) -> Result<Self> {
        let name = || console::printable(&source.to_string_lossy());
        // Lists of sums have a line for each file, and a backslash is their escape.
        ensure!(
            !path.contains(|c: char| c.is_control() || c == '\\'),
            "{}: found a control character or a backslash in the file's name; rename it",
            name()
        );
        let bytes = source.metadata().with_context(name)?.len();
        Ok(Self { path, mode: 0o644, bytes, source: Source::File(source.into()) })
    }

    /// Returns its line of SHA256SUMS.
    fn append_to(&self, archive: &mut tar::Builder<impl Write>) -> Result<String> {
        let reader: Box<dyn Read> = match &self.source {
            Source::Memory(bytes) => Box::new(&bytes[..]),
            Source::File(path) => {
                Box::new(File::open(path).with_context(|| path.display().to_string())?)
            }
        };
        // No owner and no date, so that the same inputs give the same bundle.
        let mut header = tar::Header::new_gnu();
        header.set_size(self.bytes);
        header.set_mode(self.mode);
        header.set_uid(0);
        header.set_gid(0);
        let mut reader = Hashed::new(reader.take(self.bytes));
        archive.append_data(&mut header, &self.path, &mut reader)?;
        ensure!(reader.inner.limit() == 0, "{} shrank while it was read; try again", self.path);
        Ok(format!("{}  {}\n", reader.sum(), self.path))
    }
}

pub struct Contents<'a> {
    /// For the installer, and for whoever looks at the file with `head`.
    pub facts: &'a [(&'a str, String)],
    pub installer: Member,
    pub members: Vec<Member>,
}

impl Contents<'_> {
    /// Returns the SHA-256 of all that it wrote.
    pub fn write(&self, file: &File) -> Result<String> {
        let all = || [&self.installer].into_iter().chain(&self.members);
        let bar = console::progress("bundling", "{msg} {wide_bar} {percent}% {eta}");
        bar.set_length(all().map(|member| member.bytes).sum());
        let mut output = Hashed::new(BufWriter::with_capacity(1 << 20, bar.wrap_write(file)));
        output.write_all(self.header().as_bytes())?;

        let mut archive = tar::Builder::new(output);
        let sums = all().map(|it| it.append_to(&mut archive)).collect::<Result<String>>()?;
        Member::text("SHA256SUMS", &sums).append_to(&mut archive)?;
        let mut output = archive.into_inner()?;
        // No newline follows, since a shell would not notice its loss.
        output.write_all(output.sum().as_bytes())?;
        output.flush()?;
        Ok(output.sum())
    }

    fn header(&self) -> String {
        let code = HEADER.replace("@INSTALLER_BYTES@", &self.installer.bytes.to_string());
        let mut text = format!("{code}\nA tokscope bundle. Run it with sh.\nformat: {FORMAT}\n");
        text.extend(self.facts.iter().map(|(key, value)| format!("{key}: {value}\n")));
        format!("{text:<width$}\n", width = HEADER_BYTES - 1)
    }
}

/// Hashes what is read from `inner`, or written to it.
struct Hashed<T> {
    inner: T,
    hasher: Sha256,
}

impl<T> Hashed<T> {
    fn new(inner: T) -> Self {
        Self { inner, hasher: Sha256::new() }
    }

    fn sum(&self) -> String {
        self.hasher.clone().finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

impl<T: Read> Read for Hashed<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}

impl<T: Write> Write for Hashed<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
