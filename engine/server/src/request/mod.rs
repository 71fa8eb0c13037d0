//! Reads a request's body.

mod encoding;
mod fields;
mod grammar;
mod items;
mod messages;
mod options;
mod tools;

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokscope_engine::{Chat, GenerateOptions, Grammar, Message};

use crate::refusal::{Refusal, Result};
use crate::shared::Shared;
use fields::{Fields, OneOrMore};

const MOST_CHOICES: usize = 128;
/// OpenAI's limit.
const MOST_EMBEDDINGS: usize = 2048;
/// They ask for nothing that this server's answer depends on.
const HINTS: [&str; 15] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "cache_prompt",
    "cache_control",
    "reasoning",
    "reasoning_effort",
    "verbosity",
    "prediction",
    "parallel_tool_calls",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Completions,
    Chat,
    Responses,
    Embeddings,
}

pub struct Request {
    pub model: Option<String>,
    /// Choices for each prompt.
    pub copies: usize,
    pub options: GenerateOptions,
    pub streams: bool,
    pub input: Input,
    /// The field that gave the grammar.
    grammar_field: Option<&'static str>,
    pub shape: Shape,
}

pub enum Input {
    Prompts(Vec<Prompt>, Option<Grammar>),
    Chat(Chat),
}

/// What only the reply needs to know.
pub enum Shape {
    Completions {
        echoes: bool,
        streams_usage: bool,
    },
    Chat {
        streams_usage: bool,
    },
    /// `settings` are the fields that a response repeats.
    Responses {
        settings: Map<String, Value>,
        is_stored: bool,
    },
    Embeddings {
        is_base64: bool,
        dimensions: usize,
    },
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

impl Request {
    pub fn parse(endpoint: Endpoint, body: &[u8], shared: &Shared) -> Result<Self> {
        let object =
            serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
        let object = object.map_err(|cause| {
            let message = format!("expected a JSON object as the body: {:.200}", cause.to_string());
            Refusal::new(StatusCode::BAD_REQUEST, "invalid_json", message)
        })?;
        let fields = &mut Fields::new(String::new(), object);
        let request = match endpoint {
            Endpoint::Completions => Self::completion(fields, shared),
            Endpoint::Chat => Self::chat(fields, shared),
            Endpoint::Responses => Self::response(fields, shared),
            Endpoint::Embeddings => Self::embeddings(fields, shared),
        }?;
        fields.finish(|name, value| match name {
            "tool_choice" | "function_call" => value == "none" || value == "auto",
            "tools" | "functions" => *value == json!([]),
            "modalities" => *value == json!(["text"]),
            "best_of" => value == request.copies,
            "echo" | "background" | "stream" => value == false,
            "suffix" => value == "",
            // Neither matters without stored turns or built-in tools.
            "truncation" | "max_tool_calls" => endpoint == Endpoint::Responses,
            _ => HINTS.contains(&name),
        })?;
        Ok(request)
    }

    fn completion(fields: &mut Fields, shared: &Shared) -> Result<Self> {
        let copies = copies(fields)?;
        let mut options = options::read(fields, Endpoint::Completions, shared)?;
        let echoes = fields.flag("echo")?;
        options.prompt_log_probabilities = options.log_probabilities.filter(|_| echoes);
        let (grammar_field, grammar) = grammar::of_completion(fields)?.unzip();
        let prompts = prompts(fields, "prompt")?;
        if prompts.len() * copies > MOST_CHOICES {
            let choices = prompts.len() * copies;
            let problem =
                format!("and `n` make {choices} choices, expected at most {MOST_CHOICES}");
            return Err(Refusal::invalid("prompt", problem));
        }
        Ok(Self {
            model: model(fields)?,
            streams: fields.flag("stream")?,
            shape: Shape::Completions { echoes, streams_usage: streams_usage(fields)? },
            input: Input::Prompts(prompts, grammar),
            copies,
            options,
            grammar_field,
        })
    }

    fn chat(fields: &mut Fields, shared: &Shared) -> Result<Self> {
        let copies = copies(fields)?;
        let options = options::read(fields, Endpoint::Chat, shared)?;
        let (grammar_field, grammar) = grammar::of_completion(fields)?.unzip();
        let messages = messages::read(fields)?;
        Ok(Self {
            model: model(fields)?,
            streams: fields.flag("stream")?,
            shape: Shape::Chat { streams_usage: streams_usage(fields)? },
            input: Input::Chat(chat(fields, messages, grammar)?),
            copies,
            options,
            grammar_field,
        })
    }

