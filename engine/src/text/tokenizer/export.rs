//! Writes a Hugging Face folder's tokenizer as GGUF metadata.

use std::path::Path;

use serde_json::Value as Json;
use tokenizers::Tokenizer as Library;
use tokscope_base::error::{Error, InFile, Result};

use super::keys::architecture;
use super::pieces::{SPACE, byte_of};
use super::splitters::{self, Splitter};
use super::{EMBEDDED_JSON, FILE_NAME, Inner, Tokenizer, gemma4, token_type};
use crate::format::gguf::value::{Metadata, Value};
use crate::format::json::Fields;

const KIND: &str = "tokenizer.ggml.model";

/// Returns a warning if llama.cpp will not tokenize with the result as the original does.
/// `write_special` is called if there is a tokenizer.
pub(crate) fn write(
    folder: &Path,
    vocab_size: usize,
    metadata: &mut Metadata,
    write_special: impl FnOnce(&Tokenizer, &mut Metadata) -> Result<SpecialTokens>,
) -> Result<Option<String>> {
    metadata.set(KIND, Value::string("none"));
    let Some(path) = super::folder::vocabulary_file(folder) else {
        let path = folder.join(FILE_NAME);
        return Ok(Some(format!("{} is missing, so the file has no tokenizer", path.display())));
    };
    let tokenizer = match Tokenizer::open(&path) {
        // Several formats that are not implemented go by the older files' names.
        Err(error) if !path.ends_with(FILE_NAME) => {
            return Ok(Some(format!("the file has no tokenizer: {error}")));
        }
        opened => opened?,
    };
    let Inner::Library(library) = &tokenizer.0 else {
        return Err(Error::file(&path, "found a GGUF file under this name; download it again"));
    };
    // Serializing again gives one spelling of what files spell in several ways.
    let canonical =
        serde_json::to_value(&**library).map_err(|cause| Error::file(&path, cause.to_string()))?;
    let model = &canonical["model"];
    let tokens = write_vocabulary(library, &canonical, vocab_size, metadata).in_file(&path)?;
    let is_framed = write_special(&tokenizer, metadata)?.is_framed;
    let merges = model["merges"].as_array().into_iter().flatten();
    let merges = merges.map(|pair| [0, 1].map(|part| pair[part].as_str().unwrap_or_default()));

    let has_pieces = model["type"] == "BPE" && model["byte_fallback"] == true;
    let outcome = if let Some(splitter) = splitter_of(&canonical) {
        metadata.set(KIND, Value::string("gpt2"));
        metadata.set("tokenizer.ggml.pre", Value::string(splitter.names[0]));
        write_merges(merges, metadata);
        if is_framed && is_just_like(&canonical, &splitter) {
            return Ok(None);
        }
        "may cut some texts differently"
    } else if has_pieces && gemma4::is_its_vocabulary(library) {
        metadata.set(KIND, Value::string(gemma4::KIND));
        metadata.set("tokenizer.ggml.add_space_prefix", Value::bool(false));
        write_merges(merges, metadata);
        if is_framed && agree(&tokenizer, metadata, &tokens) {
            return Ok(tokenizer.first_token().is_none().then(|| {
                format!(
                    "{} puts no token before a text, but llama.cpp always does for Gemma 4; chats are alike",
                    path.display()
                )
            }));
        }
        "cuts some texts differently"
    } else if has_pieces {
        write_pieces(library, merges, vocab_size, metadata);
        if architecture(metadata) == Ok("phi3") {
            // Only by this name does llama.cpp know that the markers take the space after them.
            metadata.0.entry("general.name".into()).or_insert(Value::string("Phi-3"));
        }
        if is_framed && agree(&tokenizer, metadata, &tokens) {
            return Ok(None);
        }
        "cuts some texts differently"
    } else {
        "cannot read it"
    };
    metadata.set(EMBEDDED_JSON, Value::string(&canonical.to_string()));
    Ok(Some(format!(
        "{} has no exact equivalent in GGUF, so it is embedded as it is; llama.cpp {outcome}",
        path.display()
    )))
}

