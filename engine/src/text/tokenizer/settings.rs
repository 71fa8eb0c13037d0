//! What a Hugging Face folder says about its tokenizer outside the vocabulary's own file.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokenizers::AddedToken;
use tokscope_base::{Error, Result};

use crate::format::json;

const FILE_NAME: &str = "tokenizer_config.json";
/// In the order in which transformers adds them. Any other key that ends in `_token` follows.
const USUAL_ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

#[derive(Default)]
pub(crate) struct Settings {
    /// Without the ending `Fast`.
    pub class: String,
    pub add_bos_token: bool,
    pub add_eos_token: bool,
    pub add_prefix_space: Option<bool>,
    /// In SentencePiece, the text after a special token gets a space before it too.
    pub legacy: Option<bool>,
    /// Added tokens, by the ids that they are said to have.
    pub added: BTreeMap<u32, AddedToken>,
    /// Whether they come with flags, which then replace the vocabulary's.
    has_flags: bool,
    /// Special tokens by their roles, such as `eos_token`.
    named: Vec<(String, AddedToken)>,
    /// The special tokens that the class has where the files leave a role out.
    implied: Vec<(&'static str, &'static str)>,
    /// Special tokens without a role.
    extra: Vec<AddedToken>,
    splits_special_tokens: bool,
}

/// `tokenizer_config.json`, or `special_tokens_map.json`.
#[derive(Default, Deserialize)]
struct File {
    tokenizer_class: Option<String>,
    add_bos_token: Option<bool>,
    add_eos_token: Option<bool>,
    add_prefix_space: Option<bool>,
    legacy: Option<bool>,
    split_special_tokens: Option<bool>,
    added_tokens_decoder: Option<BTreeMap<u32, Token>>,
    additional_special_tokens: Option<Tokens>,
    extra_special_tokens: Option<Tokens>,
    #[serde(flatten)]
    others: BTreeMap<String, Other>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token's text, or an object with it as `content`")]
enum Token {
    Plain(String),
    Described {
        content: String,
        #[serde(default)]
        single_word: bool,
        #[serde(default)]
        lstrip: bool,
        #[serde(default)]
        rstrip: bool,
        normalized: Option<bool>,
        special: Option<bool>,
    },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of tokens, or an object of them")]
enum Tokens {
    Listed(Vec<Token>),
    Named(BTreeMap<String, Token>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Other {
    Token(Token),
    Unused(IgnoredAny),
}

impl Token {
    fn added(self, is_special: bool) -> AddedToken {
        match self {
            Self::Plain(content) => AddedToken::from(content, is_special),
            Self::Described { content, single_word, lstrip, rstrip, normalized, special } => {
                let special = is_special || special == Some(true);
                let normalized = normalized.unwrap_or(!special);
                AddedToken { content, single_word, lstrip, rstrip, normalized, special }
            }
        }
    }
}

fn optional<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    json::read_optional(path, json::LIST_BYTES)
}

impl Settings {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut config: File = optional(&folder.join(FILE_NAME))?;
        let class = config.tokenizer_class.take().unwrap_or_default();
        let mut settings = Self {
            class: class.trim_end_matches("Fast").into(),
            add_bos_token: config.add_bos_token == Some(true),
            add_eos_token: config.add_eos_token == Some(true),
            add_prefix_space: config.add_prefix_space,
            legacy: config.legacy,
            splits_special_tokens: config.split_special_tokens == Some(true),
            ..Self::default()
        };
        // Mistral's own form comes with no settings, and names these tokens as Llama does.
        let is_tekken = class.is_empty() && folder.join(super::tekken::FILE_NAME).exists();
        settings.implied = implied_by(if is_tekken { "LlamaTokenizer" } else { &settings.class });
        let decoder = config.added_tokens_decoder.take();
        let mut map: File = optional(&folder.join("special_tokens_map.json"))?;
        if let Some(decoder) = decoder {
            settings.has_flags = true;
            settings.added.extend(decoder.into_iter().map(|(id, token)| (id, token.added(false))));
            // transformers no longer reads the map here; its version 4 wrote the same in both.
            (map.additional_special_tokens, map.extra_special_tokens) = (None, None);
            settings.take_special_tokens(map);
            settings.take_special_tokens(config);
        } else {
            settings.take_special_tokens(config);
            settings.take_special_tokens(map);
            let ids: BTreeMap<String, u32> = optional(&folder.join("added_tokens.json"))?;
            let special: HashSet<_> = settings.special().map(|it| it.content.clone()).collect();
            let token = |text: String| AddedToken::from(&text, special.contains(&text));
            settings.added.extend(ids.into_iter().map(|(text, id)| (id, token(text))));
        }
        let place = |role: &str| USUAL_ROLES.iter().position(|&usual| usual == role);
        settings.named.sort_by_key(|(role, _)| place(role).unwrap_or(USUAL_ROLES.len()));
        Ok(settings)
    }

