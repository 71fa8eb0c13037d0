//! Gemma 4's kind of tokenizer in GGUF: SentencePiece's spelling, with merges in place of scores.

use tokenizers::Tokenizer;
use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::sequence::Sequence;
use tokenizers::models::bpe::BpeBuilder;
use tokenizers::normalizers::Replace;

use super::keys::damaged;
use super::pieces::SPACE;

/// The value of `tokenizer.ggml.model`.
pub(super) const KIND: &str = "gemma4";
/// Special tokens that llama.cpp must see in an answer, to find the thoughts and tool calls in it.
pub(super) const SHOWN: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

/// Earlier Gemmas have tokenizers of the same build, which GGUF stores with scores.
pub(super) fn is_its_vocabulary(tokenizer: &Tokenizer) -> bool {
    ["<|turn>", "<turn|>"].iter().all(|marker| tokenizer.token_to_id(marker).is_some())
}

/// Text is not cut into words.
pub(super) fn tokenizer(model: BpeBuilder) -> Result<Tokenizer, String> {
    // Without a token for the unknown, a byte that the vocabulary lacks would be dropped.
    let model = model.byte_fallback(true).unk_token("<unk>".into()).fuse_unk(true);
    let mut tokenizer = Tokenizer::new(model.build().map_err(damaged)?);
    let replace = |old: &str, new: &str| Replace::new(old, new).map_err(damaged);
    let decoders =
        vec![replace(SPACE, " ")?.into(), ByteFallback::new().into(), Fuse::new().into()];
    tokenizer.with_decoder(Some(Sequence::new(decoders)));
    tokenizer.with_normalizer(Some(replace(" ", SPACE)?)).map_err(damaged)?;
    Ok(tokenizer)
}
