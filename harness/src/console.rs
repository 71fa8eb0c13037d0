//! Results go to standard output; progress and warnings go to standard error.

use std::io::{ErrorKind, Write};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

/// Writes at once. Returns false if the reader has left, as `head` does, which is no error.
pub fn print(text: &str) -> Result<bool> {
    let mut out = std::io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(false),
        other => other.map(|()| true).context("cannot write to standard output"),
    }
}

pub fn print_line(text: impl std::fmt::Display) -> Result<()> {
    print(&format!("{text}\n")).map(drop)
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print_line(serde_json::to_string_pretty(value)?)
}

pub fn note(text: impl std::fmt::Display) {
    // There is nowhere left to report a failure of standard error.
    let _ = writeln!(std::io::stderr(), "{text}");
}

pub fn warn(text: impl std::fmt::Display) {
    note(format_args!("warning: {}", printable(&text.to_string())));
}

pub fn error(text: impl std::fmt::Display) {
    note(format_args!("error: {}", printable(&format!("{text:#}"))));
}

/// A bar that shows only on a terminal.
pub fn byte_progress(label: &str) -> ProgressBar {
    progress(label, "{msg} {wide_bar} {bytes}/{total_bytes} {eta}")
}

pub fn step_progress(label: &str, steps: usize) -> ProgressBar {
    let bar = progress(label, "{msg} {wide_bar} {pos}/{len} {eta}");
    bar.set_length(steps as u64);
    bar
}

fn progress(label: &str, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are fixed");
    let bar = ProgressBar::new(0).with_style(style).with_message(label.to_owned());
    bar.with_finish(indicatif::ProgressFinish::AndClear)
}

pub fn size(bytes: usize) -> String {
    indicatif::BinaryBytes(bytes as u64).to_string()
}

/// For a noun whose plural ends in "s".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Text from a file, with the characters made visible that could steer a terminal, break a line,
/// reorder the text around them, or that XML forbids.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let is_layout = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || is_layout || matches!(c, '\u{fffe}' | '\u{ffff}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// `word` as it must be typed in a shell.
pub fn shell_word(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "_-.,/:=@+".contains(c));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