    /// A role that the file gives replaces an earlier one.
    fn take_special_tokens(&mut self, file: File) {
        let mut roles = file.others;
        roles.retain(|key, _| key.ends_with("_token"));
        for tokens in [file.extra_special_tokens, file.additional_special_tokens] {
            match tokens {
                Some(Tokens::Listed(all)) => {
                    self.extra.extend(all.into_iter().map(|token| token.added(true)))
                }
                Some(Tokens::Named(all)) => {
                    roles.extend(all.into_iter().map(|(role, token)| (role, Other::Token(token))))
                }
                None => {}
            }
        }
        self.implied.retain(|(role, _)| !roles.contains_key(*role));
        self.named.retain(|(role, _)| !matches!(roles.get(role), Some(Other::Token(_))));
        self.named.extend(roles.into_iter().filter_map(|(role, token)| match token {
            Other::Token(token) => Some((role, token.added(true))),
            Other::Unused(_) => None,
        }));
    }

    fn special(&self) -> impl Iterator<Item = &AddedToken> {
        self.named.iter().map(|(_, token)| token).chain(&self.extra)
    }

    /// Each role, and its token's text.
    pub fn roles(&self) -> impl Iterator<Item = (&str, &str)> {
        let named = self.named.iter().map(|(role, token)| (role.as_str(), token.content.as_str()));
        named.chain(self.implied.iter().copied())
    }

    /// As in transformers, a new token gets the next free id, whatever id it is listed under.
    pub(super) fn add_to(
        &self,
        tokenizer: &mut tokenizers::Tokenizer,
        folder: &Path,
    ) -> Result<()> {
        let failed = |problem: String| Error::file(&folder.join(FILE_NAME), problem);
        if self.splits_special_tokens {
            return Err(failed(
                "`split_special_tokens` is not implemented; set it to false".into(),
            ));
        }
        let present = tokenizer.get_added_vocabulary().get_vocab();
        let is_new = |token: &AddedToken| !present.contains_key(&token.content);
        let mut tokens: Vec<_> =
            self.added.values().filter(|it| self.has_flags || is_new(it)).cloned().collect();
        let mut listed: HashSet<_> = tokens.iter().map(|token| token.content.clone()).collect();
        let implied = self.implied.iter().filter(|(_, text)| tokenizer.token_to_id(text).is_some());
        let implied = implied.map(|&(_, text)| AddedToken::from(text, true));
        let special = self.special().cloned().chain(implied);
        tokens
            .extend(special.filter(|token| is_new(token) && listed.insert(token.content.clone())));
        tokenizer.add_tokens(tokens).map(drop).map_err(|cause| failed(cause.to_string()))
    }
}

fn implied_by(class: &str) -> Vec<(&'static str, &'static str)> {
    const END: &str = "<|endoftext|>";
    match class {
        "LlamaTokenizer" => {
            vec![("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")]
        }
        "GemmaTokenizer" => vec![
            ("bos_token", "<bos>"),
            ("eos_token", "<eos>"),
            ("unk_token", "<unk>"),
            ("pad_token", "<pad>"),
        ],
        "Qwen2Tokenizer" | "Qwen3_5Tokenizer" => {
            vec![("eos_token", END), ("unk_token", END), ("pad_token", END)]
        }
        "GPT2Tokenizer" | "GPTNeoXTokenizer" => {
            vec![("bos_token", END), ("eos_token", END), ("unk_token", END)]
        }
        _ => Vec::new(),
    }
}