/// The family that cuts words as this tokenizer does.
fn splitter_of(tokenizer: &Json) -> Option<Splitter> {
    let model = &tokenizer["model"];
    let first = &tokenizer["pre_tokenizer"];
    let mut steps =
        first["pretokenizers"].as_array().cloned().unwrap_or_else(|| vec![first.clone()]);
    steps.iter_mut().for_each(splitters::respell);
    let fitting =
        splitters::known().into_iter().filter(|it| model["type"] == "BPE" && it.steps == steps);
    let composes = tokenizer["normalizer"]["type"] == "NFC";
    fitting.max_by_key(|it| (model["ignore_merges"] == it.ignore_merges, composes == it.composes))
}

fn is_just_like(tokenizer: &Json, splitter: &Splitter) -> bool {
    let model = &tokenizer["model"];
    let normalizer = &tokenizer["normalizer"];
    let lacks = |object: &Json, keys: &[&str]| {
        keys.iter()
            .map(|key| &object[key])
            .all(|value| value.is_null() || value == "" || value == false)
    };
    let is_unchanged =
        normalizer.is_null() || normalizer["normalizers"].as_array().is_some_and(Vec::is_empty);
    let mut added = tokenizer["added_tokens"].as_array().into_iter().flatten();
    (if splitter.composes { normalizer["type"] == "NFC" } else { is_unchanged })
        && model["ignore_merges"] == splitter.ignore_merges
        && tokenizer["decoder"]["type"] == "ByteLevel"
        && lacks(
            model,
            &["continuing_subword_prefix", "end_of_word_suffix", "dropout", "byte_fallback"],
        )
        && added.all(|token| lacks(token, &["lstrip", "rstrip", "single_word"]))
}

fn write_merges<'a>(merges: impl Iterator<Item = [&'a str; 2]>, metadata: &mut Metadata) {
    let merges: Vec<_> = merges.map(|pair| pair.join(" ")).collect();
    metadata.set("tokenizer.ggml.merges", Value::strings(&merges));
}

/// An earlier merge is a higher score.
fn write_pieces<'a>(
    library: &Library,
    merges: impl Iterator<Item = [&'a str; 2]>,
    vocab_size: usize,
    metadata: &mut Metadata,
) {
    let mut scores = vec![-1e9; vocab_size];
    for (rank, pair) in merges.enumerate() {
        if let Some(score) =
            library.token_to_id(&pair.concat()).and_then(|id| scores.get_mut(id as usize))
        {
            *score = f32::max(*score, -(rank as f32));
        }
    }
    let adds_space =
        library.encode("a", false).is_ok_and(|it| it.get_tokens().concat().starts_with(SPACE));
    metadata.set(KIND, Value::string("llama"));
    metadata.set("tokenizer.ggml.scores", Value::f32s(&scores));
    metadata.set("tokenizer.ggml.add_space_prefix", Value::bool(adds_space));
}

/// Merges and scores cannot be compared as they stand, so both read the texts where they could part.
fn agree(original: &Tokenizer, metadata: &Metadata, tokens: &[(String, i32)]) -> bool {
    let Ok(converted) = Tokenizer::from_gguf(metadata) else { return false };
    let runs = (1..70)
        .flat_map(|len| [" ", "\n", "\t", "-", "0"].map(|it| format!("{0}a{0}", it.repeat(len))));
    let (markers, words): (Vec<_>, Vec<_>) =
        tokens.iter().partition(|(_, kind)| *kind != token_type::NORMAL);
    let marked = markers
        .iter()
        .take(1000)
        .map(|(marker, _)| format!("{marker}a {marker} \n{marker}{marker}é\u{301}\u{1f98a}"));
    let sentences = words.chunks(7).step_by(words.len() / 14_000 + 1);
    let sentences =
        sentences.map(|words| words.iter().map(|(word, _)| word.replace(SPACE, " ")).collect());
    runs.chain(marked)
        .chain(sentences)
        .all(|text| original.encode(&text).ok() == converted.encode(&text).ok())
}

