//! Builds a tokenizer from GGUF metadata.

use serde_json::json;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, PreTokenizerWrapper, Tokenizer};

use super::splitters::{self, Splitter};
use super::{EMBEDDED_JSON, token_type};
use crate::files::gguf::value::Metadata;

pub(super) fn read(metadata: &Metadata) -> Result<Tokenizer, String> {
    if let Some(text) = metadata.text(EMBEDDED_JSON)? {
        return text.parse().map_err(damaged);
    }
    match metadata.text("tokenizer.ggml.model")? {
        Some("gpt2") => byte_level(metadata),
        None | Some("none" | "no_vocab") => Err("the file has no tokenizer".into()),
        Some(other) => {
            Err(format!("the tokenizer is of kind {other:?}, and only \"gpt2\" is implemented"))
        }
    }
}

fn damaged(cause: impl std::fmt::Display) -> String {
    format!("the tokenizer is damaged ({cause})")
}

fn byte_level(metadata: &Metadata) -> Result<Tokenizer, String> {
    let splitter = splitter(metadata)?;
    let tokens = metadata.need("tokenizer.ggml.tokens", Metadata::strings)?;
    let vocab: Vocab = tokens.iter().map(|&token| token.to_owned()).zip(0..).collect();
    let merges = metadata.strings("tokenizer.ggml.merges")?.unwrap_or_default();
    let merges = merges.into_iter().map(|merge| match merge.split_once(' ') {
        // The library trusts that a merge's result is no longer than the longest token.
        Some((left, right)) if vocab.contains_key(&[left, right].concat()) => {
            Ok((left.to_owned(), right.to_owned()))
        }
        _ => Err(damaged(format!("the merge {merge:?} makes no token"))),
    });
    let merges = merges.collect::<Result<_, _>>()?;
    let model =
        BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(splitter.ignore_merges);
    let mut tokenizer = Tokenizer::new(model.build().map_err(damaged)?);

    let steps = json!({"type": "Sequence", "pretokenizers": splitter.steps});
    let steps: PreTokenizerWrapper = serde_json::from_value(steps).map_err(damaged)?;
    tokenizer.with_pre_tokenizer(Some(steps)).with_decoder(Some(ByteLevel::default()));
    tokenizer.with_post_processor(Some(framing(metadata, splitter.adds_bos)?));

    let types = metadata.numbers("tokenizer.ggml.token_type")?.unwrap_or_default();
    let added = tokens.iter().zip(types).filter_map(|(&token, kind)| match kind as i32 {
        token_type::CONTROL => Some(AddedToken::from(token, true)),
        token_type::USER_DEFINED => Some(AddedToken::from(token, false).normalized(false)),
        _ => None,
    });
    tokenizer.add_tokens(added).map_err(damaged)?;
    Ok(tokenizer)
}

fn splitter(metadata: &Metadata) -> Result<Splitter, String> {
    let name =
        metadata.text("tokenizer.ggml.pre")?.ok_or("the file does not name its pre-tokenizer")?;
    let found = splitters::known().into_iter().find(|splitter| splitter.names.contains(&name));
    found.ok_or_else(|| {
        format!(
            "the pre-tokenizer {name:?} is not implemented, and a guess would give wrong tokens"
        )
    })
}

/// Adds the beginning and end tokens that the file asks for.
fn framing(metadata: &Metadata, adds_bos: bool) -> Result<TemplateProcessing, String> {
    let mut specials = Vec::new();
    let mut piece = |end: &'static str, default: bool| -> Result<Option<&str>, String> {
        if !metadata.flag(&format!("tokenizer.ggml.add_{end}_token"))?.unwrap_or(default) {
            return Ok(None);
        }
        let id = metadata.need(&format!("tokenizer.ggml.{end}_token_id"), Metadata::count)?;
        specials.push(SpecialToken::from((end, id as u32)));
        Ok(Some(end))
    };
    let template: Vec<_> =
        [piece("bos", adds_bos)?, Some("$A"), piece("eos", false)?].into_iter().flatten().collect();
    TemplateProcessing::builder()
        .try_single(template)
        .map_err(damaged)?
        .special_tokens(specials)
        .build()
        .map_err(damaged)
}
