mod batch;
mod chat;
mod prompt_file;
mod solve;
mod writer;

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use tokscope_engine::SessionOptions;
use tokscope_reason::Settings;

use super::Outcome;
use super::generation::GenerationChoice;
use super::options::{Compute, ContextChoice, DraftChoice, ModelChoice, with_context_flag};
use super::parallel::Parallel;
use super::prompt::{self, Prompt, PromptChoice};
use crate::cluster::Part;
use crate::tasks::flags::MethodChoice;
use crate::{console, models};
use batch::BatchChoice;
use writer::Writer;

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