/// Returns each token with its type.
fn write_vocabulary(
    library: &Library,
    canonical: &Json,
    vocab_size: usize,
    metadata: &mut Metadata,
) -> std::result::Result<Vec<(String, i32)>, String> {
    let mut tokens: Vec<_> =
        (0..vocab_size).map(|id| (format!("[PAD{id}]"), token_type::UNUSED)).collect();
    let added = library.get_added_tokens_decoder();
    let model = &canonical["model"];
    let shown: &[_] = if gemma4::is_its_vocabulary(library) { &gemma4::SHOWN } else { &[] };
    for (token, id) in library.get_vocab(true) {
        let kind = match added.get(&id) {
            _ if model["byte_fallback"] == true && model["unk_token"] == token => {
                token_type::UNKNOWN
            }
            Some(added) if added.special && !shown.contains(&token.as_str()) => token_type::CONTROL,
            Some(_) => token_type::USER_DEFINED,
            None if model["byte_fallback"] == true && byte_of(&token).is_some() => token_type::BYTE,
            None => token_type::NORMAL,
        };
        if let Some(place) = tokens.get_mut(id as usize) {
            *place = (token, kind);
        } else if kind == token_type::NORMAL {
            return Err(format!(
                "found token id {id}, but the model has {vocab_size} tokens; use the model's own tokenizer"
            ));
        }
    }
    let (texts, kinds): (Vec<_>, Vec<_>) = tokens.iter().cloned().unzip();
    metadata.set("tokenizer.ggml.tokens", Value::strings(&texts));
    metadata.set("tokenizer.ggml.token_type", Value::i32s(&kinds));
    Ok(tokens)
}

/// What the special tokens in a file can say.
pub(crate) struct SpecialTokens {
    /// The variables of a chat template that they stand for.
    pub variables: Vec<&'static str>,
    /// False if GGUF cannot say what is put around a text.
    is_framed: bool,
}

impl SpecialTokens {
    /// `named` gives the token that a variable of the chat template holds.
    pub fn write(
        tokenizer: &Tokenizer,
        folder: &Path,
        vocab_size: usize,
        metadata: &mut Metadata,
        named: impl Fn(&str) -> Option<u32>,
    ) -> Result<Self> {
        let framed = tokenizer.encode("a")?;
        let plain = tokenizer.encode_plain("a")?;
        let first = tokenizer.first_token();
        let extra = framed.len().saturating_sub(plain.len() + first.iter().len());
        let last = framed.last().copied().filter(|_| extra > 0);
        let path = folder.join("config.json");
        let declared = Fields::read_optional(&path)?.token_ids("bos_token_id").in_file(&path)?;
        let mut variables = Vec::new();
        for (key, variable, id) in [
            ("bos", "bos_token", first.or(named("bos_token")).or(declared.first().copied())),
            ("eos", "eos_token", last.or(named("eos_token"))),
            ("unknown", "unk_token", named("unk_token")),
            ("padding", "pad_token", named("pad_token")),
        ] {
            if let Some(id) = id.filter(|&id| (id as usize) < vocab_size) {
                metadata.set(&format!("tokenizer.ggml.{key}_token_id"), Value::u32(id as usize));
                variables.extend((named(variable) == Some(id)).then_some(variable));
            }
        }
        metadata.set("tokenizer.ggml.add_bos_token", Value::bool(first.is_some()));
        metadata.set("tokenizer.ggml.add_eos_token", Value::bool(last.is_some()));
        let is_framed = extra <= 1 && framed[first.iter().len()..].starts_with(&plain);
        Ok(Self { variables, is_framed })
    }
}
