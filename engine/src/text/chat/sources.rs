//! Finds a model's chat template and special tokens.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};
use tokscope_base::error::{Error, InFile, Result};

use super::{ChatTemplate, Extras, Source, built_in};
use crate::format::gguf::reader::metadata_of;
use crate::format::gguf::value::{self, Metadata};
use crate::format::json;
use crate::format::sniff::describe as describe_unexpected;
use crate::text::tokenizer::settings::Settings;
use crate::text::tokenizer::special_ids::special_id;

/// The longest real templates have about 20 KB.
const LONGEST_TEMPLATE: usize = 256 << 10;
const TOOL_KEY: &str = "tokenizer.chat_template.tool_use";
/// GGUF has no keys of its own for these two.
const RESPONSE_KEY: &str = "tokenizer.huggingface.response_template";
const ESCAPE_KEY: &str = "tokenizer.huggingface.sanitize_control_tokens";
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
    response_template: Option<Value>,
    #[serde(default)]
    sanitize_control_tokens: Value,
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
        json::read_optional(path, json::LIST_BYTES)
    }

    fn source(self, name: &str, path: &Path) -> Result<Option<Source>> {
        let text = match self.chat_template {
            Some(Templates::One(text)) => Some(text).filter(|_| name == "default"),
            Some(Templates::Named(all)) => {
                all.into_iter().find(|it| it.name == name).map(|it| it.template)
            }
            Some(Templates::Keyed(mut all)) => all.remove(name),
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
        .find_map(|path| Config::read(path).and_then(|it| it.source("default", path)).transpose())
        .transpose()
}

impl Extras {
    fn of_folder(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer_config.json");
        let mut config = Config::read(&path)?;
        let own_file = folder.join("additional_chat_templates/tool_use.jinja");
        Ok(Self {
            response: config.response_template.take().map(|json| (json, path.clone())),
            escapes_special_tokens: config.sanitize_control_tokens == true,
            tool_source: match own_file.is_file() {
                true => Some(jinja_file(&own_file)?),
                false => config.source("tool_use", &path)?,
            },
        })
    }

    fn from_gguf(metadata: &Metadata, path: &Path) -> Result<Self> {
        let text = |key| metadata.text(key).in_file(path);
        let response = text(RESPONSE_KEY)?.map(serde_json::from_str).transpose();
        let response = response.map_err(|cause| format!("{RESPONSE_KEY} is not JSON: {cause}"));
        Ok(Self {
            tool_source: text(TOOL_KEY)?.map(|text| checked(text, path)).transpose()?,
            response: response.in_file(path)?.map(|json| (json, path.to_owned())),
            escapes_special_tokens: metadata.flag(ESCAPE_KEY).in_file(path)? == Some(true),
        })
    }
}

pub(super) fn named_file(path: &Path) -> Result<Source> {
    let found = match path.extension() {
        _ if !path.exists() => None,
        _ if path.is_dir() => in_folder(path)?,
        Some(extension) if extension == "json" => Config::read(path)?.source("default", path)?,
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
            extras: Extras::of_folder(folder)?,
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

    pub(crate) fn write_extras(&self, stored: &[&str], metadata: &mut Metadata) {
        if self.extras.tool_source.is_some() {
            metadata.set(TOOL_KEY, value::Value::string(&self.for_tools().standing_alone(stored)));
        }
        if let Some((json, _)) = &self.extras.response {
            metadata.set(RESPONSE_KEY, value::Value::string(&json.to_string()));
        }
        if self.extras.escapes_special_tokens {
            metadata.set(ESCAPE_KEY, value::Value::bool(true));
        }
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
        Ok(Self { source, variables, extras: Extras::from_gguf(metadata, path)? })
    }
}
