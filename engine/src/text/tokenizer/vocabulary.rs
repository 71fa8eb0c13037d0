//! Whether two models have the same tokens.

use super::pieces::{SPACE, byte_of};
use super::token_type::{BYTE, NORMAL};
use super::{Inner, Tokenizer};

/// The first sign that two models, with so many rows in their embeddings, have different
/// vocabularies. Added tokens and padding are no such sign: converters and fine-tunes rename them.
pub fn vocabulary_difference(tokenizers: [&Tokenizer; 2], rows: [usize; 2]) -> Option<String> {
    let shared = rows[0].min(rows[1]);
    (0..rows[0].max(rows[1])).find_map(|token| {
        let shown = |bytes: &[u8]| format!("{:.40?}", String::from_utf8_lossy(bytes));
        match tokenizers.map(|tokenizer| ordinary(tokenizer, token as u32)) {
            [Some(text), _] | [_, Some(text)] if token >= shared => {
                Some(format!("only one has token {token}, {}", shown(&text)))
            }
            [Some(ours), Some(theirs)] if ours != theirs => Some(format!(
                "token {token} is {} in one and {} in the other",
                shown(&ours),
                shown(&theirs)
            )),
            _ => None,
        }
    })
}

/// A token that was learnt from text, spelt the same whichever kind of file holds it.
fn ordinary(tokenizer: &Tokenizer, token: u32) -> Option<Vec<u8>> {
    let is_ordinary = match &tokenizer.0 {
        Inner::Library(library) => {
            !library.get_added_vocabulary().get_added_tokens_decoder().contains_key(&token)
        }
        Inner::Pieces(pieces) => matches!(pieces.kind(token), Some(NORMAL | BYTE)),
    };
    let spelling = tokenizer.spelling(token).filter(|it| is_ordinary && !it.starts_with("[PAD"))?;
    Some(byte_of(&spelling).map_or_else(|| spelling.replace(SPACE, " ").into(), |byte| vec![byte]))
}
