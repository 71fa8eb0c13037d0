//! A conversation with one turn for each line of standard input.

use std::io::{BufRead, IsTerminal, Read};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use tokscope_engine::{Error, Finish, Message};

use super::Writer;
use crate::cli::prompt::LONGEST_PROMPT;
use crate::{console, storage};

pub(super) fn hold(writer: &mut Writer, mut messages: Vec<Message>) -> Result<()> {
    let is_terminal = std::io::stdin().is_terminal();
    let opening = messages.len();
    let mut turns = Vec::new();
    if is_terminal {
        console::note(
            "End a line with \\ to go on in the next. /clear forgets the conversation; /exit or Ctrl-D leaves.",
        );
    }
    while let Some(text) = next_turn(is_terminal)? {
        match text.trim() {
            "" => continue,
            "/exit" => break,
            "/clear" => {
                messages.truncate(opening);
                continue;
            }
            _ => messages.push(Message::new("user", text)),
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
        if generation.finish == Finish::Cancelled {
            break;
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

/// `None` at the end of the input.
fn next_turn(is_terminal: bool) -> Result<Option<String>> {
    let mut turn = String::new();
    loop {
        if is_terminal {
            eprint!("{}", if turn.is_empty() { "> " } else { ". " });
        }
        let mut bytes = Vec::new();
        let room = (LONGEST_PROMPT + 1).saturating_sub(turn.len());
        if std::io::stdin().lock().take(room as u64).read_until(b'\n', &mut bytes)? == 0 {
            return Ok(Some(turn).filter(|turn| !turn.is_empty()));
        }
        ensure!(
            bytes.len() < room,
            "standard input: expected a message of at most {}",
            console::size(LONGEST_PROMPT)
        );
        let line = storage::text_of(&bytes, "standard input")?.trim_end_matches(['\r', '\n']);
        match line.strip_suffix('\\') {
            Some(start) => turn += &format!("{start}\n"),
            None => return Ok(Some(turn + line)),
        }
    }
}
