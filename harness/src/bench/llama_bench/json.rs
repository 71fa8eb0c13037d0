//! Finds the tests in JSON or JSON lines one by one, so that a cut costs only the test that it hits.

use anyhow::{Context, Result, bail};
use serde_json::{Deserializer, Value};

use super::{Output, line_at};

/// Over ten times what a test of 10,000 samples takes.
const LONGEST_TEST: usize = 4 << 20;

/// A brace and then a key. No JSON string holds that, because a quote in one is escaped.
pub fn next_object(text: &str, from: usize) -> Option<usize> {
    text[from..].match_indices('{').map(|(offset, _)| from + offset).find(|offset| {
        let key = text[offset + 1..].trim_start().strip_prefix('"');
        key.is_some_and(|key| key.starts_with(|c: char| c.is_alphabetic() || c == '_'))
    })
}

pub fn parse(text: &str) -> Result<Output> {
    let mut output = Output::default();
    let mut offset = 0;
    let mut in_array = false;
    let mut first_fault = None;
    loop {
        let next = next_object(text, offset);
        let between = &text[offset..next.unwrap_or(text.len())];
        note_between(between, offset, &mut in_array, &mut output);
        let Some(start) = next else { break };
        let end = text.len().min(start + LONGEST_TEST);
        let mut values =
            Deserializer::from_slice(&text.as_bytes()[start..end]).into_iter::<Value>();
        match values.next().expect("a brace is there") {
            Ok(fields) => {
                output.push(fields).with_context(|| format!("line {}", line_at(text, start)))?;
                offset = start + values.byte_offset();
            }
            Err(fault) => {
                output.cuts.add(start);
                first_fault.get_or_insert((start, fault));
                offset = next_object(text, start + 1).unwrap_or(text.len());
                // The next run's opening bracket may be skipped with the rest of this test.
                in_array = text[..offset].trim_end().ends_with('[');
            }
        }
    }
    if in_array {
        output.cuts.add(text.trim_end().len());
    }
    match first_fault {
        Some((start, fault)) if output.tests.is_empty() && !fault.is_eof() => {
            bail!("the test that starts at line {}: {fault} of that test", line_at(text, start))
        }
        _ => Ok(output),
    }
}

/// Looks at what lies between two tests, from `offset` on.
fn note_between(between: &str, offset: usize, in_array: &mut bool, output: &mut Output) {
    let is_blank = |c: char| c.is_whitespace() || matches!(c, ',' | '\u{feff}');
    let mut line_start = offset;
    for line in between.split_inclusive('\n') {
        if !line.chars().all(|c| is_blank(c) || "[]{\"".contains(c)) {
            output.other_text.add(line_start);
        } else {
            for mark in line.chars().filter(|&c| !is_blank(c)) {
                match mark {
                    '[' if *in_array => output.cuts.add(line_start),
                    '[' | ']' => *in_array = mark == '[',
                    // A test that stops before its first key.
                    '{' => {
                        output.cuts.add(line_start);
                        *in_array = false;
                    }
                    _ => {}
                }
            }
        }
        line_start += line.len();
    }
}
