//! Has PyTorch dump a reference trace, and keeps it for next time.

mod environment;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::Xxh3;

use crate::models::{self, Located};
use crate::trace::Trace;
use crate::{console, storage};

macro_rules! embedded {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../embedded/", $name)))),*] };
}

static SCRIPTS: &[(&str, &str)] = &embedded![
    "dump.py",
    "gguf_blocks.py",
    "gguf_model.py",
    "gguf_settings.py",
    "gguf_tokenizer.py",
    "loading.py",
    "problems.py",
    "recorder.py",
    "recording.py",
    "trace_file.py",
    "unpickle.py"
];

/// Runs one of the scripts in the reference environment.
pub fn run_script(name: &str, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
    let python = environment::python()?;
    let folder = tempfile::tempdir_in(storage::cache_dir()?)?;
    for (name, text) in SCRIPTS {
        std::fs::write(folder.path().join(name), text)?;
    }
    let mut command = Command::new(&python);
    command.arg(folder.path().join(name)).args(arguments);
    let status = command.stdin(Stdio::null()).stdout(std::io::stderr()).status();
    let advice = "set TOKSCOPE_PYTHON to a Python that has torch, transformers and gguf";
    let status = status.with_context(|| format!("cannot run {}; {advice}", python.display()))?;
    ensure!(
        status.success(),
        "PyTorch's {name} with {} failed ({status}); its own message is above",
        python.display()
    );
    Ok(())
}

/// What to run the reference on.
pub enum Input {
    /// Text, and the `tokenizer.json` for PyTorch's side to read it with.
    Text(String, PathBuf),
    Tokens(Vec<u32>),
}

pub struct Request<'a> {
    pub model: &'a Located,
    /// Gives the configuration, while `model` still gives the weights.
    pub base: Option<&'a Located>,
    pub input: Input,
    /// The positions of the last few tokens, where they jump ahead.
    pub last_positions: Vec<u32>,
}

impl Request<'_> {
    /// The trace's file.
    pub fn path(&self) -> Result<PathBuf> {
        let path = storage::cached_path(&format!("references/{}.safetensors", self.key()?))?;
        if Trace::open(&path).is_err() {
            console::note(format_args!("running {} in PyTorch", self.model.title()));
            run_script("dump.py", self.arguments(&path)?)?;
        }
        Ok(path)
    }

    fn key(&self) -> Result<String> {
        let mut hasher = Xxh3::new();
        for located in [Some(self.model), self.base].into_iter().flatten() {
            hasher.update(models::source_id(&located.model).as_bytes());
        }
        match &self.input {
            Input::Text(text, tokenizer) => {
                hasher.update(
                    &std::fs::read(tokenizer).with_context(|| tokenizer.display().to_string())?,
                );
                hasher.update(text.as_bytes());
            }
            Input::Tokens(tokens) => hasher.update(format!("{tokens:?}").as_bytes()),
        }
        hasher.update(format!("{:?}", self.last_positions).as_bytes());
        SCRIPTS.iter().for_each(|(_, text)| hasher.update(text.as_bytes()));
        hasher.update(environment::identity().as_bytes());
        Ok(format!("{:032x}", hasher.digest128()))
    }

    fn arguments(&self, output: &Path) -> Result<Vec<OsString>> {
        let list =
            |numbers: &[u32]| numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let mut arguments = vec!["-o".into(), output.into(), "-m".into()];
        // Only GGUF weights can be put into another model's configuration.
        if let Some(base) = self.base.filter(|_| self.model.model.folder().is_none()) {
            arguments.extend([base.path_on_disk()?.into(), "--weights".into()]);
        }
        arguments.push(self.model.path_on_disk()?.into());
        match &self.input {
            Input::Text(text, tokenizer) => {
                arguments.extend([
                    format!("--prompt={text}").into(),
                    "--tokenizer".into(),
                    tokenizer.into(),
                ]);
            }
            Input::Tokens(tokens) => arguments.push(format!("--tokens={}", list(tokens)).into()),
        }
        if !self.last_positions.is_empty() {
            arguments.push(format!("--last-positions={}", list(&self.last_positions)).into());
        }
        Ok(arguments)
    }
}
