//! The GGUF keys that both kinds of tokenizer read alike.

use tokenizers::processors::template::{SpecialToken, TemplateProcessing};

use super::special_ids::special_id;
use super::stop_tokens;
use super::token_type;
use crate::format::gguf::value::Metadata;

pub(super) fn damaged(cause: impl std::fmt::Display) -> String {
    format!("the tokenizer is damaged ({cause})")
}

/// The tokens that a tokenizer puts around every text.
#[derive(Clone, Copy)]
pub(super) struct Framing {
    pub first: Option<u32>,
    pub last: Option<u32>,
}

impl Framing {
    pub fn read(metadata: &Metadata, adds_bos: bool) -> Result<Self, String> {
        let added = |end: &str, default: bool| {
            if !metadata.flag(&format!("tokenizer.ggml.add_{end}_token"))?.unwrap_or(default) {
                return Ok(None);
            }
            let id = |metadata: &Metadata, _: &str| special_id(metadata, end);
            metadata.need(&format!("tokenizer.ggml.{end}_token_id"), id).map(|id| Some(id as u32))
        };
        Ok(Self { first: added("bos", adds_bos)?, last: added("eos", false)? })
    }

    pub fn processor(self) -> Result<TemplateProcessing, String> {
        let template = [self.first.map(|_| "bos"), Some("$A"), self.last.map(|_| "eos")];
        let specials = [("bos", self.first), ("eos", self.last)].into_iter();
        let specials: Vec<_> =
            specials.filter_map(|(end, id)| Some(SpecialToken::from((end, id?)))).collect();
        let mut builder = TemplateProcessing::builder();
        builder.try_single(template.into_iter().flatten().collect::<Vec<_>>()).map_err(damaged)?;
        builder.special_tokens(specials).build().map_err(damaged)
    }
}

/// A token's type. As in llama.cpp, one that ends a turn is special even if the file says not.
pub(super) fn kind_of(text: &str, declared: f64) -> i32 {
    match declared as i32 {
        token_type::NORMAL if stop_tokens::NAMES.contains(&text) => token_type::CONTROL,
        declared => declared,
    }
}

pub(super) fn architecture(metadata: &Metadata) -> Result<&str, String> {
    Ok(metadata.text("general.architecture")?.unwrap_or_default())
}
