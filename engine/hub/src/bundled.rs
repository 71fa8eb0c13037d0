//! Finds the models that a bundle has installed, by the names that they had where it was made.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::files::{children, read_text};

/// What a model's folder under [`Bundled::FOLDER`] says of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bundled {
    /// Without the quantization. The first is the one to show.
    pub names: Vec<String>,
    /// As it was asked for.
    pub quant: Option<String>,
    /// The file or folder to open, inside `folder`.
    pub entry: PathBuf,
    /// Where it was found.
    #[serde(skip)]
    pub folder: PathBuf,
}

impl Bundled {
    /// Inside an install's prefix.
    pub const FOLDER: &str = "share/tokscope/models";
    /// The file that holds this struct. Another layout would get another name.
    pub const DESCRIPTION: &str = "bundled-1.json";
    /// The PyTorch trace.
    pub const REFERENCE: &str = "reference.safetensors";

    /// Those of the nearest install come first.
    pub fn all() -> Vec<Self> {
        let folders = prefixes().into_iter().flat_map(|it| children(&it.join(Self::FOLDER)));
        folders.filter_map(Self::read).collect()
    }

    fn read(folder: PathBuf) -> Option<Self> {
        let text = read_text(&folder.join(Self::DESCRIPTION), 1 << 16).ok()?;
        Some(Self { folder, ..serde_json::from_str(&text).ok()? })
    }

    /// Those of this name, at any quantization.
    pub fn called(name: &str) -> Vec<Self> {
        Self::all().into_iter().filter(|it| it.names.iter().any(|own| own == name)).collect()
    }

    /// What to write after `-m`.
    pub fn title(&self) -> String {
        let name = self.names.first().cloned().unwrap_or_default();
        self.quant.iter().fold(name, |name, quant| format!("{name}:{quant}"))
    }

    /// The file or folder to open.
    pub fn path(&self) -> PathBuf {
        self.folder.join(&self.entry)
    }
}

/// The running program need not be the installed one: it may be Python.
fn prefixes() -> Vec<PathBuf> {
    if let Some(chosen) = std::env::var_os("TOKSCOPE_PREFIX").filter(|it| !it.is_empty()) {
        return Vec::from_iter(std::path::absolute(chosen));
    }
    let program = std::env::current_exe().unwrap_or_default();
    let own = program.ancestors().nth(2).map(Path::to_owned);
    let usual = std::env::home_dir().map(|home| home.join(".local")).into_iter();
    let others = usual.chain(["/usr/local".into()]).filter(|it| Some(it) != own.as_ref());
    own.iter().cloned().chain(others).collect()
}
