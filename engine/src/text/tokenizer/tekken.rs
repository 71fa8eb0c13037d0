//! Turns Mistral's `tekken.json`, which ranks tokens and has no merges, into a BPE tokenizer.

use serde::Deserialize;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{AddedToken, Tokenizer};

use super::keys::{Framing, damaged};
use super::{import, splitters};

pub(super) const FILE_NAME: &str = "tekken.json";
/// Real files have a thousand special tokens, tokens of under a hundred bytes, and 270,000 merges.
const MOST_SPECIAL: usize = 1 << 16;
const LONGEST_TOKEN: usize = 256;
const MOST_MERGES: usize = 1 << 20;
/// For the older files, which list none.
const USUAL_SPECIAL: [&str; 20] = [
    "<unk>",
    "<s>",
    "</s>",
    "[INST]",
    "[/INST]",
    "[AVAILABLE_TOOLS]",
    "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]",
    "[TOOL_CALLS]",
    "[IMG]",
    "<pad>",
    "[IMG_BREAK]",
    "[IMG_END]",
    "[PREFIX]",
    "[MIDDLE]",
    "[SUFFIX]",
    "[SYSTEM_PROMPT]",
    "[/SYSTEM_PROMPT]",
    "[TOOL_CONTENT]",
];

/// Both lists are in the order of their ids, and the special tokens come first.
#[derive(Deserialize)]
struct File {
    config: Config,
    vocab: Vec<Ordinary>,
    special_tokens: Option<Vec<Special>>,
}

#[derive(Deserialize)]
struct Config {
    pattern: String,
    default_vocab_size: usize,
    default_num_special_tokens: usize,
}

#[derive(Deserialize)]
struct Ordinary {
    /// In base 64.
    token_bytes: String,
}

#[derive(Deserialize)]
struct Special {
    token_str: String,
}

pub(super) fn parse(text: &[u8]) -> Result<Tokenizer, String> {
    let File { config, vocab, special_tokens } = serde_json::from_slice(text).map_err(damaged)?;
    let mut special: Vec<_> = match special_tokens {
        Some(listed) => listed.into_iter().map(|token| token.token_str).collect(),
        None => USUAL_SPECIAL.map(String::from).into(),
    };
    let reserved = config.default_num_special_tokens;
    let ordinary = config.default_vocab_size.checked_sub(reserved).and_then(|len| vocab.get(..len));
    let ordinary = ordinary
        .filter(|_| (special.len()..=MOST_SPECIAL).contains(&reserved))
        .ok_or_else(|| damaged("its numbers of tokens do not fit its lists"))?;
    special.extend((special.len()..reserved).map(|id| format!("<SPECIAL_{id}>")));

    let alphabet = super::byte_spellings();
    let spelt = |Ordinary { token_bytes }: &Ordinary| {
        let bytes = from_base_64(token_bytes).filter(|it| (1..=LONGEST_TOKEN).contains(&it.len()));
        let bytes = bytes.ok_or_else(|| damaged(format!("{token_bytes:.60?} is no token")))?;
        Ok(bytes.into_iter().map(|byte| alphabet[usize::from(byte)]).collect())
    };
    let words = ordinary.iter().map(spelt).collect::<Result<Vec<String>, String>>()?;
    let ids: Vocab = special.iter().chain(&words).cloned().zip(0..).collect();
    if ids.len() < config.default_vocab_size {
        return Err(damaged("it lists a token twice"));
    }
    let merges = words.iter().flat_map(|word| halves(word, &ids));
    let merges: Vec<_> = merges.take(MOST_MERGES + 1).collect();
    if merges.len() > MOST_MERGES {
        return Err(format!("found over {MOST_MERGES} merges; name a tokenizer.json instead"));
    }

    let mut splitter = splitters::named("tekken").expect("this family is known");
    splitter.steps[0]["pattern"]["Regex"] = config.pattern.into();
    let framing = Framing { first: ids.get("<s>").copied(), last: None };
    let mut tokenizer =
        import::byte_level_of(BPE::builder().vocab_and_merges(ids, merges), &splitter)?;
    tokenizer.with_post_processor(Some(framing.processor()?));
    tokenizer
        .add_tokens(special.into_iter().map(|it| AddedToken::from(it, true)))
        .map_err(damaged)?;
    Ok(tokenizer)
}

/// Every way to make a token of two others, in the order that transformers gives them.
fn halves(word: &str, ids: &Vocab) -> Vec<(String, String)> {
    let cuts = word.char_indices().skip(1).map(|(at, _)| word.split_at(at));
    let mut known: Vec<_> = cuts
        .filter_map(|(left, right)| Some((ids.get(left)?, ids.get(right)?, left, right)))
        .collect();
    known.sort();
    known.into_iter().map(|(_, _, left, right)| (left.into(), right.into())).collect()
}

fn from_base_64(text: &str) -> Option<Vec<u8>> {
    const DIGITS: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let (mut bytes, mut value, mut bits) = (Vec::new(), 0, 0);
    for digit in text.trim_end_matches('=').chars() {
        (value, bits) = (value << 6 | DIGITS.find(digit)?, bits + 6);
        if bits >= 8 {
            bits -= 8;
            bytes.push((value >> bits) as u8);
        }
    }
    Some(bytes)
}
