//! The tokens that a model is calibrated on.

use tokscope_base::{Error, Result};
use tokscope_engine::{Message, Model, Tokenizer};

/// Prose, code, data and eleven other languages. Both texts are model-written.
const MIXED: &str = include_str!("../text/mixed.txt");
/// Questions with their answers, which get the model's chat template.
const CHATS: &str = include_str!("../text/chats.json");

const WINDOW: usize = 512;
/// How many short windows of the built-in text are mixed in. A little of each kind is enough.
const MIXED_IN: usize = 24;
const MIXED_IN_WINDOW: usize = 128;

/// Windows of text, each of which the model reads from its start.
#[derive(Clone, Debug)]
pub struct Calibration {
    pub(crate) windows: Vec<Vec<u32>>,
}

impl Calibration {
    /// The fewest tokens that are accepted.
    pub const FEWEST_TOKENS: usize = WINDOW;
    /// The usual limit on the windows of a text.
    pub const DEFAULT_CHUNKS: usize = 32;

    /// Up to `chunks` windows of 512 tokens, spread evenly over a text. Each starts with `first`, if
    /// the tokenizer has a beginning token. A model with a shorter context gets more, shorter windows.
    pub fn from_tokens(
        model: &Model,
        tokens: &[u32],
        first: Option<u32>,
        chunks: usize,
    ) -> Result<Self> {
        if tokens.len() < Self::FEWEST_TOKENS {
            return Err(Error::Argument(format!(
                "found {} tokens, expected at least {}, which is about 400 words; give a longer text",
                tokens.len() - usize::from(first.is_some() && tokens.first() == first.as_ref()),
                Self::FEWEST_TOKENS
            )));
        }
        let mut calibration = Self { windows: Vec::new() };
        calibration.add(model, tokens, first, chunks.max(1), WINDOW)?;
        Ok(calibration)
    }

    /// Up to `chunks` windows of the built-in text, and its chats.
    pub fn built_in(model: &Model, tokenizer: &Tokenizer, chunks: usize) -> Result<Self> {
        let tokens = tokenizer.encode(MIXED)?;
        Self::from_tokens(model, &tokens, tokenizer.first_token(), chunks)?
            .with_chats(model, tokenizer)
    }

    /// Adds about 5,000 tokens of the built-in text. Fitted to one kind of text alone, a model gains
    /// far less on other kinds.
    pub fn with_built_in(mut self, model: &Model, tokenizer: &Tokenizer) -> Result<Self> {
        let tokens = tokenizer.encode(MIXED)?;
        self.add(model, &tokens, tokenizer.first_token(), MIXED_IN, MIXED_IN_WINDOW)?;
        self.with_chats(model, tokenizer)
    }

    /// The tokens in all windows.
    pub fn token_count(&self) -> usize {
        self.windows.iter().map(Vec::len).sum()
    }

    /// About how much memory calibrating `model` on this text takes.
    pub fn memory_bytes(&self, model: &Model) -> usize {
        let graph = model.graph();
        let matmuls = || graph.nodes().iter().filter(|node| node.op.is_matmul());
        let input = matmuls().map(|node| graph[node.inputs[0]].width).max().unwrap_or(0);
        let columns = matmuls().map(|node| node.weights[0].columns()).max().unwrap_or(0);
        // The widest input and copies of the residual stream; a Hessian and the regression's copy.
        let per_token = input + 5 * graph.token_embedding().width;
        size_of::<f32>() * (self.token_count() * per_token + 2 * columns * columns)
    }

    /// The starts of `count` windows from all over the text.
    pub(crate) fn sample(&self, count: usize, len: usize) -> Vec<Vec<u32>> {
        spread(&self.windows, count)
            .map(|window| window[..len.min(window.len())].to_vec())
            .collect()
    }

    fn with_chats(mut self, model: &Model, tokenizer: &Tokenizer) -> Result<Self> {
        let chats: Vec<[String; 2]> = serde_json::from_str(CHATS).expect("the file is fixed");
        // A template that cannot show a plain chat is no reason to refuse the weights.
        let Ok(template) = model.chat_template() else { return Ok(self) };
        for [question, answer] in chats {
            let messages = [Message::new("user", question), Message::new("assistant", answer)];
            if let Ok(mut tokens) = template.encode(&messages, tokenizer) {
                tokens.truncate(WINDOW.min(model.config().context_length));
                self.add(model, &tokens, None, 1, tokens.len().max(1))?;
            }
        }
        Ok(self)
    }

    fn add(
        &mut self,
        model: &Model,
        tokens: &[u32],
        first: Option<u32>,
        count: usize,
        wanted_len: usize,
    ) -> Result<()> {
        let len = wanted_len.min(model.config().context_length);
        let all: Vec<_> = tokens.chunks_exact(len).collect();
        let chosen = spread(&all, count.saturating_mul(wanted_len) / len);
        self.windows.extend(chosen.map(|it| [&[first.unwrap_or(it[0])], &it[1..]].concat()));
        check_windows(model, &self.windows)
    }
}

/// Refuses windows that the model cannot read.
pub fn check_windows(model: &Model, windows: &[Vec<u32>]) -> Result<()> {
    let vocab_size = model.config().vocab_size;
    if let Some(token) = windows.iter().flatten().find(|&&token| token as usize >= vocab_size) {
        return Err(Error::Argument(format!(
            "found token {token}, but this model has only {vocab_size}; use its own tokenizer"
        )));
    }
    windows.iter().try_for_each(|window| model.check_reach(window.len()))
}

/// Up to `count` items, each from the middle of an equal share of them.
fn spread<T>(items: &[T], count: usize) -> impl Iterator<Item = &T> {
    let count = count.min(items.len());
    (0..count).map(move |share| &items[(2 * share + 1) * items.len() / (2 * count)])
}
