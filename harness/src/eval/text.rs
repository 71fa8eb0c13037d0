//! Reads the text to predict a part at a time, and no further than is needed.

use std::io::Read;

use anyhow::{Result, bail, ensure};
use tokscope_engine::Tokenizer;
use tokscope_engine::internal::Encoder;

const PART_BYTES: u64 = 1 << 16;
/// Days of work for a small model, and an end to an endless pipe.
const MOST_TOKENS: usize = 1 << 25;

/// The first `limit` tokens of a text, with the beginning token if the tokenizer adds one.
///
/// CRLF is read as LF. A byte-order mark is dropped, and the last line's end, as in llama.cpp.
pub fn read_tokens(tokenizer: &Tokenizer, mut source: impl Read, limit: usize) -> Result<Vec<u32>> {
    let mut encoder = Encoder::new(tokenizer);
    let mut tokens = Vec::from_iter(tokenizer.first_token());
    let mut bytes = Vec::new();
    let mut done = 0;
    while tokens.len() < limit {
        ensure!(
            tokens.len() <= MOST_TOKENS,
            "found over {MOST_TOKENS} tokens; give a shorter text, or stop early with --chunks"
        );
        let is_last = source.by_ref().take(PART_BYTES).read_to_end(&mut bytes)? == 0;
        let text = match str::from_utf8(&bytes) {
            Ok(text) => text,
            // The rest of the character comes with the next part.
            Err(cause) if cause.error_len().is_none() && !is_last => {
                str::from_utf8(&bytes[..cause.valid_up_to()])?
            }
            Err(cause) => bail!(
                "byte {} is not UTF-8 text; save the file as UTF-8",
                done + cause.valid_up_to()
            ),
        };
        if let Some(at) = text.find('\0') {
            bail!("byte {} is NUL, as in UTF-16 or a binary file; give UTF-8 text", done + at);
        }
        // A line's end waits until it is known not to be the last.
        let text = text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text);
        let text = text.strip_suffix('\r').filter(|_| !is_last).unwrap_or(text);
        let len = text.len();
        let text = text.strip_prefix('\u{feff}').filter(|_| done == 0).unwrap_or(text);
        encoder.push(&text.replace("\r\n", "\n"), &mut tokens)?;
        if is_last {
            encoder.finish(&mut tokens)?;
            break;
        }
        bytes.drain(..len);
        done += len;
    }
    tokens.truncate(limit);
    Ok(tokens)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokenizer() -> Tokenizer {
        crate::models::open("built-in").unwrap().tokenizer().unwrap()
    }

    #[test]
    fn a_line_end_or_a_character_may_lie_across_two_parts() {
        let tokenizer = tokenizer();
        for across in ["\r\n", "🦊"] {
            let text = format!("{}{across}the end\r\n", "x".repeat(PART_BYTES as usize - 4));
            let saved = format!("\u{feff}{text}\r\n");
            let tokens = read_tokens(&tokenizer, saved.as_bytes(), usize::MAX).unwrap();
            assert!(tokenizer.decode(&tokens).unwrap() == text.replace("\r\n", "\n"));
        }
    }

    #[test]
    fn an_endless_text_is_read_only_as_far_as_needed() {
        let tokenizer = tokenizer();
        let tokens = read_tokens(&tokenizer, std::io::repeat(b'7'), 64).unwrap();
        assert_eq!(tokens, [tokenizer.id_of("7").unwrap(); 64]);
    }

    #[test]
    fn what_is_not_text_is_refused_at_its_byte() {
        for bytes in [&b"abc\xff d"[..], b"abc\0", b"abc\xf0\x9f"] {
            let message = read_tokens(&tokenizer(), bytes, 9).unwrap_err().to_string();
            assert!(message.contains("byte 3 "), "{message}");
        }
    }
}
