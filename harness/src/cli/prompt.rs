//! The options that say what a model is given to continue.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use tokscope_engine::{Message, Tokenizer};

use super::template::TextChoice;
use crate::lines::read_within;
use crate::models::Located;
use crate::{console, storage};

pub const LONGEST_PROMPT: usize = 16 << 20;

#[derive(clap::Args)]
#[group(skip)]
pub struct PromptChoice {
    /// A message for the model, or text to continue if it has no chat template
    #[arg(value_name = "PROMPT", conflicts_with_all = ["prompt", "file"])]
    words: Vec<String>,
    /// The text to continue, or with --chat the user's message [default: standard input, or on a
    /// terminal a chat]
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
    pub fn is_chat(&self) -> bool {
        self.chat || self.text.names_template() || self.system.is_some() || self.messages.is_some()
    }

    pub fn read(&self) -> Result<Prompt> {
        let text = match (&self.prompt, &self.file) {
            (Some(text), _) => Some(text.clone()),
            (_, Some(path)) => Some(read_prompt(path)?),
            _ if !self.words.is_empty() => Some(self.words.join(" ")),
            _ if self.is_chat() || std::io::stdin().is_terminal() => None,
            _ => {
                // mpirun hides a terminal behind a pipe.
                if crate::cluster::leader().is_some() {
                    console::note(
                        "reading a text to continue from standard input; to chat, add --chat",
                    );
                }
                Some(read_prompt("-".as_ref())?)
            }
        };
        let turn = match text {
            Some(text) if !self.is_chat() => return Ok(Prompt::Text(text)),
            text => text.map(|text| Message::new("user", text)),
        };
        let mut messages = self.opening()?;
        messages.extend(turn);
        Ok(if awaits_answer(&messages) {
            Prompt::Conversation(messages)
        } else {
            Prompt::Opening(messages)
        })
    }

    /// The messages that come before the prompt.
    pub fn opening(&self) -> Result<Vec<Message>> {
        let system = self.system.iter().map(|text| Message::new("system", text));
        let earlier = self.messages.as_deref().map(read_messages).transpose()?;
        Ok(system.chain(earlier.unwrap_or_default()).collect())
    }

    /// Words after the model are a message if the model can chat, which only loading it tells.
    pub fn suited_to(&self, model: &Located, prompt: Prompt) -> Result<Prompt> {
        if !self.words.is_empty() && has_piped_input() {
            console::warn(
                "standard input is not read when there is a prompt; pipe all of it, with --chat -f -",
            );
        }
        let is_message =
            || anyhow::Ok(!self.words.is_empty() && !model.chat_template()?.is_built_in());
        Ok(match prompt {
            Prompt::Text(text) if is_message()? => {
                Prompt::Conversation(vec![Message::new("user", text)])
            }
            other => other,
        })
    }
}

/// It never waits: a parent may leave a pipe open without writing to it.
fn has_piped_input() -> bool {
    #[cfg(unix)]
    let waiting = rustix::io::ioctl_fionread(std::io::stdin()).unwrap_or(0);
    #[cfg(not(unix))]
    let waiting = 0;
    waiting > 0 && !std::io::stdin().is_terminal()
}

/// A message as JSON has it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a role and a content")]
pub struct Turn {
    role: String,
    content: String,
}

impl From<Turn> for Message {
    fn from(turn: Turn) -> Self {
        Self::new(turn.role, turn.content)
    }
}

pub fn awaits_answer(messages: &[Message]) -> bool {
    messages.last().is_some_and(|last| !["system", "assistant"].contains(&last.role.as_str()))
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

/// Line ends become newlines.
pub fn read_prompt(path: &Path) -> Result<String> {
    let (bytes, name) = read_within(path, LONGEST_PROMPT, "a prompt", "")?;
    Ok(storage::text_of(&bytes, &name)?.replace("\r\n", "\n"))
}

fn read_messages(path: &Path) -> Result<Vec<Message>> {
    let turns: Vec<Turn> = serde_json::from_str(&read_prompt(path)?).with_context(|| {
        format!(
            r#"{}: expected a list such as [{{"role": "user", "content": "Hello"}}]"#,
            path.display()
        )
    })?;
    Ok(turns.into_iter().map(Message::from).collect())
}
