//! Turns a request's text or messages into tokens that fit the model.

use super::Shared;
use super::refusal::{Refusal, Result};
use super::request::{Input, Prompt, Request};

impl Request {
    /// Each prompt's tokens, known to fit. A chat also gets its format's stops.
    pub(super) fn encode(&mut self, shared: &Shared) -> Result<Vec<Vec<u32>>> {
        let Shared { tokenizer, context, vocab_size, .. } = shared;
        let (name, encoded) = match &self.input {
            Input::Prompts(prompts) => {
                for prompt in prompts {
                    if let Prompt::Text(text) = prompt {
                        refuse_far_too_long("prompt", text, shared)?;
                    }
                }
                let each = prompts.iter().map(|prompt| match prompt {
                    Prompt::Text(text) => tokenizer.encode(text),
                    Prompt::Tokens(tokens) => Ok(tokens.clone()),
                });
                ("prompt", each.collect())
            }
            Input::Messages(messages, variables) => {
                let mut template = shared.template.clone();
                template.add_stops(tokenizer, &mut self.options);
                variables.iter().for_each(|(name, value)| template.set(name, value.clone()));
                refuse_far_too_long(
                    "messages",
                    &template.render(messages).unwrap_or_default(),
                    shared,
                )?;
                ("messages", template.encode(messages, tokenizer).map(|tokens| vec![tokens]))
            }
        };
        let invalid = |problem: &str| Refusal::of(name, "invalid_value", problem);
        let prompts = encoded.map_err(|cause| match cause {
            // The server's paths are not the client's business.
            tokscope_engine::Error::File { problem, .. } => {
                invalid(&format!("was refused: {problem}"))
            }
            other => invalid(&format!("was refused: {other}")),
        })?;
        for tokens in &prompts {
            if tokens.len() > *context {
                return Err(too_long(name, tokens.len(), *context));
            }
            if tokens.is_empty() {
                return Err(invalid("has no tokens; give some text to continue"));
            }
            if let Some(token) = tokens.iter().find(|&&token| token as usize >= *vocab_size) {
                return Err(invalid(&format!(
                    "has token {token}, expected ids below {vocab_size}"
                )));
            }
        }
        Ok(prompts)
    }
}

fn too_long(name: &str, count: impl std::fmt::Display, context: usize) -> Refusal {
    let problem = format!(
        "has {count} tokens, but this model's maximum context length is {context} tokens; shorten it"
    );
    Refusal::of(name, "context_length_exceeded", problem)
}

/// Tokenizing a megabyte takes a second, so ever longer starts of a long text are tried first.
fn refuse_far_too_long(
    name: &str,
    text: &str,
    Shared { tokenizer, context, .. }: &Shared,
) -> Result<()> {
    // The margin is for a start that is cut inside a word.
    let most = context + context / 8 + 64;
    for len in std::iter::successors(Some(6 * most), |len| Some(2 * len))
        .take_while(|&len| len < text.len())
    {
        if tokenizer
            .encode_plain(&text[..text.floor_char_boundary(len)])
            .is_ok_and(|it| it.len() > most)
        {
            return Err(too_long(name, format_args!("over {most}"), *context));
        }
    }
    Ok(())
}
