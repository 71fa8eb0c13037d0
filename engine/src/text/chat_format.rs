//! A chat with tools, reasoning or a constrained answer: its prompt, and how its answer is read.

use std::sync::{Arc, OnceLock};

use itertools::Itertools;
use serde_json::{Map, Value};
use tokscope_base::{Error, Result};

use super::chat::{ChatTemplate, Message, escape};
use super::constraint::{Constraint, ConstraintCompiler, Grammar};
use super::markers::Markers;
use super::response::call_reader::CallTable;
use super::response::call_syntax::{self, CallSyntax};
use super::response::delimiter::Match;
use super::response::parser::Reading;
use super::response::regions::{Region, Regions};
use super::response::template::ResponseTemplate;
use super::tokenizer::Tokenizer;
use super::tool_use::ToolStyle;
use super::tools::{Tool, ToolChoice};

/// OpenAI's limit.
const MOST_TOOLS: usize = 128;
const LONGEST_NAME: usize = 128;
/// The end of a prompt that is searched for the start of the answer.
const PREFILL_TOKENS: usize = 64;

/// A conversation, and what its next answer may do. Start from [`Chat::new`] and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Chat {
    /// The turns so far.
    pub messages: Vec<Message>,
    /// What the model may call. The default is nothing.
    pub tools: Vec<Tool>,
    /// Whether it must.
    pub tool_choice: ToolChoice,
    /// Whether one answer may have several calls. By default it may, unless the model has had to be
    /// told how to call: such a model tends to repeat its calls.
    pub parallel_tool_calls: Option<bool>,
    /// What the content must match. Reasoning before it is free.
    pub grammar: Option<Grammar>,
    /// Variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Chat {
    /// A plain chat.
    pub fn new(messages: Vec<Message>) -> Self {
        Self {
            messages,
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_tool_calls: None,
            grammar: None,
            variables: Map::new(),
        }
    }

    /// Whether [`ChatFormat::apply`] has a grammar to compile for it.
    pub fn is_constrained(&self) -> bool {
        self.grammar.is_some() || !self.shown_tools().is_empty()
    }

    fn shown_tools(&self) -> &[Tool] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }

    /// Refuses tools that cannot be told apart, and a choice that none of them meets.
    pub fn check(&self) -> Result<()> {
        let refuse = |problem: String| Err(Error::Argument(problem));
        let mut names = self.tools.iter().map(|tool| &tool.name);
        let is_usual = |name: &str| {
            (1..=LONGEST_NAME).contains(&name.len())
                && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-.:".contains(&it))
        };
        if names.len() > MOST_TOOLS {
            return refuse(format!("found {} tools, expected at most {MOST_TOOLS}", names.len()));
        }
        if let Some(name) = names.clone().find(|name| !is_usual(name)) {
            return refuse(format!(
                "found a tool named `{name:.80}`, expected up to {LONGEST_NAME} letters, digits or any of _-.:"
            ));
        }
        if let Some(name) = names.clone().duplicates().next() {
            return refuse(format!("found two tools named `{name}`; rename one"));
        }
        match &self.tool_choice {
            ToolChoice::Required if self.tools.is_empty() => {
                refuse("a tool call is required, but there are no tools; give some".into())
            }
            ToolChoice::Named(name) if !names.contains(name) => refuse(format!(
                "the tool `{name:.80}` is chosen, but is not among the tools; add it"
            )),
            _ => Ok(()),
        }
    }
}

/// A model's way of chatting. Clones share what it has learnt of the template.
///
/// ```
/// # use std::ops::ControlFlow;
/// # use tokscope_engine::*;
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/builtin/model.gguf");
/// # let model = Model::open(path)?;
/// # let engine = Engine::new(&model, &EngineOptions::default())?;
/// let tokenizer = model.tokenizer()?;
/// let format = ChatFormat::new(model.chat_template()?, &tokenizer)?;
/// let mut session = Session::new(engine, tokenizer, &SessionOptions::default())?;
///
/// let mut chat = Chat::new(vec![Message::new("user", "Lights on")]);
/// let schema = serde_json::json!({"properties": {"on": {"type": "boolean"}}, "required": ["on"]});
/// chat.tools.push(Tool::new("light", schema));
/// chat.tool_choice = ToolChoice::Named("light".into());
///
/// let prompt = format.encode(&chat, session.context())?;
/// let mut options = GenerateOptions::default();
/// format.apply(&chat, &prompt, &mut options)?;
/// let answer = session.generate(&prompt[..], &options, |_| ControlFlow::Continue(()))?.message;
/// assert_eq!(answer.tool_calls[0].name, "light");
///
/// let result = Message::tool_result(&answer.tool_calls[0].id, "done");
/// chat.messages.extend([answer, result]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ChatFormat {
    pub(crate) template: ChatTemplate,
    pub(crate) tokenizer: Tokenizer,
    compiler: ConstraintCompiler,
    response: Arc<ResponseTemplate>,
    tool_style: Arc<OnceLock<ToolStyle>>,
    separates_reasoning: bool,
    warning: Option<String>,
}

impl ChatFormat {
    /// Reads answers by the checkpoint's `response_template`, or else by what `template` shows.
    pub fn new(template: ChatTemplate, tokenizer: &Tokenizer) -> Result<Self> {
        let compiler = ConstraintCompiler::new(tokenizer)?;
        let read = template.response_template().map(|(json, path)| {
            ResponseTemplate::read(json, compiler.markers()).map_err(|problem| {
                format!("{}: its response_template is not used: {problem}", path.display())
            })
        });
        let warning = read.as_ref().and_then(|read| read.as_ref().err().cloned());
        let guessed = || ResponseTemplate::guessed(template.source(), compiler.markers());
        let response = read.and_then(std::result::Result::ok).unwrap_or_else(guessed);
        Ok(Self {
            response: response.into(),
            tokenizer: tokenizer.clone(),
            tool_style: Arc::default(),
            separates_reasoning: true,
            warning,
            template,
            compiler,
        })
    }

