//! Writes a Hugging Face folder's tokenizer as GGUF metadata.

use std::path::Path;

use serde_json::Value as Json;

use super::splitters::{self, Splitter};
use super::{EMBEDDED_JSON, FILE_NAME, Tokenizer, token_type};
use crate::error::{Error, InFile, Result};
use crate::files::gguf::value::{Metadata, Value};
use crate::files::json::Fields;

/// Returns a warning if llama.cpp will not be able to tokenize with the result.
pub(crate) fn write(
    folder: &Path,
    vocab_size: usize,
    metadata: &mut Metadata,
) -> Result<Option<String>> {
    metadata.set("tokenizer.ggml.model", Value::string("none"));
    let path = folder.join(FILE_NAME);
    if !path.exists() {
        return Ok(Some(format!("{} is missing, so the file has no tokenizer", path.display())));
    }
    let tokenizer = Tokenizer::open(&path)?;
    write_chat_template(folder, metadata)?;
    // Serializing again gives one spelling of what files spell in several ways.
    let canonical = serde_json::to_value(&tokenizer.0)
        .map_err(|cause| Error::file(&path, cause.to_string()))?;
    let framing = Framing::of(&tokenizer)?;
    let (Some(splitter), Some(framing)) = (splitter_of(&canonical), framing) else {
        metadata.set(EMBEDDED_JSON, Value::string(&canonical.to_string()));
        return Ok(Some(format!(
            "{} has no equivalent among the GGUF tokenizers that are implemented; it is embedded as it \
             is, which tokscope can read and llama.cpp cannot",
            path.display()
        )));
    };
    metadata.set("tokenizer.ggml.model", Value::string("gpt2"));
    metadata.set("tokenizer.ggml.pre", Value::string(splitter.names[0]));
    write_vocabulary(&tokenizer, vocab_size, metadata).in_file(&path)?;
    let merges = canonical["model"]["merges"].as_array().into_iter().flatten();
    let text = |part: &Json| part.as_str().unwrap_or_default().to_owned();
    let merges: Vec<_> =
        merges.map(|pair| format!("{} {}", text(&pair[0]), text(&pair[1]))).collect();
    metadata.set("tokenizer.ggml.merges", Value::strings(&merges));
    framing.write(folder, vocab_size, metadata)?;
    Ok(None)
}

/// The family whose GGUF form behaves exactly like this tokenizer.
fn splitter_of(tokenizer: &Json) -> Option<Splitter> {
    let model = &tokenizer["model"];
    let unset = |value: &Json| value.is_null() || value == "" || value == false;
    let added = tokenizer["added_tokens"].as_array()?;
    let plain = model["type"] == "BPE"
        && tokenizer["normalizer"].is_null()
        && tokenizer["decoder"]["type"] == "ByteLevel"
        && ["continuing_subword_prefix", "end_of_word_suffix", "dropout", "byte_fallback"]
            .iter()
            .all(|key| unset(&model[key]))
        && added
            .iter()
            .all(|token| ["lstrip", "rstrip", "single_word"].iter().all(|key| unset(&token[key])));
    let first = &tokenizer["pre_tokenizer"];
    let mut steps =
        first["pretokenizers"].as_array().cloned().unwrap_or_else(|| vec![first.clone()]);
    for step in steps.iter_mut().filter(|step| step["type"] == "ByteLevel") {
        // It only affects offsets.
        step["trim_offsets"] = true.into();
    }
    let same = |splitter: &Splitter| {
        splitter.steps == steps && model["ignore_merges"] == splitter.ignore_merges
    };
    splitters::known().into_iter().find(same).filter(|_| plain)
}

fn write_vocabulary(
    tokenizer: &Tokenizer,
    vocab_size: usize,
    metadata: &mut Metadata,
) -> std::result::Result<(), String> {
    let mut tokens: Vec<_> = (0..vocab_size).map(|id| format!("[PAD{id}]")).collect();
    let mut types = vec![token_type::UNUSED; vocab_size];
    let added = tokenizer.0.get_added_tokens_decoder();
    for (token, id) in tokenizer.0.get_vocab(true) {
        let kind = match added.get(&id) {
            Some(added) if added.special => token_type::CONTROL,
            Some(_) => token_type::USER_DEFINED,
            None => token_type::NORMAL,
        };
        if (id as usize) < vocab_size {
            (tokens[id as usize], types[id as usize]) = (token, kind);
        } else if kind == token_type::NORMAL {
            return Err(format!(
                "found token id {id}, but the model has {vocab_size} tokens; use the model's own tokenizer"
            ));
        }
    }
    metadata.set("tokenizer.ggml.tokens", Value::strings(&tokens));
    metadata.set("tokenizer.ggml.token_type", Value::i32s(&types));
    Ok(())
}

/// The tokens that a tokenizer puts around every text.
struct Framing {
    first: Option<u32>,
    last: Option<u32>,
}

impl Framing {
    /// `None` if there are more than GGUF can express.
    fn of(tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let probe =
            tokenizer.0.encode("a", true).map_err(|cause| Error::Argument(cause.to_string()))?;
        let marked: Vec<_> = probe.get_ids().iter().zip(probe.get_sequence_ids()).collect();
        let added = |item: Option<&(&u32, Option<usize>)>| {
            item.filter(|(_, text)| text.is_none()).map(|(id, _)| **id)
        };
        let (first, last) = (added(marked.first()), added(marked[1.min(marked.len())..].last()));
        let count = marked.iter().filter(|(_, text)| text.is_none()).count();
        Ok((count == first.iter().chain(&last).count()).then_some(Self { first, last }))
    }

    fn write(self, folder: &Path, vocab_size: usize, metadata: &mut Metadata) -> Result<()> {
        let path = folder.join("config.json");
        let declared = Fields::read_optional(&path)?.token_ids("bos_token_id").in_file(&path)?;
        let first =
            self.first.or(declared.first().copied()).filter(|&id| (id as usize) < vocab_size);
        for (end, id, added) in
            [("bos", first, self.first.is_some()), ("eos", self.last, self.last.is_some())]
        {
            metadata.set(&format!("tokenizer.ggml.add_{end}_token"), Value::bool(added));
            if let Some(id) = id {
                metadata.set(&format!("tokenizer.ggml.{end}_token_id"), Value::u32(id as usize));
            }
        }
        Ok(())
    }
}

fn write_chat_template(folder: &Path, metadata: &mut Metadata) -> Result<()> {
    let own_file = folder.join("chat_template.jinja");
    let template = if own_file.exists() {
        Some(std::fs::read_to_string(&own_file).in_file(&own_file)?)
    } else {
        let settings = Fields::read_optional(&folder.join("tokenizer_config.json"))?;
        let found = settings.get("chat_template").and_then(|found| match found.as_array() {
            Some(named) => {
                named.iter().find(|entry| entry["name"] == "default")?["template"].as_str()
            }
            None => found.as_str(),
        });
        found.map(str::to_owned)
    };
    if let Some(template) = template {
        metadata
            .set("tokenizer.chat_template", Value::string(template.trim_start_matches('\u{feff}')));
    }
    Ok(())
}
