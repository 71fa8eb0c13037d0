//! Compiles a grammar against a vocabulary, in bounded time.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::time::Duration;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::TokEnv;
use llguidance::{Matcher, ParserFactory};
use tokscope_base::{Error, Result};

use super::time_budget::TimeBudget;
use super::vocabulary::Vocabulary;
use super::{Grammar, lark};
use crate::text::markers::Markers;
use crate::text::tokenizer::Tokenizer;

const DEADLINE: Duration = Duration::from_secs(2);
/// llguidance cannot be stopped while it compiles, so a thread that is late runs on to its limits.
const MOST_THREADS: usize = 8;
/// It recurses once for each property, rule or reference in a chain.
const STACK_BYTES: usize = 256 << 20;
/// Each takes a kilobyte or two, in every sequence.
const MOST_LEXER_STATES: usize = 50_000;
/// The parser's work for one token, during which the whole batch waits.
const MOST_ITEMS: usize = 20_000;
/// Each optional property of an object takes four.
const MOST_ITEMS_IN_ROW: usize = 5000;
/// Where llguidance's message starts so, ours names the keyword and the fix.
const ADVICE: [(&str, &str); 6] = [
    (
        "NoExtensionBias",
        "nothing that the grammar or schema allows can be written from here; check its bounds and references",
    ),
    (
        "oneOf constraints",
        "`oneOf` is supported only if its branches differ in type or in a property's constant; use `anyOf`",
    ),
    (
        "lookarounds not",
        r"a `pattern` or regular expression has \b, or a ^ or $ that is not at its edge; leave that out",
    ),
    (
        "Unable to determine if regex",
        "a string's `pattern`, `format` and lengths are too intricate together; simplify them",
    ),
    (
        "Unsatisfiable schema: Regex",
        "no string meets a `pattern` or `format` and the keywords beside it",
    ),
    (
        "schema too large",
        "the schema has too many alternatives once its `allOf`, `anyOf` and `$ref` are combined; simplify it",
    ),
];

/// Makes [`Constraint`]s for one tokenizer. Clones share an index of its vocabulary, which the
/// first compilation builds.
///
/// ```
/// # use std::ops::ControlFlow;
/// # use tokscope_engine::*;
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/builtin/model.gguf");
/// # let model = Model::open(path)?;
/// # let engine = Engine::new(&model, &EngineOptions::default())?;
/// let tokenizer = model.tokenizer()?;
/// let compiler = ConstraintCompiler::new(&tokenizer)?;
/// let mut session = Session::new(engine, tokenizer, &SessionOptions::default())?;
///
/// let mut options = GenerateOptions::default();
/// let schema = serde_json::json!({"type": "integer", "minimum": 10, "maximum": 99});
/// options.constraint = Some(compiler.compile(&Grammar::JsonSchema(schema))?);
/// let generation = session.generate("Once upon", &options, |_| ControlFlow::Continue(()))?;
/// assert!((10..100).contains(&generation.text.parse::<u32>().unwrap()));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct ConstraintCompiler(Arc<Shared>);

struct Shared {
    tokenizer: Tokenizer,
    markers: Arc<Markers>,
    factory: OnceLock<std::result::Result<ParserFactory, String>>,
    /// Each compiling thread holds a clone.
    threads: Arc<()>,
}

/// A compiled [`Grammar`], for [`GenerateOptions`](crate::GenerateOptions). Any number of requests
/// can use it, in sessions with the tokenizer that it was compiled for.
#[derive(Clone)]
pub struct Constraint {
    unused: Arc<Mutex<Matcher>>,
    /// Whether whatever it allows is JSON, or JSON between tags.
    pub(crate) is_json: bool,
    /// Whether an object may run out of keys, though its grammar allows another.
    pub(crate) has_key_patterns: bool,
    pub(crate) budget: TimeBudget,
}

impl Constraint {
    /// It shares nothing that changes, so no sequence waits for another or uses up its limits.
    pub(crate) fn matcher(&self) -> Matcher {
        self.unused.lock().unwrap_or_else(PoisonError::into_inner).deep_clone()
    }
}

