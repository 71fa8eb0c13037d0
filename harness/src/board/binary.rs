//! Which build of tokscope a board gets.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::storage;

#[derive(Clone, Debug)]
pub struct Binary {
    pub path: PathBuf,
    pub hash: String,
    /// As `uname -s` and `uname -m` put them.
    system: [&'static str; 2],
}

impl Binary {
    pub fn this() -> Result<Self> {
        let path = std::env::current_exe()?;
        let system = match std::env::consts::OS {
            "macos" => ["Darwin", if cfg!(target_arch = "aarch64") { "arm64" } else { "x86_64" }],
            "linux" => ["Linux", std::env::consts::ARCH],
            other => [other, std::env::consts::ARCH],
        };
        Ok(Self { hash: storage::hash_file(&path)?, path, system })
    }

    pub fn open(path: &Path) -> Result<Self> {
        let (mut header, name) = (Vec::new(), || path.display().to_string());
        let hash = storage::hash_file(path)?;
        std::fs::File::open(path)
            .and_then(|file| file.take(20).read_to_end(&mut header))
            .with_context(name)?;
        let cpu = match header[..] {
            [0x7f, b'E', b'L', b'F', 2, .., 183, 0] => "aarch64",
            [0x7f, b'E', b'L', b'F', 2, .., 62, 0] => "x86_64",
            _ => bail!(
                "{}: expected tokscope built for 64-bit Linux on ARM or x86; `cargo build-pi` makes one",
                name()
            ),
        };
        Ok(Self { path: path.into(), hash, system: ["Linux", cpu] })
    }

    /// In order of preference: those given, this program, and what `cargo build-pi` left near it.
    pub fn candidates(given: &[PathBuf]) -> Result<Vec<Self>> {
        let this = Self::this()?;
        let target = this.path.ancestors().nth(2);
        let built = target.map(|folder| folder.join("aarch64-unknown-linux-gnu/release/tokscope"));
        let mut found = given.iter().map(|path| Self::open(path)).collect::<Result<Vec<_>>>()?;
        found.extend([this].into_iter().chain(built.and_then(|path| Self::open(&path).ok())));
        Ok(found)
    }
}

pub fn refuse_32_bit([_, cpu, bits]: &[String; 3]) -> Result<()> {
    let is_narrow = cpu.starts_with("armv") || cpu.ends_with("86") || bits == "32";
    ensure!(
        !is_narrow,
        "the board runs a 32-bit system ({cpu}), but tokscope needs a 64-bit one; install the 64-bit OS"
    );
    Ok(())
}

pub fn choose<'a>(candidates: &'a [Binary], [system, cpu, _]: &[String; 3]) -> Result<&'a Binary> {
    candidates.iter().find(|binary| binary.system == [system, cpu]).with_context(|| {
        format!(
            "there is no binary for this {cpu} {system} board; make one (for a Raspberry Pi, `cargo build-pi` in tokscope's source) and name it with --board-binary"
        )
    })
}
