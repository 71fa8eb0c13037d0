//! Reads the body of a completion or a chat.

use std::hash::{BuildHasher, RandomState};

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokscope_engine::{GenerateOptions, Message, Sampling};

use crate::fields::{Fields, wrong};
use crate::refusal::{Refusal, Result};

const MOST_CHOICES: i32 = 128;
const MAX_TOP_LOGPROBS: i32 = 20;
const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;
/// OpenAI's default for completions.
const COMPLETION_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Completions,
    Chat,
}

pub struct Request {
    pub endpoint: Endpoint,
    pub model: Option<String>,
    /// Choices for each prompt.
    pub copies: usize,
    pub options: GenerateOptions,
    pub streams: bool,
    pub streams_usage: bool,
    pub input: Input,
}

pub enum Input {
    Prompts(Vec<Prompt>),
    /// With variables for the template.
    Messages(Vec<Message>, Map<String, Value>),
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMore<T> {
    One(T),
    More(Vec<T>),
}

impl<T> OneOrMore<T> {
    fn into_list(self) -> Vec<T> {
        match self {
            Self::One(item) => vec![item],
            Self::More(items) => items,
        }
    }
}

pub fn random() -> u64 {
    RandomState::new().hash_one(0)
}

impl Request {
    pub fn parse(endpoint: Endpoint, body: &[u8]) -> Result<Self> {
        let object =
            serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
        let object = object.map_err(|cause| {
            let message = format!("expected a JSON object as the body: {:.200}", cause.to_string());
            Refusal::new(StatusCode::BAD_REQUEST, "invalid_json", message)
        })?;
        let fields = &mut Fields::new(String::new(), object);
        let copies = fields.whole("n", 1, MOST_CHOICES)?.unwrap_or(1) as usize;
        let request = Self {
            endpoint,
            copies,
            model: fields.get("model", "a model's name")?,
            options: options(fields, endpoint)?,
            streams: fields.flag("stream")?,
            streams_usage: streams_usage(fields)?,
            input: match endpoint {
                Endpoint::Completions => prompts(fields, copies)?,
                Endpoint::Chat => conversation(fields)?,
            },
        };
        fields.finish(|name, value| match name {
            "user" | "metadata" | "store" | "service_tier" | "safety_identifier" => true,
            "prompt_cache_key" | "prompt_cache_retention" | "cache_prompt" => true,
            "parallel_tool_calls" => true,
            "tool_choice" | "function_call" => value == "none" || value == "auto",
            "tools" | "functions" => *value == json!([]),
            "logit_bias" => *value == json!({}),
            "response_format" => *value == json!({"type": "text"}),
            "modalities" => *value == json!(["text"]),
            "best_of" => value == copies,
            "echo" => value == false,
            "suffix" => value == "",
            _ => false,
        })?;
        Ok(request)
    }
}

fn options(fields: &mut Fields, endpoint: Endpoint) -> Result<GenerateOptions> {
    let mut options = GenerateOptions::default();
    let is_chat = endpoint == Endpoint::Chat;
    let (least, usual) = if is_chat { (1, usize::MAX) } else { (0, COMPLETION_TOKENS) };
    let [newer, older] =
        ["max_completion_tokens", "max_tokens"].map(|it| fields.whole(it, least, i32::MAX));
    options.max_tokens = newer?.or(older?).map_or(usual, |count| count as usize);
    options.ignore_eos = fields.flag("ignore_eos")?;
    options.sampling = sampling(fields)?;

    let expected = format!("up to {MOST_STOPS} texts of up to {LONGEST_STOP} bytes");
    let stops = fields.read("stop", expected, |value| {
        let stops = OneOrMore::<String>::deserialize(value).ok()?.into_list();
        (stops.len() <= MOST_STOPS && stops.iter().all(|it| it.len() <= LONGEST_STOP))
            .then_some(stops)
    })?;
    options.stop = stops.into_iter().flatten().filter(|stop| !stop.is_empty()).collect();

    if !is_chat {
        fields.ignore_flag("logprobs", false);
    }
    let top_logprobs =
        fields.whole(if is_chat { "top_logprobs" } else { "logprobs" }, 0, MAX_TOP_LOGPROBS)?;
    let is_wanted = if is_chat { fields.flag("logprobs")? } else { top_logprobs.is_some() };
    if !is_wanted && top_logprobs > Some(0) {
        return Err(Refusal::of("top_logprobs", "invalid_value", "needs `logprobs` to be true"));
    }
    options.log_probabilities = is_wanted.then_some(top_logprobs.unwrap_or(0) as usize);
    Ok(options)
}

/// The defaults are OpenAI's, which filter nothing.
fn sampling(fields: &mut Fields) -> Result<Sampling> {
    let mut sampling = Sampling::default();
    sampling.temperature = fields.number("temperature", 0.0..=2.0)?.unwrap_or(1.0);
    sampling.top_p = fields.number("top_p", 0.0..=1.0)?.unwrap_or(1.0);
    sampling.top_k = fields.whole("top_k", -1, i32::MAX)?.unwrap_or(0).max(0) as usize;
    sampling.min_p = fields.number("min_p", 0.0..=1.0)?.unwrap_or(0.0);
    sampling.presence_penalty = fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0);
    sampling.frequency_penalty = fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0);
    let [ours, theirs] =
        ["repetition_penalty", "repeat_penalty"].map(|it| fields.number(it, 0.01..=100.0));
    sampling.repetition_penalty = ours?.or(theirs?).unwrap_or(1.0);
    let seed = |seed: &Value| {
        let signed =
            seed.as_i64().or(seed.as_f64().filter(|it| it.fract() == 0.0).map(|it| it as i64));
        match signed {
            // As in llama.cpp and vLLM.
            Some(-1) => Some(random()),
            _ => seed.as_u64().or(signed.map(i64::cast_unsigned)),
        }
    };
    sampling.seed = fields.read("seed", "a whole number", seed)?.unwrap_or_else(random);
    Ok(sampling)
}

