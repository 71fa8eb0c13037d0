//! Has PyTorch dump a reference trace, and keeps it for next time.

mod environment;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokscope_engine::internal::Partial;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::models::{self, Located};
use crate::trace::Trace;
use crate::{console, shutdown, storage};

macro_rules! embedded {
    ($($name:literal),*) => { [$(($name, include_str!(concat!(env!("OUT_DIR"), "/embedded/", $name)))),*] };
}

static SCRIPTS: &[(&str, &str)] = &embedded![
    "dump.py",
    "gguf_blocks.py",
    "gguf_model.py",
    "gguf_settings.py",
    "gguf_tokenizer.py",
    "loading.py",
    "output_file.py",
    "problems.py",
    "recorder.py",
    "recording.py",
    "trace_file.py",
    "unpickle.py"
];

/// Runs one of the scripts in the reference environment.
pub fn run_script(name: &str, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
    let python = environment::python()?;
    let folder = Partial::folder_in(storage::cache_dir()?)?;
    for (name, text) in SCRIPTS {
        std::fs::write(folder.path().join(name), text)?;
    }
    let mut command = Command::new(&python);
    command.arg(folder.path().join(name)).args(arguments);
    let status = run(&mut command);
    let advice = "set TOKSCOPE_PYTHON to a Python that has torch, transformers and gguf";
    let status = status.with_context(|| format!("cannot run {}; {advice}", python.display()))?;
    ensure!(
        status.success(),
        "PyTorch's {name} with {} failed ({status}); its own message is above",
        python.display()
    );
    Ok(())
}

/// Runs a program whose output is for the user's eyes.
fn run(command: &mut Command) -> std::io::Result<ExitStatus> {
    shutdown::end_with_this_process(command);
    let status = command.stdin(Stdio::null()).stdout(std::io::stderr()).status();
    shutdown::wait_if_ending();
    status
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
        let kept = storage::cached_file(&format!("references/{}.safetensors", self.key()?))?;
        let path = kept.path();
        if kept.verified().is_none() || Trace::open(path).is_err() {
            console::note(format_args!("running {} in PyTorch", self.model.title()));
            // A folder of its own takes the script's partial files with it.
            let partial = Partial::folder_in(models::selection::folder_of(path))?;
            let dumped = partial.path().join("trace.safetensors");
            run_script("dump.py", self.arguments(&dumped)?)?;
            std::fs::rename(&dumped, path).context("PyTorch's dump.py wrote no trace")?;
            kept.record()?;
        }
        Ok(path.into())
    }

    fn key(&self) -> Result<String> {
        let models = [Some(self.model), self.base].into_iter().flatten();
        let models: Vec<_> = models.map(|located| models::source_id(&located.model)).collect();
        let scripts: String = SCRIPTS.iter().map(|(_, text)| *text).collect();
        key(&models, &self.input, &self.last_positions, &(scripts + &environment::identity()))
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

/// `program` stands for the scripts and the packages that they run on.
fn key(models: &[String], input: &Input, last_positions: &[u32], program: &str) -> Result<String> {
    let input = match input {
        Input::Text(text, tokenizer) => {
            // The files beside it may add tokens.
            let mut beside = Xxh3::new();
            models::hash_settings(models::selection::folder_of(tokenizer), &mut beside);
            json!([text, storage::hash_file(tokenizer)?, beside.digest()])
        }
        Input::Tokens(tokens) => json!(tokens),
    };
    let all = json!([models, input, last_positions, program]).to_string();
    Ok(format!("{:032x}", xxh3_128(all.as_bytes())))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hash is Python's `xxhash.xxh3_128_hexdigest` of `[["a","b"],[1,2],[9],"p"]`.
    #[test]
    fn a_references_key_is_pinned() {
        let key = key(&["a".into(), "b".into()], &Input::Tokens(vec![1, 2]), &[9], "p");
        assert_eq!(key.unwrap(), "0edcecc4cee356cbd6d8731a416257bd");
    }
}
