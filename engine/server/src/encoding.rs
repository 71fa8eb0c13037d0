//! Turns a request's text or messages into tokens that fit the model.

use tokscope_engine::Error;

use crate::refusal::{Refusal, Result};
use crate::request::{Input, Prompt, Request};
use crate::shared::Shared;

impl Request {
    /// Each prompt's tokens, known to fit. A chat also gets its format's stops.
    pub fn encode(&mut self, shared: &Shared) -> Result<Vec<Vec<u32>>> {
        let Shared { tokenizer, context, vocab_size, settings, .. } = shared;
        let (name, encoded) = match &self.input {
            Input::Prompts(prompts) => {
                let each = prompts.iter().map(|prompt| match prompt {
                    Prompt::Text(text) => tokenizer.encode_within(text, *context),
                    Prompt::Tokens(tokens) => Ok(tokens.clone()),
                });
                ("prompt", each.collect())
            }
            Input::Messages(messages, variables) => {
                let mut template = shared.template.clone();
                template.add_stops(tokenizer, &mut self.options);
                variables.iter().for_each(|(name, value)| template.set(name, value.clone()));
                let tokens = template.encode_within(messages, tokenizer, *context);
                ("messages", tokens.map(|tokens| vec![tokens]))
            }
        };
        let invalid = |problem: &str| Refusal::of(name, "invalid_value", problem);
        let too_long = |count: &str, context: usize| {
            let mut problem = format!(
                "has {count} tokens, but this model's maximum context length is {context} tokens; shorten it"
            );
            if shared.context_can_grow {
                problem +=
                    &format!(", or start the server with a larger {}", settings.names.context);
            }
            Refusal::of(name, "context_length_exceeded", problem)
        };
        let prompts = encoded.map_err(|cause| match cause {
            Error::ContextFull { needed, limit } => too_long(&format!("at least {needed}"), limit),
            // The server's paths are not the client's business.
            Error::File { problem, .. } => invalid(&format!("was refused: {problem}")),
            other => invalid(&format!("was refused: {other}")),
        })?;
        for tokens in &prompts {
            if tokens.len() > *context {
                return Err(too_long(&tokens.len().to_string(), *context));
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
