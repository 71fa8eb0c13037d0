mod chat;
mod sampling;

use std::ops::ControlFlow;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};
use tokscope_engine::{Error, Finish, GenerateOptions, Generation, Session, SessionOptions};

use super::Outcome;
use super::options::{Compute, ContextChoice, DraftChoice, ModelChoice, compute_flags};
use super::prompt::{self, Prompt, PromptChoice};
use crate::console;
use sampling::GenerationChoice;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelChoice,
    #[command(flatten)]
    prompt: PromptChoice,
    #[command(flatten)]
    context: ContextChoice,
    /// Print one JSON object at the end instead of streaming
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    draft: DraftChoice,
    #[command(flatten)]
    generation: GenerationChoice,
}

/// Generates, and shows what comes.
struct Writer {
    session: Session,
    options: GenerateOptions,
    streams: bool,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    arguments.compute.check()?;
    let (options, prompt) = (arguments.generation.options()?, arguments.prompt.read()?);
    let located = arguments.model.locate()?;
    let (tokenizer, mut settings) =
        (arguments.prompt.text.tokenizer(&located)?, SessionOptions::default());
    settings.context = Some(arguments.context.of(&located.model));
    arguments.draft.apply(&mut settings)?;
    if !matches!(prompt, Prompt::Text(_)) {
        settings.template = Some(arguments.prompt.text.template(&located, &tokenizer)?);
    }
    let session =
        Session::new(arguments.compute.engine(&located.model)?, tokenizer.clone(), &settings)?;
    let mut writer = Writer { session, options, streams: !arguments.json };
    let generation = match prompt {
        Prompt::Text(text) => prompt::encode_text(&tokenizer, &text, writer.session.context())
            .and_then(|tokens| writer.write(tokens[..].into())),
        Prompt::Conversation(messages) => writer.write(messages[..].into()),
        Prompt::Opening(messages) => {
            return chat::hold(&mut writer, messages).map(|()| Outcome::Passed);
        }
    };
    let generation = generation.map_err(|error| match error.downcast_ref() {
        Some(Error::ContextFull { .. }) => anyhow!("{error}, or set a larger context with -c"),
        _ => error,
    })?;
    if arguments.json {
        console::print_json(&writer.described(&generation))?;
    }
    Ok(Outcome::Passed)
}

impl Writer {
    fn write(&mut self, prompt: tokscope_engine::Prompt<'_>) -> Result<Generation> {
        let mut written = Ok(true);
        let generation = self.session.generate(prompt, &self.options, |token| {
            if self.streams {
                written = console::print(&token.text);
            }
            if matches!(written, Ok(true)) {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        written?;
        if self.streams {
            console::print_line("")?;
            let (cached, all) = (generation.cached_tokens, generation.prompt_tokens.len());
            console::note(format_args!(
                "{} prompt tokens{} at {:.1} tok/s, {} generated at {:.1} tok/s{} ({} --seed {})",
                all - cached,
                if cached > 0 { format!(" after {cached} cached") } else { String::new() },
                generation.prefill_tok_s(),
                generation.tokens.len(),
                generation.decode_tok_s(),
                match generation.drafted_tokens {
                    0 => String::new(),
                    drafted =>
                        format!(", {} of {drafted} guesses right", generation.accepted_tokens),
                },
                compute_flags(self.session.engine()),
                self.options.sampling.seed
            ));
        }
        if generation.finish == Finish::ContextFull {
            console::warn(format_args!(
                "stopped, since the context of {} tokens is full",
                self.session.context()
            ));
        }
        Ok(generation)
    }

    fn described(&self, generation: &Generation) -> Value {
        json!({
            "prompt_tokens": generation.prompt_tokens,
            "cached_tokens": generation.cached_tokens,
            "tokens": generation.tokens,
            "text": generation.text,
            "finish": generation.finish,
            "prefill_tok_s": generation.prefill_tok_s(),
            "decode_tok_s": generation.decode_tok_s(),
            "drafted_tokens": generation.drafted_tokens,
            "accepted_tokens": generation.accepted_tokens,
            "kv_type": self.session.engine().options().kv_type,
            "kernels": self.session.engine().options().kernels.name(),
            "threads": self.session.engine().options().threads,
            "seed": self.options.sampling.seed,
        })
    }
}