fn streams_usage(fields: &mut Fields) -> Result<bool> {
    let Some(options) = fields.get("stream_options", "an object")? else { return Ok(false) };
    Fields::at("stream_options", options)?.flag("include_usage")
}

fn prompts(fields: &mut Fields, copies: usize) -> Result<Input> {
    let expected = "a text, a list of token ids, or a list of either";
    let prompts = fields.need::<OneOrMore<Prompt>>("prompt", expected)?.into_list();
    match prompts.len() * copies {
        choices if choices <= MOST_CHOICES as usize => Ok(Input::Prompts(prompts)),
        choices => {
            let problem =
                format!("and `n` make {choices} choices, expected at most {MOST_CHOICES}");
            Err(Refusal::of("prompt", "invalid_value", problem))
        }
    }
}

fn conversation(fields: &mut Fields) -> Result<Input> {
    const EXPECTED: &str = r#"a list such as [{"role": "user", "content": "Hello"}]"#;
    let turns: Vec<Value> = fields.need("messages", EXPECTED)?;
    if turns.is_empty() {
        return Err(wrong("messages", &json!([]), EXPECTED));
    }
    let messages = turns.into_iter().enumerate();
    let messages =
        messages.map(|(index, turn)| message(Fields::at(&format!("messages[{index}]"), turn)?));
    // Only flags and short words: a template's loops and strings can grow with a number.
    let variables =
        fields.read("chat_template_kwargs", "an object of flags and short texts", |value| {
            let is_small =
                |it: &Value| it.is_boolean() || it.as_str().is_some_and(|it| it.len() <= 256);
            value.as_object().filter(|object| object.values().all(is_small)).cloned()
        })?;
    Ok(Input::Messages(messages.collect::<Result<_>>()?, variables.unwrap_or_default()))
}

fn message(mut fields: Fields) -> Result<Message> {
    let role = match fields.need::<String>("role", "system, developer, user or assistant")?.as_str()
    {
        "developer" => "system".to_owned(),
        known @ ("system" | "user" | "assistant") => known.to_owned(),
        other => {
            return Err(wrong(
                &fields.path("role"),
                &json!(other),
                "system, developer, user or assistant",
            ));
        }
    };
    let path = fields.path("content");
    let content = fields.get::<Value>("content", "anything");
    // An answer that is sent back has these empty, and no template reads a name.
    fields.finish(|name, value| name == "name" || value == "" || *value == json!([]))?;
    let content = match content?.unwrap_or_default() {
        Value::String(text) => text,
        Value::Array(parts) => {
            let parts = parts.into_iter().enumerate();
            let texts =
                parts.map(|(index, part)| text_of(Fields::at(&format!("{path}[{index}]"), part)?));
            texts.collect::<Result<Vec<_>>>()?.join("\n")
        }
        other => return Err(wrong(&path, &other, "a text, or a list of text parts")),
    };
    Ok(Message::new(role, content))
}

fn text_of(mut part: Fields) -> Result<String> {
    let expected = r#""text", since other kinds are not implemented"#;
    part.read("type", expected, |kind| (kind == "text").then_some(()))?;
    part.need("text", "a text")
}
