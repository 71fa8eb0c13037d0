//! Reads the user's turns: through a line editor where there is a terminal to draw on.

use std::io::{BufRead, ErrorKind, IsTerminal, Read};

use anyhow::{Context, Result, ensure};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use super::history::{self, SavedHistory};
use crate::cli::prompt::LONGEST_PROMPT;
use crate::shutdown::{self, QuietTerminal};
use crate::{console, storage};

/// On these, rustyline would edit nothing, and write its prompt to standard output.
const PLAIN_TERMINALS: [&str; 3] = ["dumb", "cons25", "emacs"];

pub struct Input {
    is_terminal: bool,
    editor: Option<Editor>,
}

struct Editor {
    lines: DefaultEditor,
    saved: Option<SavedHistory>,
    _terminal: QuietTerminal,
}

enum Line {
    Text(String),
    /// The message so far is given up.
    Abandoned,
    End,
}

impl Input {
    pub fn new(is_terminal: bool, keeps_history: bool) -> Result<Self> {
        let behavior = is_terminal.then(editor_behavior).flatten();
        let editor = behavior.map(|behavior| Editor::new(behavior, keeps_history)).transpose();
        Ok(Self { is_terminal, editor: editor.context("cannot set up the terminal")? })
    }

    /// `None` at the end of the input.
    pub fn next_turn(&mut self) -> Result<Option<String>> {
        let mut turn = String::new();
        shutdown::take_interrupt();
        loop {
            let prompt = if turn.is_empty() { "> " } else { ". " };
            let line = match &mut self.editor {
                Some(editor) => editor.read(prompt)?,
                None => read_plainly(self.is_terminal.then_some(prompt), turn.len())?,
            };
            // Without an editor, Ctrl-C is a signal, and the system has cleared only its line.
            if shutdown::take_interrupt() {
                turn.clear();
            }
            match line {
                Line::Abandoned => turn.clear(),
                Line::End if turn.is_empty() => return Ok(None),
                Line::End => break,
                Line::Text(line) => match line.strip_suffix('\\') {
                    Some(start) => turn += &format!("{start}\n"),
                    None => {
                        turn += &line;
                        break;
                    }
                },
            }
        }
        if let Some(editor) = &mut self.editor {
            editor.remember(&turn)?;
        }
        Ok(Some(turn))
    }
}

/// Where the editor draws, which is never a redirected standard output. `None` if it cannot.
fn editor_behavior() -> Option<Behavior> {
    let kind = std::env::var("TERM").unwrap_or_default().to_ascii_lowercase();
    if PLAIN_TERMINALS.contains(&kind.as_str()) {
        None
    } else if std::io::stdout().is_terminal() {
        Some(Behavior::Stdio)
    } else {
        shutdown::is_controlling_terminal().then_some(Behavior::PreferTerm)
    }
}

impl Editor {
    fn new(behavior: Behavior, keeps_history: bool) -> Result<Self> {
        let config =
            Config::builder().behavior(behavior).max_history_size(history::MOST_ENTRIES)?;
        let mut lines = DefaultEditor::with_config(config.build())?;
        let saved = keeps_history.then(SavedHistory::open).flatten();
        for entry in saved.iter().flat_map(SavedHistory::entries) {
            lines.add_history_entry(entry)?;
        }
        Ok(Self { lines, saved, _terminal: QuietTerminal::from_now()? })
    }

    fn read(&mut self, prompt: &str) -> Result<Line> {
        // The terminal may have been restored already.
        shutdown::wait_if_ending();
        match self.lines.readline(prompt) {
            Ok(line) => Ok(Line::Text(line)),
            Err(ReadlineError::Eof) => Ok(Line::End),
            Err(ReadlineError::Interrupted) => {
                console::note("/exit or Ctrl-D leaves");
                Ok(Line::Abandoned)
            }
            Err(ReadlineError::Io(cause)) if cause.kind() == ErrorKind::InvalidData => {
                console::warn("the line is not UTF-8 text; set the terminal to UTF-8");
                Ok(Line::Abandoned)
            }
            Err(cause) => Err(cause).context("cannot read from the terminal"),
        }
    }

    fn remember(&mut self, turn: &str) -> Result<()> {
        if !turn.trim().is_empty() {
            self.lines.add_history_entry(turn)?;
            self.saved = self.saved.take().and_then(|saved| saved.with(turn));
        }
        Ok(())
    }
}

/// `held` is the length of the message's earlier lines.
fn read_plainly(prompt: Option<&str>, held: usize) -> Result<Line> {
    if let Some(prompt) = prompt {
        eprint!("{prompt}");
    }
    let mut bytes = Vec::new();
    let room = (LONGEST_PROMPT + 1).saturating_sub(held);
    if std::io::stdin().lock().take(room as u64).read_until(b'\n', &mut bytes)? == 0 {
        return Ok(Line::End);
    }
    ensure!(
        bytes.len() < room,
        "standard input: expected a message of at most {}",
        console::size(LONGEST_PROMPT)
    );
    let line = storage::text_of(&bytes, "standard input")?;
    Ok(Line::Text(line.trim_end_matches(['\r', '\n']).into()))
}
