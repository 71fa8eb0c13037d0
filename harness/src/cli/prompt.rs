//! The options that say what a model is given to continue.

use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tokscope_engine::{Message, Tokenizer};

use super::template::TextChoice;
use crate::{console, storage};

pub const LONGEST_PROMPT: usize = 16 << 20;

#[derive(clap::Args)]
#[group(skip)]
pub struct PromptChoice {
    /// The text to continue, or with --chat the user's message [default: standard input]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read it from a file, or with - from all of standard input
    #[arg(short, long, value_name = "FILE", conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// Use the model's chat template. Without a prompt, each line of input is a turn
    #[arg(long)]
    chat: bool,
    /// Chat with this system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Chat on from these: a JSON list of {"role": ..., "content": ...}
    #[arg(long, value_name = "FILE")]
    messages: Option<PathBuf>,
    #[command(flatten)]
    pub text: TextChoice,
}

pub enum Prompt {
    Text(String),
    Conversation(Vec<Message>),
    /// The user's turns are still to come.
    Opening(Vec<Message>),
}

impl PromptChoice {
    fn is_chat(&self) -> bool {
        self.chat || self.text.names_template() || self.system.is_some() || self.messages.is_some()
    }

    pub fn read(&self) -> Result<Prompt> {
        let text = match (&self.prompt, &self.file) {
            (Some(text), _) => Some(text.clone()),
            (_, Some(path)) => Some(read_prompt(path)?),
            _ if self.is_chat() => None,
            _ if std::io::stdin().is_terminal() => {
                bail!("found no prompt; give -p TEXT, -f FILE or --chat")
            }
            _ => Some(read_prompt("-".as_ref())?),
        };
        if !self.is_chat() {
            return Ok(Prompt::Text(text.unwrap_or_default()));
        }
        let mut messages =
            Vec::from_iter(self.system.iter().map(|text| Message::new("system", text)));
        messages
            .extend(self.messages.as_deref().map(read_messages).transpose()?.unwrap_or_default());
        messages.extend(text.map(|text| Message::new("user", text)));
        Ok(match messages.last() {
            Some(last) if !["system", "assistant"].contains(&last.role.as_str()) => {
                Prompt::Conversation(messages)
            }
            _ => Prompt::Opening(messages),
        })
    }
}

pub fn encode_text(tokenizer: &Tokenizer, text: &str, limit: usize) -> Result<Vec<u32>> {
    let tokens = tokenizer.encode_within(text, limit)?;
    if tokenizer.first_token().is_some_and(|first| tokens.starts_with(&[first; 2])) {
        console::warn(
            "the prompt starts with a beginning token and the tokenizer adds another; leave it out, or use --chat",
        );
    }
    Ok(tokens)
}

/// Opens a file, a pipe, or for `-` standard input. It comes with its name for messages.
pub fn open_input(path: &Path) -> Result<(Box<dyn Read>, String)> {
    if path == Path::new("-") {
        return Ok((Box::new(std::io::stdin()), "standard input".into()));
    }
    let name = path.display().to_string();
    Ok((Box::new(std::fs::File::open(path).context(name.clone())?), name))
}

/// Line ends become newlines.
pub fn read_prompt(path: &Path) -> Result<String> {
    let (source, name) = open_input(path)?;
    let mut bytes = Vec::new();
    source.take(LONGEST_PROMPT as u64 + 1).read_to_end(&mut bytes).context(name.clone())?;
    ensure!(
        bytes.len() <= LONGEST_PROMPT,
        "{name}: expected a prompt of at most {}",
        console::size(LONGEST_PROMPT)
    );
    Ok(storage::text_of(&bytes, &name)?.replace("\r\n", "\n"))
}

fn read_messages(path: &Path) -> Result<Vec<Message>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Turn {
        role: String,
        content: String,
    }
    let turns: Vec<Turn> = serde_json::from_str(&read_prompt(path)?).with_context(|| {
        format!(
            r#"{}: expected a list such as [{{"role": "user", "content": "Hello"}}]"#,
            path.display()
        )
    })?;
    Ok(turns.into_iter().map(|turn| Message::new(turn.role, turn.content)).collect())
}
