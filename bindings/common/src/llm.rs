//! A loaded model.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::Serialize;
use tokscope_engine::{
    ChatFormat, ChatTemplate, Constraint, ConstraintCompiler, Draft, Engine, Feed, Grammar, Logits,
    Session, Tap, TapResult, Tokenizer,
};
use tokscope_hub::internal::context_warning;
use tokscope_hub::{Event, Hub, HubOptions, Located, OnEvent};
use tokscope_reason::Prompter;

use crate::error::{Error, Kind, Result};
use crate::load_options::LoadOptions;
use crate::request::{Input, Prompt, Request};
use crate::runner::{Batch, Runner, State};
use crate::stream::{Answer, Stream};

/// A model with its threads and its KV cache. Requests from any threads run in one batch.
pub struct Llm {
    pub(crate) runner: Arc<Runner>,
    /// For scorers.
    pub(crate) hub: Hub,
    located: Located,
    info: Info,
    /// Or why there is none.
    tokenizer: std::result::Result<Tokenizer, String>,
    template: Option<String>,
    format: OnceLock<ChatFormat>,
    compiler: OnceLock<ConstraintCompiler>,
    /// The prompts of a batch mostly share their constraint.
    last_constraint: Mutex<Option<(Grammar, Constraint)>>,
    on_event: Option<OnEvent>,
}

/// What was loaded, and how it runs.
#[derive(Clone, Debug, Serialize)]
pub struct Info {
    /// The model's name, with its quantization.
    pub name: String,
    /// The most tokens in a prompt and its answer.
    pub context: usize,
    /// Ids are below this.
    pub vocab_size: usize,
    /// Threads, the calling one included.
    pub threads: usize,
    /// The kernel set.
    pub kernels: String,
    /// How keys and values are stored.
    pub kv_type: String,
    /// `cpu`, or `gpu:N`.
    pub device: String,
    /// Every hook, in the order of execution.
    pub hooks: Vec<HookInfo>,
}

/// The output of one operation.
#[derive(Clone, Debug, Serialize)]
pub struct HookInfo {
    /// Such as `layers.3.attn`.
    pub name: String,
    /// Values in one token's row.
    pub width: usize,
}

/// A request's callback, as in [`Session::submit_with_taps`]. It runs on whichever thread polls a
/// stream of the model, and never on two at once.
pub struct Hooks {
    /// Names or globs.
    pub names: Vec<String>,
    /// It may read the values, overwrite them, or fail the request.
    pub callback: Box<dyn FnMut(Tap<'_>) -> TapResult + Send + Sync>,
}

impl Llm {
    /// Opens a path or a hub id, with any `:QUANT`. `hub.on_event` also gets the engine's warnings.
    pub fn open(name: &str, options: &LoadOptions, mut hub: HubOptions) -> Result<Self> {
        let engine_options = options.engine()?;
        let on_event = hub.on_event.clone();
        hub.offline |= options.offline;
        let hub = Hub::new(hub);
        let adapted = options.lora.as_ref().map(|adapter| format!("{name}+{adapter}"));
        let located = hub.open(adapted.as_deref().unwrap_or(name)).map_err(Error::model)?;
        let tokenizer = match &options.tokenizer {
            Some(chosen) => Ok(hub.tokenizer(chosen).map_err(Error::model)?),
            None => located.tokenizer().map_err(|cause| format!("{cause:#}")),
        };
        let mut settings = options.session();
        settings.draft = match options.draft.as_deref() {
            None => None,
            Some("lookup") => Some(Draft::Lookup),
            Some(draft) => Some(Draft::Model(hub.open(draft).map_err(Error::model)?.model)),
        };

        let engine = Engine::new(&located.model, &engine_options)?;
        let mut warnings = engine.warnings().to_vec();
        warnings.extend(context_warning(&located.model, settings.context));
        let mut info = Info::new(&located, &engine, settings.context);
        let state = match &tokenizer {
            Ok(tokenizer) => {
                let session = Session::new(engine, tokenizer.clone(), &settings)?;
                info.context = session.context();
                State::Generating(Batch::new(session).into())
            }
            Err(_) => State::Tracing(engine.into()),
        };
        let llm = Self {
            runner: Runner::new(state).into(),
            template: options.template.clone(),
            format: OnceLock::new(),
            compiler: OnceLock::new(),
            last_constraint: Mutex::new(None),
            hub,
            located,
            info,
            tokenizer,
            on_event,
        };
        warnings.iter().for_each(|text| llm.warn(text));
        if llm.template.is_some() {
            llm.format()?;
        }
        Ok(llm)
    }

