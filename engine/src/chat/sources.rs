//! Finds a model's chat template and special tokens.

use std::path::Path;

use serde::Deserialize;
use serde_json::Map;

use super::{ChatTemplate, Source, built_in};
use crate::bytes::Bytes;
use crate::error::{Error, InFile, Result};
use crate::files::describe_unexpected;
use crate::files::gguf::reader::metadata_of;
use crate::files::gguf::value::Metadata;
use crate::files::json;

/// The longest real templates have about 20 KB.
const LONGEST_TEMPLATE: usize = 256 << 10;
/// Each variable, and its word in GGUF.
const TOKENS: [(&str, &str); 4] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
];

#[derive(Default, Deserialize)]
struct Settings {
    chat_template: Option<Templates>,
    bos_token: Option<Token>,
    eos_token: Option<Token>,
    unk_token: Option<Token>,
    pad_token: Option<Token>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template, or a list of named ones")]
enum Templates {
    One(String),
    Named(Vec<Named>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token's text, or an object with it as `content`")]
enum Token {
    Plain(String),
    Described { content: String },
}

impl Settings {
    fn read(path: &Path) -> Result<Self> {
        if path.exists() { json::read(path, json::LIST_BYTES) } else { Ok(Self::default()) }
    }

    fn source(self, path: &Path) -> Result<Option<Source>> {
        let text = match self.chat_template {
            Some(Templates::One(text)) => Some(text),
            Some(Templates::Named(all)) => {
                all.into_iter().find(|it| it.name == "default").map(|it| it.template)
            }
            None => None,
        };
        text.map(|text| checked(&text, path)).transpose()
    }
}

fn checked(text: &str, path: &Path) -> Result<Source> {
    if text.len() > LONGEST_TEMPLATE {
        let problem = format!(
            "found a chat template of {} bytes, expected at most {LONGEST_TEMPLATE}",
            text.len()
        );
        return Err(Error::file(path, problem));
    }
    // Jinja reads every kind of line end as a newline.
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    Ok(Source::File(text, path.to_owned()))
}

fn jinja_file(path: &Path) -> Result<Source> {
    let bytes = Bytes::map(path)?;
    let text = str::from_utf8(&bytes)
        .map_err(|_| Error::file(path, "found text that is not UTF-8; save it as UTF-8"))?;
    match text.contains("{{") || text.contains("{%") {
        true => checked(text, path),
        false => Err(Error::file(path, describe_unexpected(&bytes, "a Jinja template"))),
    }
}

/// In the order in which transformers prefers them.
fn in_folder(folder: &Path) -> Result<Option<Source>> {
    let own_file = folder.join("chat_template.jinja");
    if own_file.exists() {
        return jinja_file(&own_file).map(Some);
    }
    let paths = ["tokenizer_config.json", "chat_template.json"].map(|name| folder.join(name));
    paths
        .iter()
        .find_map(|path| Settings::read(path).and_then(|it| it.source(path)).transpose())
        .transpose()
}

pub(super) fn named_file(path: &Path) -> Result<Source> {
    let found = match path.extension() {
        _ if !path.exists() => None,
        _ if path.is_dir() => in_folder(path)?,
        Some(extension) if extension == "json" => Settings::read(path)?.source(path)?,
        _ => Some(jinja_file(path)?),
    };
    let problem =
        format!("found no chat template; expected a file that holds one, or {}", built_in::NAMES);
    found.ok_or_else(|| Error::file(path, problem))
}

impl ChatTemplate {
    /// That of a GGUF file, of a Hugging Face folder or of the folder that a file is in, or else
    /// the built-in one called `default`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() {
            return Self::of_folder(path);
        }
        match metadata_of(path)? {
            Some(metadata) => Self::from_gguf(&metadata, path),
            None => Self::of_folder(path.parent().unwrap_or(path)),
        }
    }

    pub(crate) fn of_folder(folder: &Path) -> Result<Self> {
        let mut variables = Map::new();
        for name in ["special_tokens_map.json", "tokenizer_config.json"] {
            let Settings { bos_token, eos_token, unk_token, pad_token, .. } =
                Settings::read(&folder.join(name))?;
            for ((name, _), token) in
                TOKENS.into_iter().zip([bos_token, eos_token, unk_token, pad_token])
            {
                if let Some(Token::Plain(text) | Token::Described { content: text }) = token {
                    variables.insert(name.into(), text.into());
                }
            }
        }
        Ok(Self {
            source: in_folder(folder)?.unwrap_or(Source::BuiltIn(&built_in::DEFAULT)),
            variables,
        })
    }

    pub(crate) fn from_gguf(metadata: &Metadata, path: &Path) -> Result<Self> {
        let tokens = metadata.strings("tokenizer.ggml.tokens").in_file(path)?.unwrap_or_default();
        let mut variables = Map::new();
        for (name, word) in TOKENS {
            let id = metadata.count(&format!("tokenizer.ggml.{word}_token_id")).in_file(path)?;
            variables
                .extend(id.and_then(|id| tokens.get(id)).map(|&text| (name.into(), text.into())));
        }
        let source = match metadata.text("tokenizer.chat_template").in_file(path)? {
            Some(text) => checked(text, path)?,
            None => Source::BuiltIn(&built_in::DEFAULT),
        };
        Ok(Self { source, variables })
    }
}
