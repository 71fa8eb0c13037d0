mod chat;
mod sampling;

use std::ops::ControlFlow;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};
use tokscope_engine::{
    ChatTemplate, Error, Finish, GenerateOptions, Generation, Message, Session, SessionOptions,
};

use super::Outcome;
use super::options::{Compute, ContextChoice, DraftChoice, ModelChoice, compute_flags};
use super::prompt::{self, Prompt, PromptChoice};
use super::template;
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
    /// `None` unless this is a chat.
    template: Option<ChatTemplate>,
    options: GenerateOptions,
    streams: bool,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    arguments.compute.check()?;
    let generation = arguments.generation.read()?;
    let prompt = arguments.prompt.read()?;
    let located = arguments.model.locate()?;
    let tokenizer = arguments.prompt.text.tokenizer(&located)?;
    let options = generation.for_model(&located, &tokenizer)?;
    let mut settings = SessionOptions::default();
    settings.context = Some(arguments.context.of(&located.model));
    settings.checkpoints = matches!(prompt, Prompt::Opening(_));
    arguments.draft.apply(&mut settings)?;
    if !matches!(prompt, Prompt::Text(_)) {
        settings.template = Some(arguments.prompt.text.template(&located, &tokenizer)?);
    }
    let session =
        Session::new(arguments.compute.engine(&located.model)?, tokenizer.clone(), &settings)?;
    let mut writer =
        Writer { session, template: settings.template, options, streams: !arguments.json };
    let generation = match prompt {
        Prompt::Text(text) => prompt::encode_text(&tokenizer, &text, writer.session.context())
            .and_then(|tokens| writer.write(tokens[..].into())),
        Prompt::Conversation(messages) => writer.answer(&messages),
        Prompt::Opening(messages) => {
            return chat::hold(&mut writer, messages).map(|()| Outcome::Passed);
        }
    };
    let generation = generation.map_err(|error| match error.downcast_ref() {
        Some(Error::ContextFull { .. }) if writer.session.context_can_grow() => {
            anyhow!("{error}, or set a larger context with -c")
        }
        _ => error,
    })?;
    if arguments.json {
        console::print_json(&writer.described(&generation))?;
    }
    Ok(Outcome::Passed)
}

impl Writer {
    fn answer(&mut self, messages: &[Message]) -> Result<Generation> {
        let answered = self.write(messages.into());
        // The session's error does not say whether the template was at fault.
        if let (Err(_), Some(template)) = (&answered, &self.template) {
            template::render(template, messages)?;
        }
        answered
    }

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
            let cached = generation.cached_tokens;
            let all = generation.prompt_tokens.len();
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
