//! `run --prompts`: many prompts share each step, and their answers come in the file's order.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use serde_json::{Value, json};
use tokscope_engine::{
    ChatTemplate, Event, Generation, Message, Model, Prompt, RequestId, SessionOptions, Tokenizer,
};

use super::Arguments;
use super::prompt_file::{Content, PromptFile};
use super::writer::Writer;
use crate::cli::generation::Checked;
use crate::cli::options::{compute_flags, with_context_flag, within};
use crate::cli::template;
use crate::{console, models};

/// While one answer is unfinished, at most this many batches of later ones are held back.
const BATCHES_AHEAD: usize = 64;

#[derive(clap::Args)]
#[group(skip)]
pub struct BatchChoice {
    /// Run these as one batch: a prompt on each line, or JSON Lines with `prompt` or `messages`.
    /// - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["words", "prompt", "file"])]
    pub prompts: Option<PathBuf>,
    /// The most of those prompts, or of a method's samples, that run together
    #[arg(long, value_name = "N", requires = "several", value_parser = within(1..=1024), default_value_t = SessionOptions::default().max_batch)]
    pub max_batch: usize,
}

/// The file's prompts, as the chat options frame them.
struct Prompts {
    file: PromptFile,
    is_chat: bool,
    opening: Vec<Message>,
}

/// A prompt that is submitted, and whose answer is not printed yet.
struct Pending {
    line: usize,
    id: Option<Value>,
    seed: u64,
    outcome: Option<tokscope_engine::Result<Generation>>,
}

#[derive(Default)]
struct Totals {
    answers: usize,
    prompt_tokens: usize,
    generated_tokens: usize,
}

pub(super) fn run(arguments: &Arguments, path: &Path, options: Checked<'_>) -> Result<()> {
    let prompts = Prompts {
        file: PromptFile::read(path)?,
        is_chat: arguments.prompt.is_chat(),
        opening: arguments.prompt.opening()?,
    };
    let located = arguments.model.locate()?;
    let tokenizer = arguments.prompt.text.tokenizer(&located)?;
    let context = arguments.context.of(&located.model);
    let mut settings = SessionOptions::default();
    settings.context = Some(context);
    settings.max_batch = arguments.batch.max_batch.min(prompts.file.count);
    if prompts.is_chat || prompts.file.has_messages {
        settings.template = Some(arguments.prompt.text.template(&located, &tokenizer)?);
    }
    let longest =
        prompts.longest(&located.model, &tokenizer, settings.template.as_ref(), context)?;
    let kv_type = arguments.compute.options()?.kv_type;
    models::fit_cache(
        &mut settings,
        &located.model,
        kv_type,
        longest.saturating_add(options.max_tokens()),
    );
    answer_all(&mut Writer::new(arguments, &located, &tokenizer, settings, options)?, &prompts)
}

impl Prompts {
    fn framed(&self, content: Content) -> Content {
        let own = match content {
            Content::Text(text) if !self.is_chat => return Content::Text(text),
            Content::Text(text) => vec![Message::new("user", text)],
            Content::Messages(messages) => messages,
        };
        // A line with a system message is a whole conversation.
        let is_whole = own.first().is_some_and(|first| first.role == "system");
        Content::Messages(self.opening.iter().filter(|_| !is_whole).cloned().chain(own).collect())
    }

    /// The most tokens in a prompt. It refuses one that cannot run, before any other has.
    fn longest(
        &self,
        model: &Model,
        tokenizer: &Tokenizer,
        template: Option<&ChatTemplate>,
        context: usize,
    ) -> Result<usize> {
        let count = |content| {
            let tokens = match (self.framed(content), template) {
                (Content::Text(text), _) => tokenizer.encode_within(&text, context)?,
                (Content::Messages(messages), template) => {
                    let template = template.expect("a file with messages gets a template");
                    let tokens = template.encode_within(&messages, tokenizer, context);
                    if tokens.is_err() {
                        template::render(template, &messages)?;
                    }
                    tokens?
                }
            };
            ensure!(!tokens.is_empty(), "the prompt has no tokens; give some text to continue");
            Ok(tokens.len())
        };
        let can_grow = model.check_reach(context + 1).is_ok();
        self.file.entries().try_fold(0, |longest, entry| {
            let entry = entry?;
            let count = count(entry.content).map_err(|error| with_context_flag(error, can_grow));
            Ok(count.with_context(|| self.file.at(entry.line))?.max(longest))
        })
    }
}

fn answer_all(writer: &mut Writer, prompts: &Prompts) -> Result<()> {
    let (file, max_batch) = (&prompts.file, writer.session.max_batch());
    let first_seed = writer.options.sampling.seed;
    let bar = match std::io::stdout().is_terminal() {
        true => ProgressBar::hidden(),
        false => console::step_progress("prompts", file.count),
    };
    let (started, mut totals) = (Instant::now(), Totals::default());
    let mut entries = file.entries();
    // Later requests have greater ids, so this is in the file's order.
    let mut pending = BTreeMap::<RequestId, Pending>::new();
    let mut unfinished = 0;
    while totals.answers < file.count {
        while unfinished < max_batch && pending.len() < max_batch * BATCHES_AHEAD {
            let Some(entry) = entries.next().transpose()? else { break };
            let seed = writer.options.sampling.seed;
            let content = prompts.framed(entry.content);
            let prompt = match &content {
                Content::Text(text) => Prompt::Text(text),
                Content::Messages(messages) => Prompt::Messages(messages),
            };
            let request = writer.session.submit(prompt, &writer.options);
            let request = request.with_context(|| file.at(entry.line))?;
            pending
                .insert(request, Pending { line: entry.line, id: entry.id, seed, outcome: None });
            writer.options.sampling.seed = seed.wrapping_add(1);
            unfinished += 1;
        }
        for (request, event) in writer.session.step() {
            if let (Event::Finished(outcome), Some(waiting)) = (event, pending.get_mut(&request)) {
                waiting.outcome = Some(outcome);
                unfinished -= 1;
                bar.inc(1);
            }
        }
        while let Some(mut first) = pending.first_entry() {
            let Some(outcome) = first.get_mut().outcome.take() else { break };
            let done = first.remove();
            let generation = outcome.with_context(|| file.at(done.line))?;
            if !console::print(&shown(writer, &done, &generation))? {
                return Ok(());
            }
            if let Some(problem) = writer.warning(&generation) {
                bar.suspend(|| console::warn(format_args!("{}: {problem}", file.at(done.line))));
            }
            totals.answers += 1;
            totals.prompt_tokens += generation.prompt_tokens.len();
            totals.generated_tokens += generation.tokens.len();
        }
    }
    drop(bar);
    if writer.streams {
        let Totals { answers, prompt_tokens, generated_tokens } = totals;
        let seconds = started.elapsed().as_secs_f64();
        console::note(format_args!(
            "{answers} answered in {seconds:.1} s: {prompt_tokens} prompt tokens, {generated_tokens} \
             generated at {:.1} tok/s in all ({} --seed {first_seed}; each further prompt adds 1)",
            generated_tokens as f64 / seconds,
            compute_flags(writer.session.engine())
        ));
    }
    Ok(())
}

/// An answer may have lines of its own, so as text it gets a heading.
fn shown(writer: &Writer, done: &Pending, generation: &Generation) -> String {
    if writer.streams {
        return format!("==> line {} <==\n{}\n", done.line, generation.text);
    }
    let mut described = writer.described(generation);
    described["seed"] = json!(done.seed);
    described["line"] = json!(done.line);
    if let Some(id) = &done.id {
        described["id"] = id.clone();
    }
    format!("{described}\n")
}
