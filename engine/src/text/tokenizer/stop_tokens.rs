//! The tokens that end a text or a turn, in a GGUF file.

use super::special_ids::special_id;
use crate::format::gguf::value::{Metadata, Value};

/// End of text, end of turn and end of message.
const KEYS: [&str; 3] =
    ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];
/// The whole list, which our files and Ollama's have.
const LIST_KEY: &str = "tokenizer.ggml.eos_token_ids";
/// Other files leave these to be known by their names.
pub(crate) const NAMES: [&str; 11] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
];

pub(crate) fn read(metadata: &Metadata) -> Result<Vec<u32>, String> {
    if let Some(list) = metadata.numbers(LIST_KEY)? {
        return Ok(list.into_iter().map(|id| id as u32).collect());
    }
    let ids =
        ["eos", "eot", "eom"].iter().filter_map(|role| special_id(metadata, role).transpose());
    let mut ids = ids.map(|id| Ok(id? as u32)).collect::<Result<Vec<_>, String>>()?;
    let tokens = metadata.0.get("tokenizer.ggml.tokens").and_then(Value::each_string);
    // Nemotron declares only the end of its turns. In other vocabularies `</s>` may be HTML.
    let is_tekken = matches!(metadata.text("tokenizer.ggml.pre"), Ok(Some("tekken" | "pixtral")));
    let is_end = |text: &[u8]| {
        NAMES.iter().any(|name| name.as_bytes() == text) || (is_tekken && text == b"</s>")
    };
    ids.extend(
        tokens.into_iter().flatten().zip(0..).filter(|(text, _)| is_end(text)).map(|(_, id)| id),
    );
    Ok(ids)
}

/// An end-of-text token that the tokenizer has already named stays.
pub(crate) fn write(stop_tokens: &[u32], metadata: &mut Metadata) -> Result<(), String> {
    let named = metadata.count(KEYS[0])?;
    let others = stop_tokens.iter().map(|&id| id as usize).filter(|&id| Some(id) != named);
    for (key, id) in KEYS.iter().zip(named.into_iter().chain(others)) {
        metadata.set(key, Value::u32(id));
    }
    metadata.set(LIST_KEY, Value::i32s(bytemuck::cast_slice(stop_tokens)));
    Ok(())
}
