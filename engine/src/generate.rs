//! Continues a prompt.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::sampler::{Sampler, Sampling};
use crate::tokenizer::{TextStream, Tokenizer};

/// What to generate. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens to generate. The default is 256.
    pub max_tokens: usize,
    /// How each token is picked.
    pub sampling: Sampling,
    /// Go on past the model's end tokens.
    pub ignore_eos: bool,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self { max_tokens: 256, sampling: Sampling::default(), ignore_eos: false }
    }
}

/// One generated token.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Token<'a> {
    /// Its id.
    pub id: u32,
    /// The text that it completes: empty for a special token or part of a character.
    pub text: &'a str,
}

/// Why generation stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// The model wrote an end token.
    EndToken,
    /// `max_tokens` were generated.
    MaxTokens,
    /// The model's context has no room for another token.
    ContextFull,
    /// The callback asked to stop.
    Cancelled,
}

/// The outcome of [`Engine::generate`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generation {
    /// The prompt's tokens.
    pub prompt_tokens: Vec<u32>,
    /// The generated tokens, an end token included.
    pub tokens: Vec<u32>,
    /// The generated text. If it stops inside a character, it ends in a U+FFFD that the callback
    /// has not seen.
    pub text: String,
    /// Why it stopped.
    pub finish: Finish,
    /// From the tokenized prompt to its logits.
    pub prefill_time: Duration,
    /// From then to the end, with sampling, detokenizing and the callback.
    pub decode_time: Duration,
}

impl Generation {
    /// Prompt tokens a second.
    pub fn prefill_tok_s(&self) -> f64 {
        self.prompt_tokens.len() as f64 / self.prefill_time.as_secs_f64()
    }

    /// Generated tokens a second. The first is not counted, since prefill computed it; with no
    /// other, this is 0.
    pub fn decode_tok_s(&self) -> f64 {
        match self.tokens.len() {
            0 | 1 => 0.0,
            count => (count - 1) as f64 / self.decode_time.as_secs_f64(),
        }
    }
}

impl Engine {
    /// Continues `prompt`, calling `on_token` with each token as it comes.
    pub fn generate(
        &mut self,
        tokenizer: &Tokenizer,
        prompt: &str,
        options: &GenerateOptions,
        mut on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
    ) -> Result<Generation> {
        let mut sampler = Sampler::new(&options.sampling)?;
        let prompt_tokens = tokenizer.encode(prompt)?;
        if prompt_tokens.is_empty() {
            return Err(Error::Argument(
                "the prompt has no tokens; give some text to continue".into(),
            ));
        }
        let mut stream = TextStream::new(tokenizer, &prompt_tokens)?;
        let stop_tokens =
            if options.ignore_eos { Vec::new() } else { self.model().stop_tokens().to_vec() };
        let mut cache = self.new_cache();

        let started = Instant::now();
        let mut logits = self.forward(&mut cache, &prompt_tokens)?;
        let prefill_time = started.elapsed();

        let (mut tokens, mut text, mut finish) = (Vec::new(), String::new(), Finish::MaxTokens);
        while tokens.len() < options.max_tokens {
            if let Some(&last) = tokens.last() {
                if cache.len() == cache.limit() {
                    finish = Finish::ContextFull;
                    break;
                }
                logits = self.forward(&mut cache, &[last])?;
            }
            let id = sampler.sample(logits)?;
            let is_end = stop_tokens.contains(&id);
            let piece = if is_end { String::new() } else { stream.push(id)? };
            tokens.push(id);
            text.push_str(&piece);
            let cancelled = on_token(Token { id, text: &piece }).is_break();
            if is_end || cancelled {
                finish = if is_end { Finish::EndToken } else { Finish::Cancelled };
                break;
            }
        }
        text.push_str(&stream.finish()?);
        let decode_time = started.elapsed() - prefill_time;
        Ok(Generation { prompt_tokens, tokens, text, finish, prefill_time, decode_time })
    }
}