    fn response(fields: &mut Fields, shared: &Shared) -> Result<Self> {
        for name in ["previous_response_id", "conversation"] {
            if fields.peek(name).is_some() {
                let problem = "needs stored turns, which this server has not; send the whole conversation as `input`";
                return Err(Refusal::of(name, "unsupported_parameter", problem));
            }
        }
        let mut settings = repeated_settings(fields);
        let options = options::read(fields, Endpoint::Responses, shared)?;
        settings.insert("temperature".into(), decimal(options.sampling.temperature));
        settings.insert("top_p".into(), decimal(options.sampling.top_p));
        let (grammar_field, grammar) = grammar::of_response(fields)?.unzip();
        let messages = items::read(fields, &shared.recent)?;
        streams_usage(fields)?;
        Ok(Self {
            model: model(fields)?,
            streams: fields.flag("stream")?,
            shape: Shape::Responses {
                settings,
                is_stored: fields.peek("store") != Some(&false.into()),
            },
            input: Input::Chat(chat(fields, messages, grammar)?),
            copies: 1,
            options,
            grammar_field,
        })
    }

    fn embeddings(fields: &mut Fields, shared: &Shared) -> Result<Self> {
        let prompts = prompts(fields, "input")?;
        if prompts.len() > MOST_EMBEDDINGS {
            let problem =
                format!("has {} texts, expected at most {MOST_EMBEDDINGS}", prompts.len());
            return Err(Refusal::invalid("input", problem));
        }
        let is_base64 = fields.read("encoding_format", "float or base64", |format| {
            (format == "float" || format == "base64").then(|| format == "base64")
        })?;
        let dimensions = fields.whole("dimensions", 1, shared.embedding_width as i32)?;
        Ok(Self {
            model: model(fields)?,
            streams: false,
            shape: Shape::Embeddings {
                is_base64: is_base64.unwrap_or(false),
                dimensions: dimensions.map_or(shared.embedding_width, |it| it as usize),
            },
            input: Input::Prompts(prompts, None),
            copies: 1,
            options: GenerateOptions::default(),
            grammar_field: None,
        })
    }

    /// Whether it has a grammar to compile, for its answer or its tools.
    pub fn is_constrained(&self) -> bool {
        match &self.input {
            Input::Prompts(_, grammar) => grammar.is_some(),
            Input::Chat(chat) => chat.is_constrained(),
        }
    }

    /// Whether an answer is whole only if its constraint ended it.
    pub fn is_forced(&self) -> bool {
        use tokscope_engine::ToolChoice::{Named, Required};
        self.grammar_field.is_some()
            || matches!(&self.input, Input::Chat(Chat { tool_choice: Required | Named(_), .. }))
    }
}

fn model(fields: &mut Fields) -> Result<Option<String>> {
    fields.get("model", "a model's name")
}

fn copies(fields: &mut Fields) -> Result<usize> {
    Ok(fields.whole("n", 1, MOST_CHOICES as i32)?.unwrap_or(1) as usize)
}

fn streams_usage(fields: &mut Fields) -> Result<bool> {
    fields.object("stream_options")?.map_or(Ok(false), |mut options| options.flag("include_usage"))
}

fn prompts(fields: &mut Fields, name: &str) -> Result<Vec<Prompt>> {
    let expected = "a text, a list of token ids, or a list of either";
    Ok(fields.need::<OneOrMore<Prompt>>(name, expected)?.into_list())
}

fn chat(fields: &mut Fields, messages: Vec<Message>, grammar: Option<Grammar>) -> Result<Chat> {
    let mut chat = Chat::new(messages);
    chat.grammar = grammar;
    tools::read(fields, &mut chat)?;
    // Only flags and short words: a template's loops and strings can grow with a number.
    let variables =
        fields.read("chat_template_kwargs", "an object of flags and short texts", |value| {
            let is_small =
                |it: &Value| it.is_boolean() || it.as_str().is_some_and(|it| it.len() <= 256);
            value.as_object().filter(|object| object.values().all(is_small)).cloned()
        })?;
    chat.variables = variables.unwrap_or_default();
    // The other efforts are hints.
    let effort =
        fields.peek("reasoning_effort").or(fields.peek("reasoning").map(|it| &it["effort"]));
    if effort.is_some_and(|effort| effort == "none") {
        chat.variables.entry("enable_thinking").or_insert(false.into());
    }
    Ok(chat)
}

fn repeated_settings(fields: &Fields) -> Map<String, Value> {
    let usual = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", true.into()),
        ("text", json!({"format": {"type": "text"}})),
        ("tool_choice", "auto".into()),
        ("tools", json!([])),
    ];
    let given =
        usual.map(|(name, usual)| (name.into(), fields.peek(name).cloned().unwrap_or(usual)));
    let mut settings = Map::from_iter(given);
    let tools = settings["tools"].as_array_mut().into_iter().flatten();
    for tool in tools.filter_map(Value::as_object_mut) {
        tool.entry("parameters").or_insert(Value::Null);
        tool.entry("strict").or_insert(true.into());
    }
    settings
}

/// 0.7, where widening would give 0.699999988079071.
fn decimal(number: f32) -> Value {
    number.to_string().parse::<f64>().ok().into()
}
