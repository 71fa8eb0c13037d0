//! The ids of a GGUF file's special tokens, which older converters and Ollama may leave out.

use super::gemma4;
use crate::format::gguf::value::{Metadata, Value};

/// The token with this role: `bos`, `eos`, `unknown` or `padding`.
pub(crate) fn special_id(metadata: &Metadata, role: &str) -> Result<Option<usize>, String> {
    let key = format!("tokenizer.ggml.{role}_token_id");
    // Some files say "none" with −1, signed or not.
    if metadata.number(&key)?.is_some_and(|id| id >= 0.0 && id != f64::from(u32::MAX)) {
        return metadata.count(&key);
    }
    let is_pieces = matches!(metadata.text("tokenizer.ggml.model")?, Some("llama" | gemma4::KIND));
    let (names, usual): (&[&str], _) = match (role, is_pieces) {
        ("bos", true) => (&["<bos>", "<s>"], Some(1)),
        ("eos", true) => (&["<eos>", "</s>"], Some(2)),
        ("unknown", true) => (&["<unk>"], None),
        ("bos", false) => (&["<|begin_of_text|>"], None),
        _ => (&[], None),
    };
    let position = |name: &&str| {
        let mut tokens = metadata.0.get("tokenizer.ggml.tokens").and_then(Value::each_string)?;
        tokens.position(|token| token == name.as_bytes())
    };
    Ok(names.iter().find_map(position).or(usual))
}
