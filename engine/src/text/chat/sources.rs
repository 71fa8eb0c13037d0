//! Finds a model's chat template and special tokens.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde_json::Map;
use tokscope_base::error::{Error, InFile, Result};

use super::{ChatTemplate, Source, built_in};
use crate::format::gguf::reader::metadata_of;
use crate::format::gguf::value::Metadata;
use crate::format::json;
use crate::format::sniff::describe as describe_unexpected;
use crate::text::tokenizer::settings::Settings;
use crate::text::tokenizer::special_ids::special_id;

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
struct Config {
    chat_template: Option<Templates>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template, or a list of named ones")]
enum Templates {
    One(String),
    Named(Vec<Named>),
    Keyed(BTreeMap<String, String>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

impl Config {
    fn read(path: &Path) -> Result<Self> {
        if path.exists() { json::read(path, json::LIST_BYTES) } else { Ok(Self::default()) }
    }

    fn source(self, path: &Path) -> Result<Option<Source>> {
        let text = match self.chat_template {
            Some(Templates::One(text)) => Some(text),
            Some(Templates::Named(all)) => {
                all.into_iter().find(|it| it.name == "default").map(|it| it.template)
            }
            Some(Templates::Keyed(mut all)) => all.remove("default"),
            None => None,
        };
        text.map(|text| checked(&text, path)).transpose()
    }
}

fn checked(text: &str, path: &Path) -> Result<Source> {
    check_size(text.len(), path)?;
    // Jinja reads every kind of line end as a newline.
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    Ok(Source::File(text, path.to_owned()))
}

fn check_size(bytes: usize, path: &Path) -> Result<()> {
    if bytes > LONGEST_TEMPLATE {
        let problem = format!(
            "found a chat template of over {LONGEST_TEMPLATE} bytes; is it the right file?"
        );
        return Err(Error::file(path, problem));
    }
    Ok(())
}

/// A pipe will do.
fn jinja_file(path: &Path) -> Result<Source> {
    let mut bytes = Vec::new();
    let file = File::open(path).in_file(path)?;
    file.take(LONGEST_TEMPLATE as u64 + 1).read_to_end(&mut bytes).in_file(path)?;
    check_size(bytes.len(), path)?;
    let text = str::from_utf8(&bytes)
        .map_err(|_| Error::file(path, "found text that is not UTF-8; save it as UTF-8"))?;
    match text.contains("{{") || text.contains("{%") {
        true => checked(text, path),
        false => Err(Error::file(path, describe_unexpected(&bytes, "a Jinja template"))),
    }
}

/// In the order in which transformers prefers them.
fn in_folder(folder: &Path) -> Result<Option<Source>> {
    let own_files = ["additional_chat_templates/default.jinja", "chat_template.jinja"];
    if let Some(file) = own_files.map(|name| folder.join(name)).iter().find(|it| it.is_file()) {
        return jinja_file(file).map(Some);
    }
    let paths = ["tokenizer_config.json", "chat_template.json"].map(|name| folder.join(name));
    paths
        .iter()
        .find_map(|path| Config::read(path).and_then(|it| it.source(path)).transpose())
        .transpose()
}

pub(super) fn named_file(path: &Path) -> Result<Source> {
    let found = match path.extension() {
        _ if !path.exists() => None,
        _ if path.is_dir() => in_folder(path)?,
        Some(extension) if extension == "json" => Config::read(path)?.source(path)?,
        _ => Some(jinja_file(path)?),
    };
    let problem =
        format!("found no chat template; expected a file that holds one, or {}", built_in::NAMES);
    found.ok_or_else(|| Error::file(path, problem))
}

impl ChatTemplate {
    /// The template of a GGUF file, of a Hugging Face folder or of the folder that a file is in, or else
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
        let settings = Settings::read(folder)?;
        let variables = settings.roles().map(|(role, text)| (role.into(), text.into())).collect();
        Ok(Self {
            source: in_folder(folder)?.unwrap_or(Source::BuiltIn(&built_in::DEFAULT)),
            variables,
        })
    }

    /// The source for a GGUF file, which gives a template only the `stored` variables rightly. It
    /// sets any other that it uses itself.
    pub(crate) fn standing_alone(&self, stored: &[&str]) -> String {
        let mut variables = self.variables.clone();
        // A reader would take these from the model's settings.
        for name in ["bos_token", "eos_token"] {
            variables.entry(name).or_insert("".into());
        }
        let is_needed = |name: &str| {
            name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
                && self.source().contains(name)
                && !stored.contains(&name)
        };
        let needed = variables.iter().filter(|(name, _)| is_needed(name));
        // Jinja drops the newline after a tag, and would otherwise drop the template's first.
        let settings = needed.map(|(name, value)| format!("{{% set {name} = {value} %}}\n"));
        settings.collect::<String>() + self.source()
    }

    pub(crate) fn from_gguf(metadata: &Metadata, path: &Path) -> Result<Self> {
        let tokens = metadata.strings("tokenizer.ggml.tokens").in_file(path)?.unwrap_or_default();
        let mut variables = Map::new();
        for (name, word) in TOKENS {
            let id = special_id(metadata, word).in_file(path)?;
            variables
                .extend(id.and_then(|id| tokens.get(id)).map(|&text| (name.into(), text.into())));
        }
        let source = match metadata.text("tokenizer.chat_template").in_file(path)? {
            Some(name) if name.starts_with("mistral-v") && !name.contains('{') => {
                Source::Foreign(name.into(), path.to_owned())
            }
            Some(text) if !text.is_empty() => checked(text, path)?,
            _ => Source::BuiltIn(&built_in::DEFAULT),
        };
        Ok(Self { source, variables })
    }
}
