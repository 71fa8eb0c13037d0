//! Reads a Hugging Face folder's tokenizer, in whichever form transformers saved it.

use std::path::{Path, PathBuf};

use tokenizers::Tokenizer;
use tokenizers::models::bpe::Vocab;
use tokscope_base::bytes::Bytes;
use tokscope_base::error::{Error, InFile, Result};

use super::import;
use super::keys::Framing;
use super::settings::Settings;
use super::{FILE_NAME, outline, sentencepiece, splitters, tekken};
use crate::format::json::{self, Fields};

const SENTENCEPIECE: &str = "tokenizer.model";
/// It comes with `merges.txt`.
const VOCABULARY: &str = "vocab.json";
/// Each file that may hold the vocabulary, the preferred first.
const FORMS: [&str; 4] = [FILE_NAME, SENTENCEPIECE, tekken::FILE_NAME, VOCABULARY];
/// The largest real files of the two older forms have about 5 MB.
const OLDER_FORM_BYTES: usize = 16 << 20;

/// The file that holds the vocabulary.
pub(super) fn vocabulary_file(folder: &Path) -> Option<PathBuf> {
    let paths = FORMS.map(|name| folder.join(name));
    paths.into_iter().find(|path| path.exists())
}

/// Whether the files beside this one say more about its tokenizer.
pub(super) fn is_part(file: &Path) -> bool {
    FORMS.iter().any(|name| file.ends_with(name))
}

pub(super) fn read(file: &Path) -> Result<Tokenizer> {
    let folder = file.parent().unwrap_or(file);
    let settings = Settings::read(folder)?;
    if file.ends_with(FILE_NAME) || file.ends_with(tekken::FILE_NAME) {
        let parse = if file.ends_with(FILE_NAME) { outline::parse } else { tekken::parse };
        let mut tokenizer = json::read_with(file, json::TOKENIZER_BYTES, parse)?;
        return settings.add_to(&mut tokenizer, folder).map(|()| tokenizer);
    }
    let mut tokenizer = match file.ends_with(SENTENCEPIECE) {
        true => sentencepiece::read(&limited(file)?, &settings).in_file(file)?,
        false => byte_level(file, folder, &settings)?,
    };
    settings.add_to(&mut tokenizer, folder)?;
    // Only these forms leave it to the settings what goes around a text.
    let id = |role| tokenizer.token_to_id(settings.roles().find(|(name, _)| *name == role)?.1);
    let framing = Framing {
        first: id("bos_token").filter(|_| settings.add_bos_token),
        last: id("eos_token").filter(|_| settings.add_eos_token),
    };
    tokenizer.with_post_processor(Some(framing.processor().in_file(file)?));
    Ok(tokenizer)
}

fn limited(file: &Path) -> Result<Bytes> {
    let bytes = Bytes::map(file)?;
    if bytes.len() > OLDER_FORM_BYTES {
        let problem = format!(
            "found {} bytes, expected at most {OLDER_FORM_BYTES}; is it the right file?",
            bytes.len()
        );
        return Err(Error::file(file, problem));
    }
    Ok(bytes)
}

/// The two files do not say how words are cut, so that goes by the tokenizer's or model's class.
fn byte_level(file: &Path, folder: &Path, settings: &Settings) -> Result<Tokenizer> {
    let config_path = folder.join("config.json");
    let config = Fields::read_optional(&config_path)?;
    let model_type = config.text("model_type").in_file(&config_path)?.unwrap_or_default();
    let family = match (settings.class.as_str(), model_type) {
        // Qwen3.5 and Granite name the classes of other families.
        (class, _) if class == "Qwen3_5Tokenizer" || model_type.starts_with("qwen3_5") => "qwen35",
        _ if model_type.starts_with("granite") => {
            let problem = "Granite's versions cut words differently, and this file does not say how; name a tokenizer.json instead";
            return Err(Error::file(file, problem));
        }
        ("Qwen2Tokenizer", _) | (_, "qwen2") | ("", "qwen3" | "qwen3_moe" | "qwen3_next") => {
            "qwen2"
        }
        ("GPTNeoXTokenizer", _) | ("", "mamba" | "mamba2") => "olmo",
        ("GPT2Tokenizer", _) => "gpt-2",
        (class, _) => {
            let problem = format!(
                "the tokenizer's class {class:.60?} is not implemented; name a tokenizer.json instead"
            );
            return Err(Error::file(file, problem));
        }
    };
    let mut splitter = splitters::named(family).expect("these families are known");
    for step in splitter.steps.iter_mut().filter(|step| step["type"] == "ByteLevel") {
        step["add_prefix_space"] = settings.add_prefix_space.unwrap_or(false).into();
    }
    let vocab: Vocab = json::read(file, OLDER_FORM_BYTES)?;
    let path = folder.join("merges.txt");
    let bytes = limited(&path)?;
    let text = str::from_utf8(&bytes)
        .map_err(|_| Error::file(&path, "found text that is not UTF-8; download it again"))?;
    let lines = text.trim_start_matches('\u{feff}').lines();
    let merges = lines.filter(|line| !line.is_empty() && !line.starts_with("#version"));
    import::byte_level_of(import::model_of(vocab, merges).in_file(&path)?, &splitter).in_file(&path)
}