    /// What was loaded.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// Looks at the engine, between two steps.
    pub fn inspect<T>(&self, look: impl FnOnce(&Engine) -> T) -> Result<T> {
        self.runner.with(|state| Ok(look(state.engine()?)))
    }

    /// The hooks that any of these names or globs match, in order. One that matches none is an error.
    pub fn matching(&self, patterns: &[String]) -> Result<Vec<&str>> {
        let nodes = self.located.model.graph().matching(patterns)?;
        Ok(nodes.into_iter().map(|node| node.name.as_str()).collect())
    }

    /// A text's ids. `add_special_tokens` adds any beginning token, as for a prompt.
    pub fn tokenize(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer()?;
        Ok(if add_special_tokens { tokenizer.encode(text) } else { tokenizer.encode_plain(text) }?)
    }

    /// The text of some ids. Special tokens give none.
    pub fn detokenize(&self, tokens: &[u32]) -> Result<String> {
        self.check_ids(tokens)?;
        Ok(self.tokenizer()?.decode(tokens)?)
    }

    /// The ids that this request would start from.
    pub fn prompt_tokens(&self, request: &Request) -> Result<Vec<u32>> {
        self.encode(&request.input()?)
    }

    /// Adds a request to the batch. It runs as the model's streams are polled.
    pub fn start(&self, request: &Request, hooks: Option<Hooks>) -> Result<Stream> {
        let mut options = request.options()?;
        let input = request.input()?;
        let tokenizer = self.tokenizer()?;
        let tokens = self.encode(&input)?;
        self.check_ids(&options.end_tokens)?;
        match &input {
            Input::Prompt(_, None) => {}
            Input::Prompt(_, Some(grammar)) => options.constraint = Some(self.compile(grammar)?),
            Input::Chat(chat) => self.format()?.apply(chat, &tokens, &mut options)?,
        }
        let (id, inbox) = self.runner.with(|state| {
            let batch = state.batch()?;
            let id = match hooks {
                None => batch.session.submit(&tokens[..], &options),
                Some(Hooks { names, callback }) => {
                    let names: Vec<_> = names.iter().map(String::as_str).collect();
                    batch.session.submit_with_taps(&tokens[..], &options, &names, callback)
                }
            }?;
            Ok((id, batch.open_inbox(id)))
        })?;
        let answer = Answer::new(tokenizer, tokens, &options, input.is_forced());
        Ok(Stream { runner: self.runner.clone(), id, inbox: Some(inbox), answer })
    }

