//! The slow steps before a request runs: tokenizing its prompts, and compiling its grammar.

use axum::http::StatusCode;
use tokscope_engine::Error;

use super::{Input, Prompt, Request, Shape};
use crate::refusal::{Refusal, Result};
use crate::shared::Shared;

impl Request {
    /// The field that holds the prompts.
    fn input_field(&self) -> &'static str {
        match self.shape {
            Shape::Completions { .. } => "prompt",
            Shape::Chat { .. } => "messages",
            Shape::Responses { .. } | Shape::Embeddings { .. } => "input",
        }
    }

    /// Gives its options their constraint, and for a chat the way in which its answer is read.
    pub fn constrain(&mut self, prompts: &[Vec<u32>], shared: &Shared) -> Result<()> {
        let outcome = match &self.input {
            Input::Chat(chat) => shared.format.apply(chat, &prompts[0], &mut self.options),
            Input::Prompts(_, grammar) => {
                let compiled = grammar.as_ref().map(|it| shared.format.compiler().compile(it));
                compiled.transpose().map(|constraint| self.options.constraint = constraint)
            }
        };
        outcome.map_err(|cause| match cause {
            Error::Constraint(problem) => {
                let field = self.grammar_field.filter(|_| !problem.starts_with("in the tool"));
                Refusal::invalid(field.unwrap_or("tools"), format!("was refused: {problem}"))
            }
            Error::Busy(_) => {
                Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "busy", cause.to_string())
            }
            other => Refusal::internal(other),
        })
    }

    /// Each prompt's tokens, known to fit.
    pub fn encode(&self, shared: &Shared) -> Result<Vec<Vec<u32>>> {
        let Shared { tokenizer, context, vocab_size, settings, .. } = shared;
        let name = self.input_field();
        let encoded = match &self.input {
            Input::Prompts(prompts, _) => {
                let each = prompts.iter().map(|prompt| match prompt {
                    Prompt::Text(text) => tokenizer.encode_within(text, *context),
                    Prompt::Tokens(tokens) => Ok(tokens.clone()),
                });
                each.collect()
            }
            Input::Chat(chat) => shared.format.encode(chat, *context).map(|tokens| vec![tokens]),
        };
        let invalid = |problem: &str| Refusal::invalid(name, problem);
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
                return Err(invalid("has no tokens; give some text"));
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
