//! A conversation with one turn for each line of standard input.

mod history;
mod input;

use std::io::IsTerminal;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tokscope_engine::{Error, Finish, Message};

use super::writer::Writer;
use crate::{console, shutdown};
use input::Input;

const HELP: &str = "\
/clear      Forget the conversation
/exit       Leave; so do /quit, /bye and Ctrl-D
/help       Show this
Ctrl-C      Stop the answer, or clear the line
Up, Down    Recall earlier messages; Ctrl-R searches them
\\           At the end of a line, go on in the next. Pasted lines are one message";

enum Request {
    Message,
    Nothing,
    Clear,
    Exit,
    Help,
    Unknown,
}

impl Request {
    /// Piped text is data, in which only `/clear` and `/exit` are commands.
    fn of(text: &str, is_terminal: bool) -> Self {
        match text.trim() {
            "" => Self::Nothing,
            "/clear" => Self::Clear,
            "/exit" => Self::Exit,
            _ if !is_terminal || text.starts_with(' ') => Self::Message,
            "/quit" | "/bye" => Self::Exit,
            "/help" | "/?" => Self::Help,
            line if looks_like_command(line) => Self::Unknown,
            _ => Self::Message,
        }
    }
}

/// A path such as `/usr/bin`, a comment and pasted lines do not.
fn looks_like_command(line: &str) -> bool {
    let name = line.split(' ').next().and_then(|word| word.strip_prefix('/'));
    !line.contains('\n') && name.is_some_and(|name| name.chars().all(|c| c.is_ascii_alphabetic()))
}

pub(super) fn hold(
    writer: &mut Writer,
    mut messages: Vec<Message>,
    keeps_history: bool,
) -> Result<()> {
    let is_terminal = std::io::stdin().is_terminal();
    let opening = messages.len();
    let mut turns = Vec::new();
    if is_terminal {
        shutdown::leave_to_chat();
        console::note("/help lists the commands. Ctrl-C stops an answer; /exit or Ctrl-D leaves.");
    }
    let mut input = Input::new(is_terminal, keeps_history)?;
    while let Some(text) = input.next_turn()? {
        match Request::of(&text, is_terminal) {
            Request::Message => messages.push(Message::new("user", text)),
            Request::Nothing => continue,
            Request::Exit => break,
            Request::Clear => {
                messages.truncate(opening);
                continue;
            }
            Request::Help => {
                console::note(HELP);
                continue;
            }
            Request::Unknown => {
                console::note(format_args!(
                    "{} is not a command; /help lists them. To send it, start with a space",
                    console::printable(text.trim())
                ));
                continue;
            }
        }
        let written = writer.answer(&messages);
        if let Some(Error::ContextFull { needed, limit }) =
            written.as_ref().err().and_then(|it| it.downcast_ref())
        {
            let problem = format!(
                "the context of {limit} tokens is full: with this message the conversation has at least {needed}"
            );
            if !is_terminal {
                print_turns(writer, turns)?;
                let or_grow = if writer.session.context_can_grow() {
                    ", or set a larger context with -c"
                } else {
                    ""
                };
                bail!("{problem}; shorten it{or_grow}");
            }
            console::warn(format_args!("{problem}; type a shorter one, or /clear"));
            messages.pop();
            continue;
        }
        let generation = written?;
        match generation.finish {
            // The reader of standard output has left.
            Finish::Cancelled if !shutdown::was_interrupted() => break,
            // Templates want the roles to alternate, so a message cannot stay unanswered.
            Finish::Cancelled if generation.text.is_empty() => {
                console::note("stopped before the answer began; the message is left out");
                messages.pop();
                continue;
            }
            Finish::Cancelled => console::note("stopped; the answer so far is kept"),
            Finish::MaxTokens if is_terminal => console::note(format_args!(
                "stopped after {} tokens; -n allows more",
                generation.tokens.len()
            )),
            _ => {}
        }
        turns.extend((!writer.streams).then(|| writer.described(&generation)));
        messages.push(Message::new("assistant", generation.text));
        writer.options.sampling.seed = writer.options.sampling.seed.wrapping_add(1);
    }
    print_turns(writer, turns)
}

fn print_turns(writer: &Writer, turns: Vec<Value>) -> Result<()> {
    if !writer.streams {
        let mut last = turns.last().cloned().unwrap_or(json!({}));
        last["turns"] = turns.into();
        console::print_json(&last)?;
    }
    Ok(())
}
