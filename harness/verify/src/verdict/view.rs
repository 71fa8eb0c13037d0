//! What decides how a report reads, and is no part of its JSON.

use tokscope_engine::Tokenizer;

use super::{Check, Report};

#[derive(Clone, Debug, Default)]
pub(crate) struct View {
    /// Errors pile up along the pass, so only the first failure names a fault.
    pub is_diff: bool,
    /// The model's, which may be more than the trace has.
    pub layer_count: Option<usize>,
    /// The trace is what is being judged, rather than the reference for our own engine.
    pub judges_trace: bool,
    /// The one of the report's notes that is about our fast path.
    pub fast_path_note: Option<String>,
    tokens: Vec<Token>,
}

#[derive(Clone, Debug)]
pub struct Token {
    pub id: u32,
    /// `None` without a tokenizer.
    pub text: Option<String>,
}

impl Token {
    pub fn new(id: u32, tokenizer: Option<&Tokenizer>) -> Self {
        let spelt = |bytes: Vec<u8>| {
            // A token may be part of a character.
            String::from_utf8(bytes).unwrap_or_else(|it| it.as_bytes().escape_ascii().to_string())
        };
        let text = tokenizer.map(|it| spelt(it.bytes_of(id))).filter(|text| !text.is_empty());
        Self { id, text }
    }
}

#[doc(hidden)]
impl Report {
    /// Gives the page the tokens' ids and, with a tokenizer, their text.
    pub fn with_tokens(mut self, ids: &[u32], tokenizer: Option<&Tokenizer>) -> Self {
        self.view.tokens = ids.iter().map(|&id| Token::new(id, tokenizer)).collect();
        self
    }

    /// Empty unless they were [given](Self::with_tokens).
    pub fn tokens(&self) -> &[Token] {
        &self.view.tokens
    }

    /// Says that the trace is another engine's, so that our own kernels are beside the point.
    pub fn judging_the_trace(mut self) -> Self {
        self.view.judges_trace = true;
        self
    }

    pub fn is_diff(&self) -> bool {
        self.view.is_diff
    }

    /// Whether the table, the plots and the text speak of our own kernels.
    pub fn shows_kernels(&self) -> bool {
        let kernel_failed = self.failures().iter().any(|it| it.check == Some(Check::Kernel))
            || self.hooks.iter().flat_map(|it| &it.kernel).any(|score| score.fails());
        self.kernels.is_some() && (!self.view.judges_trace || kernel_failed)
    }

    pub fn shown_notes(&self) -> impl Iterator<Item = &String> {
        let hidden = self.view.fast_path_note.as_ref().filter(|_| !self.shows_kernels());
        self.notes.iter().filter(move |note| Some(*note) != hidden)
    }
}
