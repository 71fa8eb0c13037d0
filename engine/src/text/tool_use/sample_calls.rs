//! Works out a call syntax from what a chat template makes of some sample calls.

use serde_json::{Value, json};

use crate::text::response::call_syntax::{CallSyntax, Pairs};
use crate::text::response::template::THINKING;
use crate::text::tokenizer::stop_tokens;

pub(super) const QUESTION: &str = "SampleQuestion";
pub(super) const ANSWER: &str = "SampleAnswer";
pub(super) const NAMES: [&str; 2] = ["sample_tool_a", "sample_tool_b"];
const KEYS: [&str; 2] = ["sample_key_a", "sample_key_b"];
const TEXTS: [&str; 2] = ["SampleValueA", "SampleValueB"];
const NUMBERS: [&str; 2] = ["918273", "645546"];

/// `render` gives a conversation whose last turn has a call for each set of arguments. `plain` is
/// the same with an [`ANSWER`] there, and `end` is the name of the model's end token.
pub(super) fn syntax(
    plain: &str,
    end: Option<&str>,
    render: impl Fn(&[Value]) -> Option<String>,
) -> Option<CallSyntax> {
    let (before, after) = plain.rsplit_once(ANSWER)?;
    // What the model itself would write.
    let written = |arguments: &[Value]| {
        let text = render(arguments)?;
        let text = &text[common_start(before, &text).len()..];
        let text = text.strip_suffix(after).unwrap_or(text);
        let ends = stop_tokens::NAMES.into_iter().chain(end.filter(|it| !it.is_empty()));
        let text = ends.fold(text, |text, end| text.split(end).next().unwrap_or(text));
        let text =
            THINKING.iter().fold(text, |text, [_, end]| text.rsplit(end).next().unwrap_or(text));
        (!text.contains(QUESTION)).then(|| text.trim().to_owned())
    };
    let texts = json!({KEYS[0]: TEXTS[0], KEYS[1]: TEXTS[1]});
    let one = written(std::slice::from_ref(&texts))?;
    let (open, rest) = one.split_once(NAMES[0]).filter(|(_, rest)| !rest.contains(NAMES[0]))?;
    let (after_name, close, pairs) = match around_json(rest, &texts) {
        Some((after_name, close)) => (after_name.to_owned(), close.to_owned(), None),
        None => {
            let [first, second] = NUMBERS.map(|number| number.parse::<u32>().ok());
            let numbers = written(&[json!({KEYS[0]: first, KEYS[1]: second})])?;
            let after_name = |text: &str| Some(text.split_once(NAMES[0])?.1.to_owned());
            let (after_name, close, pairs) =
                as_pairs(rest, &after_name(&numbers)?, &after_name(&written(&[json!({})])?)?)?;
            (after_name, close, Some(pairs))
        }
    };
    let between = written(&[texts.clone(), texts]).and_then(|two| {
        let (first, _) = two.split_once(NAMES[1])?;
        Some(first.strip_prefix(one.strip_suffix(&close)?)?.to_owned())
    });
    (!open.is_empty()).then(|| CallSyntax { open: open.into(), after_name, between, close, pairs })
}

/// What comes before and after `arguments`, if they are there in JSON.
fn around_json<'a>(text: &'a str, arguments: &Value) -> Option<(&'a str, &'a str)> {
    text.match_indices('{').find_map(|(start, _)| {
        let mut values = serde_json::Deserializer::from_str(&text[start..]).into_iter::<Value>();
        let is_them = values.next()?.ok()? == *arguments;
        is_them.then(|| (&text[..start], &text[start + values.byte_offset()..]))
    })
}

/// From what follows the name in calls with two texts, two numbers and nothing: what follows the
/// name in any call, what closes the last, and the syntax of the arguments.
fn as_pairs(texts: &str, numbers: &str, nothing: &str) -> Option<(String, String, Pairs)> {
    let (start, around_text, next, close) = split_pairs(texts, TEXTS)?;
    let (_, around_json, same_next, same_close) = split_pairs(numbers, NUMBERS)?;
    // Some leave a blank line where the arguments would be.
    let after_name = common_start(nothing.strip_suffix(close)?, start);
    let before_key = &start[after_name.len()..];
    let is_quoted = around_text[0].ends_with(['"', '\'']) || around_text[1].is_empty();
    let pairs = Pairs {
        before_key: before_key.into(),
        separator: next.strip_suffix(before_key)?.into(),
        around_json,
        around_text: (!is_quoted).then_some(around_text),
    };
    ((next, close) == (same_next, same_close)).then(|| (after_name.into(), close.into(), pairs))
}

/// What is before the first key, around a value, before the next key, and after the last value.
fn split_pairs<'a>(
    text: &'a str,
    values: [&str; 2],
) -> Option<(&'a str, [String; 2], &'a str, &'a str)> {
    let (start, rest) = text.split_once(KEYS[0])?;
    let (before, rest) = rest.split_once(values[0])?;
    let (next, rest) = rest.split_once(KEYS[1])?;
    let close = rest.strip_prefix(before)?.strip_prefix(values[1])?;
    let after = common_start(next, close);
    Some((start, [before, after].map(String::from), &next[after.len()..], &close[after.len()..]))
}

/// It does not end inside a tag.
fn common_start<'a>(first: &'a str, second: &str) -> &'a str {
    let same = first.chars().zip(second.chars()).take_while(|(ours, theirs)| ours == theirs);
    let start = &first[..same.map(|(it, _)| it.len_utf8()).sum()];
    match start.rfind(['<', '[']) {
        Some(tag) if !start[tag..].contains(['>', ']']) => &start[..tag],
        _ => start,
    }
}
