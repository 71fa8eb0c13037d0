//! Which build of tokscope a board gets.

use std::ffi::OsStr;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::host::{self, HOST, Host};
use crate::storage;

#[derive(Clone, Debug)]
pub struct Binary {
    pub path: PathBuf,
    pub hash: String,
    /// As `uname -s` and `uname -m` put them.
    system: [&'static str; 2],
    /// It is known to need the system's 64-bit libraries.
    is_dynamic: bool,
    /// If there is one, `path` is a library that runs nowhere else.
    host: Option<&'static Host>,
}

impl Binary {
    pub fn this() -> Result<Self> {
        let path = host::own_file()?;
        let system = match std::env::consts::OS {
            "macos" => ["Darwin", if cfg!(target_arch = "aarch64") { "arm64" } else { "x86_64" }],
            "linux" => ["Linux", std::env::consts::ARCH],
            other => [other, std::env::consts::ARCH],
        };
        let is_dynamic = !cfg!(target_feature = "crt-static");
        Ok(Self { hash: storage::hash_file(&path)?, path, system, is_dynamic, host: HOST.get() })
    }

    pub fn open(path: &Path) -> Result<Self> {
        let mut header = Vec::new();
        let name = || path.display().to_string();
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
        Ok(Self { path: path.into(), hash, system: ["Linux", cpu], is_dynamic: false, host: None })
    }

    /// The words that start it on this machine.
    pub fn command(&self) -> Vec<&OsStr> {
        match self.host {
            Some(host) => host.command.iter().map(AsRef::as_ref).collect(),
            None => vec![self.path.as_os_str()],
        }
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

/// Only the kernel counts: a 64-bit one runs a static binary among 32-bit programs.
pub fn refuse_32_bit([_, cpu, _]: &[String; 3]) -> Result<()> {
    ensure!(
        !cpu.starts_with("armv") && !cpu.ends_with("86"),
        "the board runs a 32-bit system ({cpu}), but tokscope needs a 64-bit kernel; install the \
         64-bit OS or, on a Pi 3, 4 or Zero 2W, put arm_64bit=1 in config.txt and reboot"
    );
    Ok(())
}

pub fn choose<'a>(
    candidates: &'a [Binary],
    [system, cpu, bits]: &[String; 3],
) -> Result<&'a Binary> {
    let runs = |binary: &&Binary| {
        binary.host.is_none()
            && binary.system == [system, cpu]
            && !(binary.is_dynamic && bits == "32")
    };
    candidates.iter().find(runs).with_context(|| {
        format!(
            "there is no binary for this {cpu} {system} board; make one (for a Raspberry Pi, `cargo build-pi` in tokscope's source) and name it with --board-binary"
        )
    })
}
