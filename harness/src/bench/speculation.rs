//! Measures speculative decoding on real text, taking turns with plain decoding.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokscope_engine::{
    Draft, Engine, GenerateOptions, Generation, Message, Sampling, Session, SessionOptions,
};

use super::cell::{Cell, Measurement, Sample};
use crate::storage;

const LONGEST_TEXT: usize = 1 << 20;
/// For a model whose own has no end.
const LONGEST_CONTEXT: usize = 1 << 21;

const EDIT: &str = "Copy the passage below exactly, but replace the name Marta with Ingrid.

Marta kept the ferry running long after the bridge was built. Every morning she checked the ropes, \
bailed out the night's rain and rang the bell twice, although the road had taken most of her \
passengers. Those who still came were people with time to spare: a beekeeper with his empty frames, \
two sisters on their way to the market, and a retired teacher who liked to count the herons. Marta \
charged them what her father had charged, and wrote each fare in a green notebook. In the winter \
when the river rose and the bridge was closed, the whole town stood in line at her landing, and \
Marta carried them over, twelve at a time, without once raising the price.";
const WRITE: &str = "Explain to a curious child why the seasons change, and why it is summer in \
Australia when it is winter in Europe.";

/// A user's message to answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Text {
    pub name: String,
    pub message: String,
}

impl Text {
    /// The files' texts. Without any: one task that copies from its prompt, and one that cannot.
    pub fn all(files: &[PathBuf]) -> Result<Vec<Self>> {
        if files.is_empty() {
            let tasks = [("edit a passage", EDIT), ("explain", WRITE)];
            return Ok(tasks
                .map(|(name, message)| Self { name: name.into(), message: message.into() })
                .into());
        }
        let read = |path: &PathBuf| {
            let is_ambiguous =
                files.iter().any(|it| it != path && it.file_name() == path.file_name());
            Self::read(path, path.file_name().filter(|_| !is_ambiguous).unwrap_or(path.as_os_str()))
        };
        crate::distinct(files).into_iter().map(read).collect()
    }

    /// A generous guess, for the memory that it needs.
    pub fn rough_tokens(&self) -> usize {
        self.message.len() / 3
    }

    fn read(path: &Path, name: &OsStr) -> Result<Self> {
        let message = storage::read_text(path, LONGEST_TEXT)?.trim().to_owned();
        ensure!(
            !message.is_empty(),
            "{}: the file is empty; expected a message to the model",
            path.display()
        );
        Ok(Self { name: name.to_string_lossy().into(), message })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Guessing {
    /// As `--draft` takes it.
    pub draft: String,
    pub text: Text,
}

/// What a sample with a draft has besides its speed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Guesses {
    pub plain_tok_s: f64,
    pub drafted: usize,
    pub accepted: usize,
}

/// Every answer is greedy, and comes from a new session, which has learnt nothing yet.
pub fn measure(
    engine: &Engine,
    cell: &Cell,
    draft: &Draft,
    text: &Text,
    found: &mut Measurement,
    started: Instant,
) -> Result<()> {
    let model = engine.model();
    let tokenizer = model.tokenizer().ok().context(
        "the model has no usable tokenizer, and a draft is measured on text; give a model that `tokscope run` takes as it is",
    )?;
    let prompt = [Message::new("user", &text.message)];
    let context = model.config().context_length.min(LONGEST_CONTEXT);
    let answer = |draft: Option<Draft>, max_tokens| -> Result<Generation> {
        let (mut settings, mut options) = (SessionOptions::default(), GenerateOptions::default());
        (settings.draft, settings.context) = (draft, Some(context));
        (options.max_tokens, options.sampling) = (max_tokens, Sampling::greedy());
        let mut session =
            Session::new(Engine::new(model, engine.options())?, tokenizer.clone(), &settings)?;
        Ok(session.generate(&prompt[..], &options, |_| std::ops::ControlFlow::Continue(()))?)
    };
    answer(Some(draft.clone()), cell.tokens.min(8))?;
    let mut plain_first = false;
    found.take_samples(cell.method, started, true, || {
        plain_first = !plain_first;
        let first = answer((!plain_first).then(|| draft.clone()), cell.tokens)?;
        let second = answer(plain_first.then(|| draft.clone()), cell.tokens)?;
        let (plain, guessed) = if plain_first { (first, second) } else { (second, first) };
        ensure!(
            plain.tokens == guessed.tokens,
            "the answer with the draft differs from the plain one"
        );
        ensure!(plain.tokens.len() > 1, "the answer ends at its first token, so it has no speed");
        Ok(Sample {
            tok_s: guessed.decode_tok_s(),
            tokens: guessed.tokens.len(),
            first_token_seconds: vec![guessed.prefill_time.as_secs_f64()],
            guesses: Some(Guesses {
                plain_tok_s: plain.decode_tok_s(),
                drafted: guessed.drafted_tokens,
                accepted: guessed.accepted_tokens,
            }),
            ..Sample::default()
        })
    })?;
    let short = found.samples.first().filter(|sample| sample.tokens < cell.tokens);
    found.warnings.extend(short.map(|it| format!("the answer ends after {} tokens", it.tokens)));
    Ok(())
}
