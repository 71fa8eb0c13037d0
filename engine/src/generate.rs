//! Continues a prompt.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::model::cache::KvCache;
use crate::sampler::{Sampler, Sampling};
use crate::stop_strings::StopStrings;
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
    /// End tokens besides the model's own.
    pub end_tokens: Vec<u32>,
    /// Generation ends when the text holds one of these, and the text ends before it.
    pub stop: Vec<String>,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            max_tokens: 256,
            sampling: Sampling::default(),
            ignore_eos: false,
            end_tokens: Vec::new(),
            stop: Vec::new(),
        }
    }
}

/// One generated token.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Token<'a> {
    /// Its id.
    pub id: u32,
    /// The text that it completes: empty for a special token, part of a character, or what may
    /// be the start of a stop string.
    pub text: &'a str,
}

/// Why generation stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// The model wrote an end token.
    EndToken,
    /// The text reached a stop string.
    StopString,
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
    /// How many of them were already in the cache.
    pub cached_tokens: usize,
    /// The generated tokens, an end token included.
    pub tokens: Vec<u32>,
    /// The generated text. The callback has not seen its end if that was held back: the start of a
    /// stop string, or U+FFFD for an unfinished character.
    pub text: String,
    /// Why it stopped.
    pub finish: Finish,
    /// From the tokenized prompt to its logits.
    pub prefill_time: Duration,
    /// From then to the end, with sampling, detokenizing and the callback.
    pub decode_time: Duration,
}

impl Generation {
    /// Prompt tokens a second, without those that were cached.
    pub fn prefill_tok_s(&self) -> f64 {
        (self.prompt_tokens.len() - self.cached_tokens) as f64 / self.prefill_time.as_secs_f64()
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
        on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
    ) -> Result<Generation> {
        self.generate_in(
            &mut self.new_cache(),
            tokenizer,
            tokenizer.encode(prompt)?,
            options,
            on_token,
        )
    }

    /// The same from tokens. Whatever start they share with `cache` is not computed again, so a
    /// conversation that keeps its cache pays only for what is new.
    pub fn generate_in(
        &mut self,
        cache: &mut KvCache,
        tokenizer: &Tokenizer,
        prompt_tokens: Vec<u32>,
        options: &GenerateOptions,
        mut on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
    ) -> Result<Generation> {
        let mut sampler = Sampler::new(&options.sampling)?;
        if options.stop.iter().any(String::is_empty) {
            return Err(Error::Argument("a stop string is empty; expected some text".into()));
        }
        if prompt_tokens.len() > cache.limit() {
            return Err(Error::ContextFull { needed: prompt_tokens.len(), limit: cache.limit() });
        }
        if prompt_tokens.is_empty() {
            return Err(Error::Argument(
                "the prompt has no tokens; give some text to continue".into(),
            ));
        }
        let mut stream = TextStream::new(tokenizer, &prompt_tokens)?;
        let stop_tokens = if options.ignore_eos {
            Vec::new()
        } else {
            [self.model().stop_tokens(), &options.end_tokens].concat()
        };
        let mut stops = StopStrings::new(&options.stop);
        sampler.note_prompt(&prompt_tokens);
        // The last token runs in any case, for its logits.
        let shared = cache.tokens().iter().zip(&prompt_tokens[..prompt_tokens.len() - 1]);
        let cached_tokens = shared.take_while(|(old, new)| old == new).count();
        cache.truncate(cached_tokens);

        let started = Instant::now();
        let mut logits = self.forward(cache, &prompt_tokens[cached_tokens..])?;
        let prefill_time = started.elapsed();

        let (mut tokens, mut text, mut finish) = (Vec::new(), String::new(), Finish::MaxTokens);
        while tokens.len() < options.max_tokens {
            if let Some(&last) = tokens.last() {
                if cache.len() == cache.limit() {
                    finish = Finish::ContextFull;
                    break;
                }
                logits = self.forward(cache, &[last])?;
            }
            let id = sampler.sample(logits)?;
            let is_end = stop_tokens.contains(&id);
            let (piece, is_stopped) =
                stops.push(&if is_end { String::new() } else { stream.push(id)? });
            tokens.push(id);
            text.push_str(&piece);
            let cancelled = on_token(Token { id, text: &piece }).is_break();
            finish = match (is_end, is_stopped, cancelled) {
                (true, ..) => Finish::EndToken,
                (_, true, _) => Finish::StopString,
                (.., true) => Finish::Cancelled,
                _ => continue,
            };
            break;
        }
        if finish != Finish::StopString {
            text.push_str(&stops.finish(&stream.finish()?));
        }
        let decode_time = started.elapsed() - prefill_time;
        Ok(Generation {
            prompt_tokens,
            cached_tokens,
            tokens,
            text,
            finish,
            prefill_time,
            decode_time,
        })
    }
}
