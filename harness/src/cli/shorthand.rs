//! Reads a command line that may leave its command out, as in `tokscope model.gguf`.

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{ArgMatches, Command};

use super::options::BARE_MODEL;
use crate::models::ModelSpec;

pub fn parse(
    mut command: Command,
    words: impl Iterator<Item = OsString>,
) -> Result<ArgMatches, clap::Error> {
    let mut words: Vec<_> = with_long_tok(words).collect();
    if let Some(reading) = implied_command(&command, &words) {
        if let Some(name) = reading.misplaced_command(&command) {
            let problem = format!(
                "found the command '{name}' after other arguments; put it first, as in `tokscope \
                 {name} …`, or give a prompt with -p"
            );
            return Err(command.error(ErrorKind::InvalidSubcommand, problem));
        }
        words.insert(1, reading.name.into());
    }
    command.try_get_matches_from(words).map_err(with_tip)
}

/// `None` leaves the line to clap, which also suggests a mistyped command's name.
fn implied_command(command: &Command, words: &[OsString]) -> Option<Reading> {
    let start = 1 + words.iter().skip(1).position(|word| word != "--offline")?;
    let first = words[start].to_string_lossy();
    let is_option = first.starts_with('-');
    let is_ours = ["-h", "--help", "-V", "--version"].contains(&&*first);
    if is_ours || !is_option && !is_model(command, &first) {
        return None;
    }
    let [inspect, run] = ["inspect", "run"].map(|name| Reading::of(command, name, words));
    let has_model = !is_option || !inspect.bare_words.is_empty();
    let prefers_inspect =
        inspect.understood > run.understood || inspect.understood == run.understood && has_model;
    let best = if prefers_inspect { inspect } else { run };
    (best.understood > start).then_some(best)
}

fn is_command(command: &Command, word: &str) -> bool {
    word == "help" || command.find_subcommand(word).is_some()
}

/// A command wins over a file of its name. What looks like a path need not exist, since "no such
/// file" then says more than "no such command".
fn is_model(command: &Command, word: &str) -> bool {
    !is_command(command, word)
        && (word.contains(['/', '\\', '.', ':']) || word.parse::<ModelSpec>().is_ok())
}

/// What one command makes of a line that names none.
struct Reading {
    name: &'static str,
    /// The number of words before the first that it does not know.
    understood: usize,
    /// Those that belong to no option: the model, and then the prompt.
    bare_words: Vec<String>,
}

impl Reading {
    fn of(command: &Command, name: &'static str, words: &[OsString]) -> Self {
        let line = [&words[..1], &[name.into()], &words[1..]].concat();
        let error = command.clone().try_get_matches_from(&line).err();
        let unknown = error.filter(|error| error.kind() == ErrorKind::UnknownArgument);
        let unknown = unknown.and_then(|it| Some(it.get(ContextKind::InvalidArg)?.to_string()));
        let understood = unknown.map_or(words.len(), |unknown| {
            let is_it = |word: &OsString| {
                let word = word.to_string_lossy();
                word == unknown || unknown.starts_with('-') && word.starts_with(&unknown)
            };
            words.iter().rposition(is_it).unwrap_or(words.len() - 1)
        });
        let matches = command.clone().ignore_errors(true).try_get_matches_from(&line).ok();
        let given = matches.as_ref().and_then(|matches| matches.subcommand_matches(name));
        let values = |id| given?.try_get_many::<String>(id).ok()?;
        let bare_words = [BARE_MODEL, "words"].into_iter().filter_map(values).flatten().cloned();
        Self { name, understood, bare_words: bare_words.collect() }
    }

    /// As in `-m model.gguf serve` or `model.gguf serve`. A longer prompt may start with any word.
    fn misplaced_command(&self, command: &Command) -> Option<&str> {
        let candidates = if self.bare_words.len() > 2 { 1 } else { 2 };
        let mut words = self.bare_words.iter().take(candidates).map(String::as_str);
        words.find(|word| is_command(command, word))
    }
}

/// In `run -m model.gguf Hello`, the word is read as a second model.
fn with_tip(mut error: clap::Error) -> clap::Error {
    let clashing = [ContextKind::InvalidArg, ContextKind::PriorArg]
        .map(|kind| error.get(kind).map(ToString::to_string).unwrap_or_default())
        .concat();
    let names_two = clashing.contains("--model") && clashing.contains("[MODEL]");
    if error.kind() == ErrorKind::ArgumentConflict && names_two {
        let tip = "name the model either with -m or without; beside -m, a prompt needs -p";
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

/// clap would read `-tok` as `-t ok`.
fn with_long_tok(arguments: impl Iterator<Item = OsString>) -> impl Iterator<Item = OsString> {
    arguments.scan(false, |is_prompt, argument| {
        let was_prompt = std::mem::replace(is_prompt, argument == "-p" || argument == "--prompt");
        Some(match argument.to_str().and_then(|text| text.strip_prefix("-tok")) {
            Some(rest) if !was_prompt && (rest.is_empty() || rest.starts_with('=')) => {
                format!("--tokenizer{rest}").into()
            }
            _ => argument,
        })
    })
}
