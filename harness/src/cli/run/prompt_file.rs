//! A file with a prompt on each line, as plain text or as JSON Lines.

use std::collections::BTreeSet;

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs::{DecoderResult, Encoding, UTF_8};
use itertools::Itertools;
use serde_json::{Map, Value};
use tokscope_engine::Message;

use crate::cli::prompt::{self, LONGEST_PROMPT, Turn};
use crate::console;

const LARGEST_FILE: usize = 256 << 20;
/// Of the fields that are ignored, so many are named.
const MOST_NAMED: usize = 8;
const EXPECTED: &str = r#"expected an object on each line, such as {"prompt": "Hello"} or {"messages": [{"role": "user", "content": "Hello"}]}"#;

/// Holds only the text, and parses a line each time it is needed.
pub struct PromptFile {
    name: String,
    text: String,
    is_json: bool,
    pub count: usize,
    pub has_messages: bool,
}

pub struct Entry {
    /// Counted from 1.
    pub line: usize,
    /// The user's own name for it.
    pub id: Option<Value>,
    pub content: Content,
    ignored_fields: Vec<String>,
}

pub enum Content {
    Text(String),
    Messages(Vec<Message>),
}

impl PromptFile {
    /// Checks every line.
    pub fn read(path: &Path) -> Result<Self> {
        let (bytes, name) = prompt::read_within(path, LARGEST_FILE, "a file", "; split it")?;
        let text = decode(bytes, &name)?;
        let is_json = is_json(path, &text);
        let file = Self { name, text, is_json, count: 0, has_messages: false };

        let (mut count, mut has_messages, mut ignored) = (0, false, BTreeSet::new());
        for entry in file.entries() {
            let Entry { content, ignored_fields, .. } = entry?;
            count += 1;
            has_messages |= matches!(content, Content::Messages(_));
            if ignored.len() < MOST_NAMED {
                ignored.extend(ignored_fields);
            }
        }
        ensure!(count > 0, "{}: found no prompt; expected one on each line", file.name);
        if !ignored.is_empty() {
            console::warn(format_args!(
                "{}: ignoring {}; only prompt, messages and id are read",
                file.name,
                ignored.iter().take(MOST_NAMED).map(|field| format!("{field:?}")).join(", ")
            ));
        }
        Ok(Self { count, has_messages, ..file })
    }

    pub fn entries(&self) -> impl Iterator<Item = Result<Entry>> {
        lines(&self.text).map(|(line, text)| self.parse(line, text).with_context(|| self.at(line)))
    }

    /// A line's place, for messages.
    pub fn at(&self, line: usize) -> String {
        format!("{}: line {line}", self.name)
    }

    fn parse(&self, line: usize, text: &str) -> Result<Entry> {
        ensure!(
            text.len() <= LONGEST_PROMPT,
            "expected a prompt of at most {}",
            console::size(LONGEST_PROMPT)
        );
        ensure!(!text.contains('\0'), "found a zero byte, expected text; save the file as UTF-8");
        if !self.is_json {
            let content = Content::Text(text.into());
            return Ok(Entry { line, id: None, content, ignored_fields: Vec::new() });
        }
        let mut fields = object(text)?;
        // A table that is saved as JSON has null in its empty cells.
        let mut take = |name| fields.remove(name).filter(|value| !value.is_null());
        let (id, prompt, messages) = (take("id"), take("prompt"), take("messages"));
        let content = match (prompt, messages) {
            (Some(Value::String(text)), None) => Content::Text(text),
            (Some(_), None) => bail!("expected a string in \"prompt\"; put it in double quotes"),
            (None, Some(messages)) => Content::Messages(conversation(messages)?),
            (Some(_), Some(_)) => bail!("found both \"prompt\" and \"messages\"; keep one"),
            (None, None) => bail!("found neither \"prompt\" nor \"messages\"; {EXPECTED}"),
        };
        Ok(Entry { line, id, content, ignored_fields: fields.into_iter().map(|it| it.0).collect() })
    }
}

/// UTF-8, or what a byte-order mark says. Line ends become newlines.
fn decode(bytes: Vec<u8>, name: &str) -> Result<String> {
    let refuse = |start: &[u8], encoding: &str| {
        let line = 1 + memchr::memchr_iter(b'\n', start).count();
        anyhow!("{name}: line {line}: found bytes that are not {encoding}; save the file as UTF-8")
    };
    let text = match Encoding::for_bom(&bytes).filter(|(encoding, _)| *encoding != UTF_8) {
        Some((encoding, _)) => {
            let mut decoder = encoding.new_decoder();
            let room = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
            let mut text = String::with_capacity(room.unwrap_or_default());
            match decoder.decode_to_string_without_replacement(&bytes, &mut text, true) {
                (DecoderResult::InputEmpty, _) => text,
                _ => return Err(refuse(text.as_bytes(), "UTF-16")),
            }
        }
        None => String::from_utf8(bytes)
            .map_err(|it| refuse(&it.as_bytes()[..it.utf8_error().valid_up_to()], "UTF-8"))?,
    };
    Ok(if text.contains('\n') { text } else { text.replace('\r', "\n") })
}

/// Those that are not blank, with their numbers. Files that were joined have a byte-order mark each.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim_end_matches('\r'));
    (1..).zip(lines).filter(|(_, line)| !line.trim().is_empty())
}

/// JSON that is nearly right must get an error, and not be continued as text. In a `.txt` file,
/// though, a prompt may well start with a bracket.
fn is_json(path: &Path, text: &str) -> bool {
    let is_entry = |line: &str| {
        line.trim_start().starts_with('{')
            && object(line).is_ok_and(|it| it.contains_key("prompt") || it.contains_key("messages"))
    };
    let start = text.chars().filter(|c| !c.is_whitespace() && *c != '\u{feff}').take(2).join("");
    let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
    ["jsonl", "ndjson", "json"].iter().any(|it| ending == *it)
        || ending != "txt" && ["{\"", "{'", "[{", "[\""].contains(&start.as_str())
        || lines(text).any(|(_, line)| is_entry(line))
}

fn object(line: &str) -> Result<Map<String, Value>> {
    match serde_json::from_str(line) {
        Ok(Value::Object(fields)) => Ok(fields),
        _ if line.trim_start().starts_with('[') => bail!("found a list; {EXPECTED}"),
        Ok(_) => bail!("found a lone value; {EXPECTED}"),
        Err(cause) => bail!("the JSON is not valid at column {}; {EXPECTED}", cause.column()),
    }
}

fn conversation(messages: Value) -> Result<Vec<Message>> {
    let turns: Vec<Turn> = serde_json::from_value(messages).context(
        r#"expected "messages" to be a list such as [{"role": "user", "content": "Hello"}]"#,
    )?;
    let messages = turns.into_iter().map(Message::from).collect_vec();
    // A template would print "User" as it is, or skip the message.
    let is_role = |role: &str| role.chars().all(|c| c.is_ascii_lowercase() || c == '_');
    if let Some(Message { role, .. }) = messages.iter().find(|it| !is_role(&it.role)) {
        bail!("found the role {role:?}, expected one such as system, user or assistant");
    }
    ensure!(prompt::awaits_answer(&messages), "expected \"messages\" to end with the user's turn");
    Ok(messages)
}
