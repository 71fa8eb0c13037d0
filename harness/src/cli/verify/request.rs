//! What PyTorch is asked for when `verify` has no reference.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tokscope_hub::internal::VOCABULARIES;
use tokscope_trace::Trace;
use tokscope_verify::probes;

use super::Arguments;
use crate::cli::options::TokenizerChoice;
use crate::console::{self, shell_word};
use crate::models::{self, Located};
use crate::reference::{Input, Request};

/// What the user chose to run.
pub struct Probe<'a> {
    prompt: Option<&'a str>,
    tokens: &'a [u32],
    tokenizer: &'a TokenizerChoice,
}

impl Arguments {
    pub(super) fn probe(&self) -> Probe<'_> {
        Probe { prompt: self.prompt.as_deref(), tokens: &self.tokens, tokenizer: &self.tokenizer }
    }
}

/// The trace that `verify` uses when it is given only the model.
pub fn default_reference(model: &Located) -> Result<PathBuf> {
    let probe =
        Probe { prompt: None, tokens: &[], tokenizer: &TokenizerChoice { tokenizer: None } };
    probe.reference(model, model.base.as_deref())
}

impl Probe<'_> {
    pub fn is_default(&self) -> bool {
        self.prompt.is_none() && self.tokens.is_empty()
    }

    /// The trace's file: the one from the model's bundle, or else one that PyTorch dumps.
    pub fn reference(&self, model: &Located, base: Option<&Located>) -> Result<PathBuf> {
        match model.reference.as_ref().filter(|_| self.is_default()) {
            Some(bundled) => {
                console::note(
                    "the trace is a bundle's, so any conversion of the model is not checked",
                );
                Ok(bundled.clone())
            }
            None => self.request(model, base)?.path(),
        }
    }

    /// A file with PyTorch's gradients too.
    pub fn gradients(&self, model: &Located) -> Result<PathBuf> {
        let request = self.request(model, model.base.as_deref())?;
        Request { has_gradients: true, last_positions: Vec::new(), ..request }.path()
    }

    fn request<'a>(&self, model: &'a Located, base: Option<&'a Located>) -> Result<Request<'a>> {
        let config = model.model.config();
        let chosen = self.tokenizer.tokenizer.as_deref();
        let is_default = self.is_default();
        let text = self.prompt.unwrap_or(probes::TEXT);
        let encoded = || anyhow::Ok(self.tokenizer.of(model)?.encode(text)?);
        let fits =
            |tokens: &Vec<u32>| tokens.iter().all(|&token| (token as usize) < config.vocab_size);
        let (tokens, is_text) = match (self.tokens.is_empty(), is_default && chosen.is_none()) {
            (false, _) => (self.tokens.to_vec(), false),
            (true, true) => encoded()
                .ok()
                .filter(fits)
                .map_or_else(|| (probes::tokens(config), false), |tokens| (tokens, true)),
            (true, false) => (encoded()?, true),
        };
        ensure!(!tokens.is_empty(), "the prompt has no tokens; give some text");
        ensure!(
            fits(&tokens),
            "found a token outside this model's ids, 0 to {}",
            config.vocab_size - 1
        );
        let len = tokens.len();
        model.model.check_reach(len)?;
        let tokens = if is_default { probes::past_window(config, tokens) } else { tokens };
        let is_text = is_text && tokens.len() == len;
        let last_positions =
            if is_default { probes::far_positions(config, tokens.len()) } else { Vec::new() };

        // The original tokenizer reads the text where there is one, so that a converted one is checked too.
        let original =
            base.unwrap_or(model).model.folder().map(|folder| folder.join("tokenizer.json"));
        let tokenizer = chosen
            .map(|name| models::HUB.tokenizer_file(name))
            .transpose()?
            .or(original)
            .filter(|file| file.exists() && is_read_by_pytorch(file));
        let input = match tokenizer.filter(|_| is_text) {
            Some(file) => Input::Text(text.to_owned(), file),
            None => Input::Tokens(tokens),
        };
        Ok(Request { model, base, input, last_positions, has_gradients: false })
    }
}

/// Its side has only the tokenizers library. For the other forms it is given ids.
fn is_read_by_pytorch(tokenizer: &Path) -> bool {
    let is_older = VOCABULARIES[1..].iter().any(|name| tokenizer.ends_with(name));
    !is_older
        && tokenizer.extension().is_none_or(|it| it != "gguf")
        && !models::is_packed(tokenizer)
}

/// How a user asks for it by hand.
pub fn dump_command(model: &Located, base: Option<&Located>, trace: &Trace) -> String {
    let word = |located: &Located| {
        shell_word(&models::weights_on_disk(located).unwrap_or_default().to_string_lossy())
    };
    let source = match base.filter(|_| model.model.folder().is_none()) {
        Some(base) => format!("-m {} --weights {}", word(base), word(model)),
        None if model.model.folder().is_none() => format!("-m {0} --weights {0}", word(model)),
        None => format!("-m {}", word(model)),
    };
    let adapter =
        model.model.adapter().map(|it| format!(" --lora {}", shell_word(&it.to_string_lossy())));
    let source = source + &adapter.unwrap_or_default();
    let tokens: Vec<_> = trace.tokens().iter().map(u32::to_string).collect();
    format!(
        "python reference/dump.py {source} --tokens {} -o reference.safetensors",
        tokens.join(",")
    )
}