    /// Runs `tokens` in one step, and shows `visit` every hook once, with a row for each token.
    /// The logits, which are large, are left out unless a `needed` hook lies near them.
    pub fn trace(
        &self,
        tokens: &[u32],
        needed: &[&str],
        visit: impl FnMut(Tap<'_>) -> TapResult,
    ) -> Result<()> {
        let graph = self.located.model.graph();
        let head = &graph.nodes()[graph.first_for_logits_only()..];
        let has_head = head.iter().any(|node| needed.contains(&node.name.as_str()));
        self.runner.with(|state| {
            let engine = state.engine()?;
            let mut cache = engine.new_cache().with_limit(self.info.context);
            let logits = if has_head { Logits::All } else { Logits::None };
            engine.step_with_taps(
                &mut [Feed::new(&mut cache, tokens).logits(logits)],
                &["*"],
                visit,
            )?;
            Ok(())
        })
    }

    /// Stops the threads and frees the KV cache now, even if streams are left. Those then fail.
    pub fn close(&self) -> Result<()> {
        self.runner.with(|state| {
            *state = State::Ended("the model has been closed");
            Ok(())
        })
    }

    fn encode(&self, input: &Input<'_>) -> Result<Vec<u32>> {
        let limit = self.info.context;
        Ok(match input {
            Input::Prompt(Prompt::Tokens(tokens), _) => tokens.clone(),
            Input::Prompt(Prompt::Text(text), _) => self.tokenizer()?.encode_within(text, limit)?,
            Input::Chat(chat) => self.format()?.encode(chat, limit)?,
        })
    }

    fn check_ids(&self, tokens: &[u32]) -> Result<()> {
        let limit = self.info.vocab_size;
        match tokens.iter().find(|&&token| token as usize >= limit) {
            Some(token) => {
                Err(Error::argument(format!("found token {token}, expected ids below {limit}")))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn compile(&self, grammar: &Grammar) -> Result<Constraint> {
        if let Some((_, constraint)) =
            self.last_constraint.lock().as_ref().filter(|it| it.0 == *grammar)
        {
            return Ok(constraint.clone());
        }
        let compiler =
            get_or_make(&self.compiler, || Ok(ConstraintCompiler::new(self.tokenizer()?)?))?;
        let constraint = compiler.compile(grammar)?;
        *self.last_constraint.lock() = Some((grammar.clone(), constraint.clone()));
        Ok(constraint)
    }

    fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().map_err(|cause| {
            Error::new(Kind::Model, format!("{cause} (the option `tokenizer` names another)"))
        })
    }

    fn chat_template(&self) -> Result<ChatTemplate> {
        let template = self.located.chat_template().map_err(Error::model)?;
        match &self.template {
            Some(chosen) => Ok(template.replaced_by(chosen, self.tokenizer()?)?),
            None => Ok(template),
        }
    }

    pub(crate) fn prompter(&self) -> Result<Prompter> {
        let mut prompter =
            Prompter::new(self.tokenizer()?.clone(), self.chat_template()?, self.info.context);
        prompter.is_chat |= self.template.is_some();
        Ok(prompter)
    }

    /// Made on the first chat, so that a faulty template hinders nothing else.
    fn format(&self) -> Result<&ChatFormat> {
        get_or_make(&self.format, || {
            let tokenizer = self.tokenizer()?;
            let template = self.chat_template()?;
            if self.template.is_none() && template.is_built_in() {
                self.warn("the model has no chat template, so the one called default is used; the option `template` names another");
            }
            let format = ChatFormat::new(template, tokenizer)?;
            format.warning().inspect(|text| self.warn(text));
            Ok(format)
        })
    }

    pub(crate) fn warn(&self, text: &str) {
        if let Some(on_event) = &self.on_event {
            on_event(Event::Warning(text));
        }
    }
}

fn get_or_make<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(made) => Ok(made),
        None => make().map(|made| cell.get_or_init(|| made)),
    }
}

impl Info {
    fn new(located: &Located, engine: &Engine, context: Option<usize>) -> Self {
        let (model, options) = (&located.model, engine.options());
        let nodes = model.graph().nodes().iter();
        Self {
            name: located.title(),
            context: context.unwrap_or(model.config().context_length),
            vocab_size: model.config().vocab_size,
            threads: options.threads,
            kernels: options.kernels.name().into(),
            kv_type: options.kv_type.to_string(),
            device: options.device.to_string(),
            hooks: nodes
                .map(|node| HookInfo { name: node.name.clone(), width: node.width })
                .collect(),
        }
    }
}
