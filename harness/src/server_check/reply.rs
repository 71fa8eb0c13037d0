//! Reads a completion, in the shapes that servers give it.

use serde_json::Value;
use tokscope_verify::logprobs::server::{Answer, Piece, Route, Step};

use super::probes::Probe;

/// More than any server is asked for.
const MOST_LISTED: usize = 64;
/// More than so many tokens spell.
const BYTES_PER_TOKEN: usize = 128;

/// `None` if it is no completion. What lies beyond `most_tokens` was not asked for, and is dropped.
pub fn read(reply: &Value, route: Route, probe: &Probe, most_tokens: usize) -> Option<Answer> {
    let choice = reply["choices"].get(0).filter(|choice| choice.is_object())?;
    let message = &choice["message"];
    let mut steps = steps_of(&choice["logprobs"]);
    steps.truncate(most_tokens);
    let mut text = choice["text"].as_str().or(message["content"].as_str()).unwrap_or_default();
    // The markers around a model's reasoning are gone from the text.
    let has = |key: &&str| message[*key].as_str().is_some_and(|text| !text.is_empty());
    if ["reasoning_content", "reasoning"].iter().any(has) {
        text = "";
    }
    Some(Answer {
        route,
        label: probe.label.clone(),
        prompt: probe.tokens.clone(),
        prompt_tokens: prompt_tokens(&reply["usage"], probe.tokens.len()),
        text: text[..text.floor_char_boundary(most_tokens * BYTES_PER_TOKEN)].to_owned(),
        steps,
    })
}

/// Some servers give 0 for unknown, and some leave out the tokens that they had cached.
fn prompt_tokens(usage: &Value, expected: usize) -> Option<usize> {
    let count = usage["prompt_tokens"].as_u64().filter(|count| *count > 0)?.min(1 << 32) as usize;
    let cached = usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0) as usize;
    Some(if count.saturating_add(cached) == expected { expected } else { count })
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Chat has an object for each token, and so have llama-server's completions. Others have columns.
fn steps_of(logprobs: &Value) -> Vec<Step> {
    let of_object = |it: &Value| Step { chosen: piece(it), top: top(&it["top_logprobs"]) };
    let of_columns = |(index, token): (usize, &Value)| Step {
        chosen: named(token.as_str().unwrap_or_default(), &logprobs["token_logprobs"][index]),
        top: top(&logprobs["top_logprobs"][index]),
    };
    match logprobs["content"].is_array() {
        true => each(&logprobs["content"]).map(of_object).collect(),
        false => each(&logprobs["tokens"]).enumerate().map(of_columns).collect(),
    }
}

fn top(listed: &Value) -> Vec<Piece> {
    let by_text = listed.as_object().into_iter().flatten().map(|(text, value)| named(text, value));
    each(listed).map(piece).chain(by_text).take(MOST_LISTED).collect()
}

fn named(text: &str, logprob: &Value) -> Piece {
    Piece { text: text.to_owned(), logprob: logprob.as_f64(), ..Piece::default() }
}

fn piece(object: &Value) -> Piece {
    Piece {
        id: object["id"].as_u64().and_then(|id| id.try_into().ok()),
        bytes: serde_json::from_value(object["bytes"].clone()).ok(),
        ..named(object["token"].as_str().unwrap_or_default(), &object["logprob"])
    }
}
