mod batch;
mod chat;
mod prompt_file;
mod solve;

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};
use tokscope_engine::{
    ChatTemplate, Event, Finish, GenerateOptions, Generation, Message, Session, SessionOptions,
    Tokenizer,
};

use tokscope_reason::Settings;

use super::Outcome;
use super::generation::{Checked, GenerationChoice};
use super::options::{
    Compute, ContextChoice, DraftChoice, ModelChoice, compute_flags, with_context_flag,
};
use super::parallel::Parallel;
use super::prompt::{self, Prompt, PromptChoice};
use super::template;
use crate::cluster::Part;
use crate::models::{self, Located};
use crate::tasks::flags::MethodChoice;
use crate::{console, shutdown};
use batch::BatchChoice;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("several").multiple(true).args(["prompts", "self_consistency", "best_of_n", "rlm"]))]
pub struct Arguments {
    #[command(flatten)]
    model: ModelChoice,
    #[command(flatten)]
    prompt: PromptChoice,
    #[command(flatten)]
    batch: BatchChoice,
    /// Neither read nor save the lines that were typed in chats on a terminal
    #[arg(long, env = "TOKSCOPE_NO_HISTORY", value_parser = clap::builder::FalseyValueParser::new())]
    no_history: bool,
    #[command(flatten)]
    context: ContextChoice,
    /// Print one JSON object at the end instead of streaming; with --prompts, one line for each
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    draft: DraftChoice,
    #[command(flatten)]
    generation: GenerationChoice,
    #[command(flatten)]
    method: MethodChoice,
    /// A text that the prompt is about, and that goes before it. For --rlm it is the input, and may
    /// be longer than the context
    #[arg(long, value_name = "FILE")]
    document: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Several ranks, under mpirun")]
    parallel: Parallel,
}

impl Arguments {
    pub fn part_in_job(&self) -> Result<Option<Part>> {
        self.parallel.part(self.parallel.layout(), &self.model, &self.compute)
    }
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
    let options = arguments.generation.read()?;
    // Before standard input is waited for.
    let model = arguments.model.spec().map_err(|error| match arguments.model.may_be_prompt() {
        true => anyhow!("{error:#}. A prompt goes after the model, or after -p"),
        false => error,
    })?;
    let settings = arguments.method.settings()?;
    if settings != Settings::default() || arguments.document.is_some() {
        ensure!(!arguments.draft.is_given(), "--draft is for plain decoding; leave it out");
        return solve::run(arguments, &settings, options);
    }
    if let Some(path) = &arguments.batch.prompts {
        return batch::run(arguments, path, options).map(|()| Outcome::Passed);
    }
    let prompt = arguments.prompt.read()?;
    let located = models::locate(&model)?;
    let prompt = arguments.prompt.suited_to(&located, prompt)?;
    let tokenizer = arguments.prompt.text.tokenizer(&located)?;

    let mut settings = SessionOptions::default();
    settings.context = Some(arguments.context.of(&located.model));
    settings.checkpoints = matches!(prompt, Prompt::Opening(_));
    if !matches!(prompt, Prompt::Text(_)) {
        settings.template = Some(arguments.prompt.text.template(&located, &tokenizer)?);
    }
    let mut writer = Writer::new(arguments, &located, &tokenizer, settings, options)?;
    let generation = match prompt {
        Prompt::Text(text) => prompt::encode_text(&tokenizer, &text, writer.session.context())
            .and_then(|tokens| writer.write(tokens[..].into())),
        Prompt::Conversation(messages) => writer.answer(&messages),
        Prompt::Opening(messages) => {
            return chat::hold(&mut writer, messages, !arguments.no_history)
                .map(|()| Outcome::Passed);
        }
    };
    let generation =
        generation.map_err(|error| with_context_flag(error, writer.session.context_can_grow()))?;
    if arguments.json {
        console::print_json(&writer.described(&generation))?;
    }
    Ok(Outcome::Passed)
}

impl Writer {
    fn new(
        arguments: &Arguments,
        located: &Located,
        tokenizer: &Tokenizer,
        mut settings: SessionOptions,
        options: Checked<'_>,
    ) -> Result<Self> {
        let options = options.for_model(located, tokenizer)?;
        arguments.draft.apply(&mut settings)?;
        let engine = arguments.compute.engine(&located.model)?;
        let session = Session::new(engine, tokenizer.clone(), &settings)?;
        Ok(Self { session, template: settings.template, options, streams: !arguments.json })
    }

    fn answer(&mut self, messages: &[Message]) -> Result<Generation> {
        let answered = self.write(messages.into());
        // The session's error does not say whether the template was at fault.
        if let (Err(_), Some(template)) = (&answered, &self.template) {
            template::render(template, messages)?;
        }
        answered
    }

    /// Goes step by step, so that Ctrl-C in a chat also stops a prefill, which brings no token.
    /// It is cancelled too when the reader of standard output leaves.
    fn generate(&mut self, prompt: tokscope_engine::Prompt<'_>) -> Result<Generation> {
        let id = self.session.submit(prompt, &self.options)?;
        let mut has_reader = true;
        while has_reader && !shutdown::was_interrupted() {
            for (_, event) in self.session.step() {
                match event {
                    Event::Token(token) if self.streams => {
                        has_reader &= console::print(&token.text)?
                    }
                    Event::Finished(generation) => return Ok(generation?),
                    _ => {}
                }
            }
        }
        Ok(self.session.cancel(id).expect("it has not finished"))
    }

    fn write(&mut self, prompt: tokscope_engine::Prompt<'_>) -> Result<Generation> {
        let generation = self.generate(prompt)?;
        let never_began = generation.finish == Finish::Cancelled && generation.tokens.is_empty();
        if self.streams && !never_began {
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
        self.warning(&generation).inspect(|warning| console::warn(warning));
        Ok(generation)
    }

    fn warning(&self, generation: &Generation) -> Option<String> {
        let is_constrained = self.options.constraint.is_some();
        match generation.finish {
            Finish::ContextFull => Some(format!(
                "stopped, since the context of {} tokens is full",
                self.session.context()
            )),
            Finish::MaxTokens if is_constrained => Some(format!(
                "stopped after {} tokens, so the output may not meet its constraint; raise -n",
                self.options.max_tokens
            )),
            Finish::StopString if is_constrained => {
                Some("stopped at a stop string, so the output may not meet its constraint".into())
            }
            _ => None,
        }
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
            "device": self.session.engine().options().device,
            "adapter": self.session.engine().adapter(),
            "threads": self.session.engine().options().threads,
            "seed": self.options.sampling.seed,
        })
    }
}
