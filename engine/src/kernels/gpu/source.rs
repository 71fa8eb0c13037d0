//! Puts a kernel's text together: constants for its shapes, and files from `shaders/`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use itertools::Itertools;
use tokscope_base::error::InFile;
use tokscope_base::{Error, Result};

use crate::format::blocks::CODEBOOK;
use crate::graph::{Function, Scoring};
use crate::kernels::kv::PAGE_TOKENS;
use crate::kernels::rowwise::{GELU, TAIL, TAIL_END, TAIL_STRETCH};

/// Names a folder whose files replace the built-in ones of the same names.
const FOLDER_VARIABLE: &str = "TOKSCOPE_SHADERS";
const MOST_FILE_BYTES: u64 = 1 << 20;

/// The activations that one kernel can read and write.
pub(crate) const MOST_VALUES: usize = 64;
/// Routing keeps a token's scores in a workgroup's memory.
pub(crate) const MOST_EXPERTS: usize = 1024;
/// A grid is no larger on any device, in any dimension.
pub(crate) const MOST_WORKGROUPS: usize = 65_535;
/// The workgroups that share one token's attention.
pub(crate) const SPLITS: usize = 8;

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

/// A value as WGSL spells it.
pub(crate) trait Literal {
    fn wgsl(&self) -> String;
}

impl Literal for usize {
    fn wgsl(&self) -> String {
        format!("{}u", (*self).min(u32::MAX as usize))
    }
}

impl Literal for bool {
    fn wgsl(&self) -> String {
        self.to_string()
    }
}

impl Literal for f32 {
    /// WGSL has no infinity.
    fn wgsl(&self) -> String {
        format!("{:e}f", self.clamp(-3e38, 3e38))
    }
}

impl<const N: usize> Literal for [f32; N] {
    fn wgsl(&self) -> String {
        format!("array({})", self.iter().map(f32::wgsl).join(", "))
    }
}

impl Literal for Function {
    fn wgsl(&self) -> String {
        (*self as usize).wgsl()
    }
}

impl Literal for Scoring {
    fn wgsl(&self) -> String {
        (*self as usize).wgsl()
    }
}

/// An expression.
impl Literal for String {
    fn wgsl(&self) -> String {
        self.clone()
    }
}

/// One kernel for one shape. Layers that are alike have equal sources, and share a pipeline.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Source {
    files: Vec<&'static str>,
    text: String,
}

impl Source {
    pub fn with(mut self, name: &str, value: impl Literal) -> Self {
        self.text += &format!("const {name} = {};\n", value.wgsl());
        self
    }

    pub fn with_code(mut self, code: &str) -> Self {
        self.text += code;
        self
    }

    pub fn with_file(mut self, name: &'static str) -> Self {
        if !self.files.contains(&name) {
            self.files.push(name);
        }
        self
    }

    pub fn joined(self, other: &Self) -> Self {
        other.files.iter().fold(self.with_code(&other.text), |all, name| all.with_file(name))
    }

    pub fn name(&self) -> String {
        self.files.iter().map(|name| format!("{name}.wgsl")).join(", ")
    }
}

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
        let all = Self::whole(source);
        all.files.iter().fold(all.text.clone(), |text, name| text + &self.0[name] + "\n")
    }

    /// The file and the line there, for a line of that text. `None` among the constants.
    pub fn place_of(&self, source: &Source, line: usize) -> Option<String> {
        let all = Self::whole(source);
        let mut line = line.checked_sub(all.text.lines().count()).filter(|&line| line > 0)?;
        all.files.iter().find_map(|name| {
            let count = self.0[name].matches('\n').count() + 1;
            let place = (line <= count).then(|| format!("{name}.wgsl:{line}"));
            line = line.saturating_sub(count);
            place
        })
    }

    fn whole(source: &Source) -> Source {
        Source::default()
            .with_file("common")
            .with_file("math")
            .with("MOST_VALUES", MOST_VALUES)
            .with("MOST_EXPERTS", MOST_EXPERTS)
            .with("PAGE", PAGE_TOKENS)
            .with("SPLITS", SPLITS)
            .with("CODEBOOK", CODEBOOK.map(f32::from))
            .with("GELU", GELU)
            .with("TAIL", TAIL)
            .with("TAIL_END", TAIL_END)
            .with("TAIL_STRETCH", TAIL_STRETCH)
            .with("SILU", Function::Silu)
            .with("GELU_TANH", Function::GeluTanh)
            .with("GELU_ERF", Function::GeluErf)
            .with("SIGMOID", Function::Sigmoid)
            .with("RELU_SQUARED", Function::ReluSquared)
            .with("SCORES_BY_SOFTMAX", Scoring::Softmax)
            .with("SCORES_BY_SIGMOID", Scoring::Sigmoid)
            .with("SCORES_BY_SQRT_SOFTPLUS", Scoring::SqrtSoftplus)
            .joined(source)
    }
}
