//! Options that several commands share.

mod engine;
mod model;
mod verdict;

use anyhow::{Result, anyhow};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use tokscope_engine::{Error, Model, SessionOptions};
use tokscope_hub::internal::context_warning;

use crate::console;
use crate::models::draft::DraftSpec;
pub use engine::{Arithmetic, Compute, announced, compute_flags};
pub use model::{ANY_MODEL, BARE_MODEL, ModelChoice, ModelList, TokenizerChoice};
pub use verdict::VerdictOutput;

pub fn within(range: std::ops::RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

#[derive(Args)]
pub struct DraftChoice {
    /// Decode speculatively, with the same output: `lookup` guesses from the text so far, and any
    /// other value names a smaller model of the same family
    #[arg(long, value_name = "lookup|MODEL")]
    draft: Option<String>,
    /// Guess this many tokens, even at a loss [default: as many as pay]
    #[arg(long, value_name = "N", requires = "draft", value_parser = within(1..=64))]
    draft_tokens: Option<usize>,
}

impl DraftChoice {
    pub fn is_given(&self) -> bool {
        self.draft.is_some()
    }

    pub fn apply(&self, options: &mut SessionOptions) -> Result<()> {
        options.draft =
            self.draft.as_deref().map(|name| DraftSpec::parse(name)?.open()).transpose()?;
        options.draft_tokens = self.draft_tokens;
        Ok(())
    }
}

#[derive(Args)]
pub struct ContextChoice {
    /// The most tokens in a prompt and its answer [default: the model's context length]
    #[arg(short, long, value_name = "N", value_parser = within(1..=1 << 31))]
    context: Option<usize>,
}

impl ContextChoice {
    pub fn of(&self, model: &Model) -> usize {
        context_of(model, self.context)
    }
}

pub fn context_of(model: &Model, given: Option<usize>) -> usize {
    context_warning(model, given).inspect(|warning| console::warn(warning));
    given.unwrap_or(model.config().context_length)
}

/// The libraries know no flags, so their errors get the one that fixes them here.
pub fn with_flag(error: anyhow::Error, flag: &str) -> anyhow::Error {
    let message = format!("{error:#}");
    if message.contains(flag) { error } else { anyhow!("{message} (use {flag})") }
}

pub fn with_context_flag(error: anyhow::Error, can_grow: bool) -> anyhow::Error {
    match error.downcast_ref() {
        Some(Error::ContextFull { .. }) if can_grow => {
            anyhow!("{error}, or set a larger context with -c")
        }
        _ => error,
    }
}

#[derive(Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct TraceInput {
    /// The text to run
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// Token ids instead, which need no tokenizer
    #[arg(long, value_name = "1,2,3", group = "input", value_delimiter = ',')]
    pub tokens: Vec<u32>,
    /// Positions for the last few tokens, so that a short trace reaches far ones
    #[arg(long, value_name = "4000,4001", value_delimiter = ',')]
    pub last_positions: Vec<u32>,
    #[command(flatten)]
    pub tokenizer: TokenizerChoice,
}
