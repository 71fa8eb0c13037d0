//! One file that installs tokscope, models and their traces on a board without network or Python.

mod archive;
pub mod binary;
mod elf;
pub mod model;
pub mod wheel;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokscope_engine::internal::AtomicFile;

use crate::embedded::{Embedded, embed};
use archive::{Contents, Member};
pub use elf::Arch;
use model::Packed;

const VERSION: &str = env!("CARGO_PKG_VERSION");
static INSTALLER: Embedded = embed!("install.sh");
static LICENSE: &str = include_str!(concat!(env!("OUT_DIR"), "/embedded/LICENSE"));

pub struct Bundle {
    pub arch: Arch,
    pub binary: Vec<u8>,
    pub wheel: Option<PathBuf>,
    pub models: Vec<Packed>,
}

impl Bundle {
    /// Returns the file's SHA-256.
    pub fn write(self, output: AtomicFile, name: &Path) -> Result<String> {
        let working_bytes = self.models.iter().map(|model| model.working_bytes).sum::<u64>();
        let facts = [
            ("version", VERSION.to_owned()),
            ("architecture", self.arch.to_string()),
            ("cache KiB", working_bytes.div_ceil(1024).to_string()),
        ];
        let titles: String = self.models.iter().map(|model| model.title.clone() + "\n").collect();
        // Paths are as they will be under the prefix. The installer reads MODELS, and drops it.
        let mut members = vec![
            Member::program("bin/tokscope", self.binary),
            Member::text("share/tokscope/LICENSE", LICENSE),
            Member::text("MODELS", &titles),
        ];
        if let Some(wheel) = self.wheel {
            let name = wheel.file_name().unwrap_or_default().display();
            members.push(Member::file(format!("share/tokscope/wheels/{name}"), &wheel)?);
        }
        members.extend(self.models.into_iter().flat_map(|model| model.members));
        let installer = Member::program("share/tokscope/install.sh", INSTALLER.bytes().into());
        let sum = Contents { facts: &facts, installer, members }
            .write(output.file())
            .with_context(|| name.display().to_string())?;
        output.commit()?;
        Ok(sum)
    }
}
