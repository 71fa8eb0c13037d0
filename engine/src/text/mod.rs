//! Text in and out: tokenizers, chat templates, constraints on an answer, and the reading of its parts.

// Each module uses only those above it.
pub(crate) mod tokenizer;
pub(crate) mod tools;

pub(crate) mod markers;

pub(crate) mod chat;
pub(crate) mod constraint;

pub(crate) mod response;

mod tool_use;

pub(crate) mod chat_format;

use std::path::Path;

use tokscope_base::Result;

use crate::format::gguf::value::{Metadata, Value};
use chat::ChatTemplate;
use tokenizer::export::{self, SpecialTokens};

/// Writes a checkpoint's tokenizer and chat template as GGUF metadata. Returns a warning if
/// llama.cpp will not tokenize with the result as the original does.
pub(crate) fn write_gguf(
    folder: &Path,
    vocab_size: usize,
    metadata: &mut Metadata,
) -> Result<Option<String>> {
    export::write(folder, vocab_size, metadata, |tokenizer, metadata| {
        let template = ChatTemplate::of_folder(folder)?;
        let id_of = |variable: &str| tokenizer.id_of(template.special_token(variable)?);
        let special = SpecialTokens::write(tokenizer, folder, vocab_size, metadata, id_of)?;
        if !template.is_built_in() {
            let source = template.standing_alone(&special.variables);
            metadata.set("tokenizer.chat_template", Value::string(&source));
        }
        template.write_extras(&special.variables, metadata);
        Ok(special)
    })
}