impl ConstraintCompiler {
    /// A compiler for models that use `tokenizer`.
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        Ok(Self(Arc::new(Shared {
            tokenizer: tokenizer.clone(),
            markers: Markers::new(tokenizer)?.into(),
            factory: OnceLock::new(),
            threads: Arc::default(),
        })))
    }

    /// Gives [`Error::Constraint`] for a grammar that is wrong, too large, not compiled within two
    /// seconds, or has a keyword that cannot be enforced, and [`Error::Busy`] while eight others are
    /// compiling.
    pub fn compile(&self, grammar: &Grammar) -> Result<Constraint> {
        let source = lark::source(grammar).map_err(Error::Constraint)?;
        match grammar {
            Grammar::Lark(_) => self.compile_lark(&source, false),
            Grammar::Json | Grammar::JsonSchema(_) => self.compile_rules(&source, true, |_| None),
            Grammar::Regex(_) | Grammar::Choice(_) => self.compile_rules(&source, false, |_| None),
        }
    }

    pub(crate) fn markers(&self) -> &Arc<Markers> {
        &self.0.markers
    }

    /// For rules that we have written, whose line numbers mean nothing to a user. `subject` starts
    /// the message about a faulty rule.
    pub(crate) fn compile_rules(
        &self,
        source: &str,
        is_json: bool,
        subject: impl Fn(&str) -> Option<String>,
    ) -> Result<Constraint> {
        self.compile_lark(source, is_json).map_err(|cause| {
            let Error::Constraint(problem) = cause else { return cause };
            let reworded = problem.strip_prefix("at ").and_then(|rest| {
                let (line, rest) = rest.split_once('(')?;
                let rule = source.lines().nth(line.parse::<usize>().ok()?.checked_sub(1)?)?;
                let rest =
                    rest.split_once("): ")?.1.trim_start_matches("failed to compile JSON schema: ");
                Some(subject(rule).unwrap_or_default() + rest)
            });
            Error::Constraint(reworded.unwrap_or(problem))
        })
    }

    fn compile_lark(&self, source: &str, is_json: bool) -> Result<Constraint> {
        lark::check_size(source.len())
            .and(lark::check_classes(source))
            .map_err(Error::Constraint)?;
        // Indexing the vocabulary is not the grammar's fault, so it comes before the deadline.
        self.0.factory().map_err(Error::Constraint)?;
        let place = self.0.threads.clone();
        if Arc::strong_count(&place) > MOST_THREADS + 1 {
            return Err(Error::Busy("earlier grammars are still compiling".into()));
        }
        let has_key_patterns = source.contains(r#""patternProperties""#);
        let (outbox, inbox) = mpsc::channel();
        let (shared, source) = (self.0.clone(), source.to_owned());
        let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
        let work = move || {
            let outcome = shared.build(source);
            drop(place);
            // Nobody waits for one that is late.
            let _ = outbox.send(outcome);
        };
        thread
            .spawn(work)
            .map_err(|cause| Error::Busy(format!("cannot start a thread: {cause}")))?;
        let late = |_| Err(format!("it did not compile within {DEADLINE:?}; simplify it"));
        let matcher =
            inbox.recv_timeout(DEADLINE).unwrap_or_else(late).map_err(Error::Constraint)?;
        Ok(Constraint {
            unused: Mutex::new(matcher).into(),
            is_json,
            has_key_patterns,
            budget: TimeBudget::default(),
        })
    }
}

impl Shared {
    fn factory(&self) -> std::result::Result<&ParserFactory, String> {
        let factory = self.factory.get_or_init(|| {
            let vocabulary: TokEnv = Arc::new(Vocabulary::new(&self.tokenizer, &self.markers));
            let mut factory = ParserFactory::new_simple(&vocabulary).map_err(explained)?;
            let limits = factory.quiet().limits_mut();
            limits.verbose_errors = false;
            limits.step_max_items = MOST_ITEMS;
            limits.max_items_in_row = MOST_ITEMS_IN_ROW;
            limits.max_lexer_states = MOST_LEXER_STATES;
            Ok(factory)
        });
        factory.as_ref().map_err(String::clone)
    }

    fn build(&self, source: String) -> std::result::Result<Matcher, String> {
        let parser = self.factory()?.create_parser(TopLevelGrammar::from_lark(source));
        let matcher = Matcher::new(Ok(parser.map_err(explained)?));
        // A grammar that allows nothing, or is too costly from the start, fails here.
        matcher.deep_clone().compute_mask().map_err(explained)?;
        Ok(matcher)
    }
}

/// llguidance's messages go on to quote the grammar, which is not the one that the user wrote.
pub(super) fn explained(cause: impl std::fmt::Display) -> String {
    let mut text = format!("{cause:#}");
    if let Some((start, advice)) =
        ADVICE.iter().find_map(|(theirs, ours)| Some((text.find(theirs)?, ours)))
    {
        text.replace_range(start.., advice);
    }
    let is_prose = |line: &&str| !line.contains(" | ") && !line.starts_with('<');
    let lines: Vec<_> = text.lines().take_while(is_prose).map(str::trim).collect();
    format!("{:.400}", lines.join(" ").trim())
}

impl std::fmt::Debug for ConstraintCompiler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ConstraintCompiler").field(&self.0.tokenizer).finish()
    }
}

impl std::fmt::Debug for Constraint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Constraint").finish_non_exhaustive()
    }
}
