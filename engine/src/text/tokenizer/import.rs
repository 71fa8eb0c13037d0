//! Builds a tokenizer from GGUF metadata.

use serde_json::json;
use tokenizers::models::bpe::{BPE, BpeBuilder, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, PreTokenizerWrapper, Tokenizer};

use super::keys::{Framing, architecture, damaged, kind_of};
use super::pieces::Pieces;
use super::splitters::{self, Splitter};
use super::{EMBEDDED_JSON, Inner, gemma4, outline, token_type};
use crate::format::gguf::value::Metadata;

pub(super) fn read(metadata: &Metadata) -> Result<Inner, String> {
    if let Some(text) = metadata.text(EMBEDDED_JSON)? {
        return outline::parse(text.as_bytes()).map(Inner::library).map_err(damaged);
    }
    match metadata.text("tokenizer.ggml.model")? {
        Some("gpt2") => byte_level(metadata).map(Inner::library),
        Some(gemma4::KIND) => gemma_4(metadata).map(Inner::library),
        Some("llama") => Pieces::read(metadata).map(|pieces| Inner::Pieces(pieces.into())),
        None | Some("none" | "no_vocab") => Err("the file has no tokenizer".into()),
        Some(other) => Err(format!(
            "the tokenizer is of kind {other:.60?}, and only \"gpt2\", \"gemma4\" and \"llama\" are implemented"
        )),
    }
}

fn byte_level(metadata: &Metadata) -> Result<Tokenizer, String> {
    let tokens = metadata.need("tokenizer.ggml.tokens", Metadata::strings)?;
    let splitter = splitter(metadata, &tokens)?;
    let tokenizer = byte_level_of(model(metadata, &tokens)?, &splitter)?;
    with_special_tokens(tokenizer, metadata, &tokens, splitter.adds_bos)
}

fn gemma_4(metadata: &Metadata) -> Result<Tokenizer, String> {
    let tokens = metadata.need("tokenizer.ggml.tokens", Metadata::strings)?;
    with_special_tokens(gemma4::tokenizer(model(metadata, &tokens)?)?, metadata, &tokens, true)
}

fn model(metadata: &Metadata, tokens: &[&str]) -> Result<BpeBuilder, String> {
    let vocab: Vocab = tokens.iter().map(|&token| token.to_owned()).zip(0..).collect();
    model_of(vocab, metadata.need("tokenizer.ggml.merges", Metadata::strings)?.into_iter())
}

fn with_special_tokens(
    mut tokenizer: Tokenizer,
    metadata: &Metadata,
    tokens: &[&str],
    adds_bos: bool,
) -> Result<Tokenizer, String> {
    tokenizer.with_post_processor(Some(Framing::read(metadata, adds_bos)?.processor()?));

    let types = metadata.numbers("tokenizer.ggml.token_type")?.into_iter().flatten();
    let types = types.chain(std::iter::repeat(token_type::NORMAL.into()));
    let added = tokens.iter().zip(types).filter_map(|(&token, kind)| match kind_of(token, kind) {
        token_type::CONTROL | token_type::UNKNOWN => Some(AddedToken::from(token, true)),
        token_type::USER_DEFINED => Some(AddedToken::from(token, false).normalized(false)),
        _ => None,
    });
    tokenizer.add_tokens(added).map_err(damaged)?;
    Ok(tokenizer)
}

/// Each merge is two tokens with a space between them.
pub(super) fn model_of<'a>(
    vocab: Vocab,
    merges: impl Iterator<Item = &'a str>,
) -> Result<BpeBuilder, String> {
    let longest = vocab.keys().map(String::len).max().unwrap_or(0);
    let merges = merges.map(|merge| match merge.split_once(' ') {
        // The library looks a merge's result up, but trusts that it is no longer than that.
        Some((left, right)) if left.len() + right.len() <= longest => {
            Ok((left.to_owned(), right.to_owned()))
        }
        _ => Err(damaged(format!("the merge {merge:.60?} makes no token"))),
    });
    let merges = merges.collect::<Result<_, _>>()?;
    Ok(BPE::builder().vocab_and_merges(vocab, merges))
}

pub(super) fn byte_level_of(model: BpeBuilder, splitter: &Splitter) -> Result<Tokenizer, String> {
    let model = model.ignore_merges(splitter.ignore_merges);
    let mut tokenizer = Tokenizer::new(model.build().map_err(damaged)?);

    let steps = json!({"type": "Sequence", "pretokenizers": splitter.steps});
    let steps: PreTokenizerWrapper = serde_json::from_value(steps).map_err(damaged)?;
    tokenizer.with_pre_tokenizer(Some(steps)).with_decoder(Some(ByteLevel::default()));
    tokenizer.with_normalizer(splitter.composes.then_some(NFC)).map_err(damaged)?;
    Ok(tokenizer)
}

pub(super) fn splitter(metadata: &Metadata, tokens: &[&str]) -> Result<Splitter, String> {
    let name = match metadata.text("tokenizer.ggml.pre")? {
        None | Some("" | "default") => splitters::recognised(architecture(metadata)?, tokens)
            .ok_or(
                "the file does not name its pre-tokenizer, and a guess would give wrong tokens",
            )?,
        Some(name) => name,
    };
    splitters::named(name).ok_or_else(|| {
        format!(
            "the pre-tokenizer {name:.60?} is not implemented, and a guess would give wrong tokens"
        )
    })
}
