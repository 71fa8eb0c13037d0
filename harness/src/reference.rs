//! Has PyTorch dump a reference trace, and keeps it for next time.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde_json::json;
use tokscope_engine::internal::Partial;
use tokscope_hub::internal::{folder_of, hash_settings};
use tokscope_trace::Trace;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::models::{self, Located};
use crate::{console, python, storage};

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
    pub has_gradients: bool,
}

impl Request<'_> {
    /// The trace's file.
    pub fn path(&self) -> Result<PathBuf> {
        let kept = storage::cached_file(&format!("references/{}.safetensors", self.key()?))?;
        let path = kept.path();
        if kept.verified().is_none() || Trace::open(path).is_err() {
            // A folder of its own takes the script's partial files with it.
            let partial = Partial::folder_in(folder_of(path))?;
            let dumped = partial.path().join("trace.safetensors");
            let arguments = self.arguments(&dumped)?;
            console::note(format_args!("running {} in PyTorch", self.model.title()));
            python::run_script("dump.py", arguments)?;
            std::fs::rename(&dumped, path).context("PyTorch's dump.py wrote no trace")?;
            kept.record()?;
        }
        Ok(path.into())
    }

    fn key(&self) -> Result<String> {
        let models = [Some(self.model), self.base].into_iter().flatten();
        let models: Vec<_> = models.map(|located| models::source_id(&located.model)).collect();
        let program = python::identity() + if self.has_gradients { "--gradients" } else { "" };
        key(&models, &self.input, &self.last_positions, &program)
    }

    fn arguments(&self, output: &Path) -> Result<Vec<OsString>> {
        let list = |numbers: &[u32]| numbers.iter().join(",");
        let mut arguments = vec!["-o".into(), output.into(), "-m".into()];
        // Only GGUF weights can be put into another model's configuration.
        let is_configuration = |base: &&Located| {
            let has_own_adapter =
                base.model.adapter().is_some() && base.separate_adapter().is_none();
            self.model.model.folder().is_none() && !has_own_adapter
        };
        if let Some(base) = self.base.filter(is_configuration) {
            arguments.extend([models::path_for_pytorch(base)?.into(), "--weights".into()]);
        }
        arguments.push(models::path_for_pytorch(self.model)?.into());
        arguments.extend(models::adapter_for_pytorch(self.model)?);
        arguments.extend(self.has_gradients.then(|| "--gradients".into()));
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
            hash_settings(folder_of(tokenizer), &mut beside);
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
