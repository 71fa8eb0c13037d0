mod chat;
mod sampling;

use std::ops::ControlFlow;

use anyhow::Result;
use serde_json::{Value, json};
use tokscope_engine::{Engine, Finish, GenerateOptions, Generation, KvCache, Tokenizer};

use super::Outcome;
use super::options::{Compute, ModelChoice, within};
use super::prompt::{self, Prompt, PromptChoice};
use crate::console;
use sampling::GenerationChoice;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelChoice,
    #[command(flatten)]
    prompt: PromptChoice,
    /// The most tokens to hold, which bounds memory [default: the model's context length]
    #[arg(short, long, value_name = "N", value_parser = within(1..=1 << 31))]
    context: Option<usize>,
    /// Print one JSON object at the end instead of streaming
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    generation: GenerationChoice,
}

/// Generates into one cache, and shows what comes.
struct Writer {
    engine: Engine,
    tokenizer: Tokenizer,
    cache: KvCache,
    options: GenerateOptions,
    streams: bool,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    arguments.compute.check()?;
    let (mut options, prompt) = (arguments.generation.options()?, arguments.prompt.read()?);
    let located = arguments.model.locate()?;
    let (tokenizer, trained) =
        (arguments.prompt.tokenizer(&located)?, located.model.config().context_length);
    let is_chat = !matches!(prompt, Prompt::Text(_));
    let template = is_chat.then(|| arguments.prompt.template(&located, &tokenizer)).transpose()?;
    template.iter().for_each(|template| template.add_stops(&tokenizer, &mut options));
    let limit = arguments.context.unwrap_or(trained);
    if limit > trained {
        console::warn(format_args!(
            "the model was made for {trained} tokens, and writes poorly past them"
        ));
    }
    let engine = arguments.compute.engine(&located.model)?;
    let cache = engine.new_cache().with_limit(limit);
    let mut writer = Writer { engine, tokenizer, cache, options, streams: !arguments.json };

    let tokens = match (prompt, &template) {
        (Prompt::Conversation(messages), Some(template)) => {
            template.encode(&messages, &writer.tokenizer)?
        }
        (Prompt::Opening(messages), Some(template)) => {
            return chat::hold(&mut writer, template, messages).map(|()| Outcome::Passed);
        }
        (Prompt::Text(text), _) => prompt::encode_text(&writer.tokenizer, &text)?,
        (_, None) => unreachable!("a chat has a template"),
    };
    let generation = writer.write(tokens)?;
    if arguments.json {
        console::print_json(&writer.described(&generation))?;
    }
    Ok(Outcome::Passed)
}

impl Writer {
    fn write(&mut self, tokens: Vec<u32>) -> Result<Generation> {
        let (mut streamed, mut written) = (0, Ok(true));
        let generation = self.engine.generate_in(
            &mut self.cache,
            &self.tokenizer,
            tokens,
            &self.options,
            |token| {
                if self.streams {
                    streamed += token.text.len();
                    written = console::print(token.text);
                }
                if matches!(written, Ok(true)) {
                    ControlFlow::Continue(())
                } else {
                    ControlFlow::Break(())
                }
            },
        )?;
        written?;
        if self.streams {
            console::print_line(&generation.text[streamed..])?;
            let (cached, all) = (generation.cached_tokens, generation.prompt_tokens.len());
            console::note(format_args!(
                "{} prompt tokens{} at {:.1} tok/s, {} generated at {:.1} tok/s (--kernels {} -t {} --seed {})",
                all - cached,
                if cached > 0 { format!(" after {cached} cached") } else { String::new() },
                generation.prefill_tok_s(),
                generation.tokens.len(),
                generation.decode_tok_s(),
                self.engine.kernels().name(),
                self.engine.threads(),
                self.options.sampling.seed
            ));
        }
        if generation.finish == Finish::ContextFull {
            console::warn(format_args!(
                "stopped, since the context of {} tokens is full",
                self.cache.limit()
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
            "kernels": self.engine.kernels().name(),
            "threads": self.engine.threads(),
            "seed": self.options.sampling.seed,
        })
    }
}
