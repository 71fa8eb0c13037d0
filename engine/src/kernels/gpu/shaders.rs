//! The files in `shaders/`, as they are built in or as the environment replaces them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use itertools::Itertools;
use tokscope_base::error::InFile;
use tokscope_base::{Error, Result};

use super::source::Source;

/// Names a folder whose files replace the built-in ones of the same names.
const FOLDER_VARIABLE: &str = "TOKSCOPE_SHADERS";
const MOST_FILE_BYTES: u64 = 1 << 20;

macro_rules! built_in {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("shaders/", $name, ".wgsl")))),*] };
}

const FILES: [(&str, &str); 18] = built_in!(
    "attention",
    "attention_rows",
    "ceilings",
    "common",
    "conv",
    "linear_attention",
    "mamba3",
    "math",
    "matmul",
    "matvec",
    "pages",
    "panels",
    "receipt",
    "route",
    "routing",
    "rows",
    "scan",
    "streams"
);

/// The text of each file.
pub(crate) struct Shaders(BTreeMap<&'static str, Cow<'static, str>>);

impl Shaders {
    pub fn load() -> Result<Self> {
        let mut shaders = Self(FILES.into_iter().map(|(name, text)| (name, text.into())).collect());
        if let Some(folder) = std::env::var_os(FOLDER_VARIABLE).filter(|it| !it.is_empty()) {
            shaders.replace_from(Path::new(&folder))?;
        }
        Ok(shaders)
    }

    fn replace_from(&mut self, folder: &Path) -> Result<()> {
        let mut is_any = false;
        for entry in folder.read_dir().in_file(folder)? {
            let path = entry.in_file(folder)?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            // Editors keep hidden files beside the real ones.
            let Some(name) = name.strip_suffix(".wgsl").filter(|it| !it.starts_with('.')) else {
                continue;
            };
            let Some(text) = self.0.get_mut(name) else {
                let names = FILES.map(|(name, _)| name).join(", ");
                return Err(Error::file(
                    &path,
                    format!("no shader has this name; there are {names}"),
                ));
            };
            let file = path.metadata().in_file(&path)?;
            if !file.is_file() || file.len() > MOST_FILE_BYTES {
                return Err(Error::file(&path, "expected a shader of at most 1 MiB"));
            }
            let read = std::fs::read_to_string(&path).in_file(&path)?;
            *text = read.trim_start_matches('\u{feff}').to_owned().into();
            is_any = true;
        }
        let problem = format!(
            "{FOLDER_VARIABLE} names this folder, but it has no .wgsl file; copy some from \
             engine/src/kernels/gpu/shaders"
        );
        if is_any { Ok(()) } else { Err(Error::file(folder, problem)) }
    }

    /// Names the files that were replaced, and ends with a hash that tells one edit from another.
    pub fn warning(&self) -> Option<String> {
        let changed = FILES.iter().filter(|(name, text)| self.0[name] != *text);
        let names = changed.map(|(name, _)| format!("{name}.wgsl")).join(", ");
        (!names.is_empty()).then(|| {
            let hash = xxhash_rust::xxh3::xxh3_64(self.0.values().join("").as_bytes());
            format!("{FOLDER_VARIABLE} replaces {names} (edit {:08x})", hash as u32)
        })
    }

    pub fn text_of(&self, source: &Source) -> String {
        let all = source.with_prelude();
        all.files.iter().fold(all.text.clone(), |text, name| text + &self.0[name] + "\n")
    }

    /// The file and the line there, for a line of that text. `None` among the constants.
    pub fn place_of(&self, source: &Source, line: usize) -> Option<String> {
        let all = source.with_prelude();
        let mut line = line.checked_sub(all.text.lines().count()).filter(|&line| line > 0)?;
        all.files.iter().find_map(|name| {
            let count = self.0[name].matches('\n').count() + 1;
            let place = (line <= count).then(|| format!("{name}.wgsl:{line}"));
            line = line.saturating_sub(count);
            place
        })
    }
}