    /// Why the checkpoint's `response_template` is not used, for the user's eyes.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    /// Leaves reasoning in the content, with its tags, unless a constraint applies to the content.
    pub fn with_reasoning_as_content(self) -> Self {
        Self { separates_reasoning: false, ..self }
    }

    /// The compiler of its constraints, for prompts that are not chats.
    pub fn compiler(&self) -> &ConstraintCompiler {
        &self.compiler
    }

    fn markers(&self) -> &Markers {
        self.compiler.markers()
    }

    fn tool_style(&self) -> &ToolStyle {
        let choose = |shown: Option<CallSyntax>| {
            let Some((open, described)) = &self.response.calls else {
                // LFM2's first template shows no calls, but its vocabulary has their tags.
                let [open, close] = ["<|tool_call_start|>", "<|tool_call_end|>"];
                return shown
                    .or(self.tokenizer.id_of(open).map(|_| CallSyntax::python(open, close)));
            };
            // A chat template knows the usual white space, which a response template leaves open.
            let agrees = |syntax: &CallSyntax| {
                let start = [&syntax.open, "name", &syntax.after_name].concat();
                matches!(open.starts(&self.markers().mark(&start), true), Match::Yes(_))
            };
            match (shown, described) {
                (Some(shown), _) if agrees(&shown) => Some(shown),
                (_, Some(described)) if described.is_like_generic() => Some(CallSyntax::generic()),
                (shown, described) => described.clone().or(shown),
            }
        };
        self.tool_style.get_or_init(|| ToolStyle::of(&self.template, choose))
    }

    /// The prompt's tokens, or [`Error::ContextFull`] if there are more than `limit`.
    pub fn encode(&self, chat: &Chat, limit: usize) -> Result<Vec<u32>> {
        chat.check()?;
        let mut turns: Vec<_> = chat.messages.iter().map(Message::turn).collect();
        let mut tools: Vec<_> = chat.shown_tools().iter().map(Tool::definition).collect();
        let mut variables = chat.variables.clone();
        if self.template.escapes_special_tokens() {
            let values = turns.iter_mut().chain(&mut tools).chain(variables.values_mut());
            values.for_each(|value| escape(value, self.markers()));
        }
        let mut template = self.template.clone();
        let uses_tools =
            |message: &Message| !message.tool_calls.is_empty() || message.role == "tool";
        if !tools.is_empty() || chat.messages.iter().any(uses_tools) {
            let listed;
            (turns, listed) = self.tool_style().adapt(turns, tools);
            template = template.for_tools();
            template.set("tools", listed);
        }
        variables.into_iter().for_each(|(name, value)| template.set(&name, value));
        template.encode_turns(&turns, &self.tokenizer, limit)
    }

    /// How the answer to `prompt` is read, and the constraint on its content.
    pub(crate) fn plan(
        &self,
        chat: &Chat,
        prompt: &[u32],
    ) -> Result<(Reading, Option<Constraint>)> {
        chat.check()?;
        let is_chosen = |tool: &&Tool| !matches!(&chat.tool_choice, ToolChoice::Named(name) if *name != tool.name);
        let tools: Vec<_> = chat.shown_tools().iter().filter(is_chosen).collect();
        let must_call = matches!(chat.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let mut layout = self.response.layout.clone();
        layout.forced = match must_call {
            true => Some(Region::Calls),
            false => chat.grammar.as_ref().map(|_| Region::Content),
        };
        if !self.separates_reasoning && layout.forced.is_none() {
            layout = ResponseTemplate::guessed("", self.markers()).layout;
        }
        let grammar = chat.grammar.as_ref().filter(|_| !must_call);
        let constraint = grammar.map(|grammar| self.compiler.compile(grammar)).transpose()?;
        let mut calls = None;
        if !tools.is_empty() {
            let syntax = &self.tool_style().syntax;
            let call_constraint = self.constrain_calls(chat, &tools)?;
            calls = Some((CallTable::new(syntax, &tools, self.markers()).into(), call_constraint));
            layout.calls = (!must_call).then(|| syntax.trigger(&tools, self.markers()));
        }
        let marked = |&token: &u32| match self.markers().of(token) {
            Some(marked) => marked.to_vec(),
            None => self.tokenizer.text_bytes_of(token),
        };
        let end = &prompt[prompt.len().saturating_sub(PREFILL_TOKENS)..];
        let end: Vec<_> = end.iter().flat_map(marked).collect();
        let regions = Regions::new(layout, self.response.prefill(&end));
        Ok((Reading { regions, calls, markers: self.compiler.markers().clone() }, constraint))
    }

    fn constrain_calls(&self, chat: &Chat, tools: &[&Tool]) -> Result<Constraint> {
        let ToolStyle { syntax, is_native, .. } = self.tool_style();
        let is_parallel = chat.parallel_tool_calls.unwrap_or(*is_native)
            && !matches!(chat.tool_choice, ToolChoice::Named(_));
        let rules = syntax.rules(tools, is_parallel, self.markers()).map_err(Error::Constraint)?;
        self.compiler.compile_rules(&rules, syntax.pairs.is_none(), |rule| {
            Some(format!("in the tool `{}`, ", tools.get(call_syntax::tool_of(rule)?)?.name))
        })
    }
}
