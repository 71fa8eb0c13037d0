//! A wrong way to attend, and what it may ask about the query.

use std::cell::Cell;

use super::softmax::Softmax;

/// One query's place in the run. It notes whether a rule depends on either end of the chunk.
pub(super) struct Step<'a> {
    pub token: usize,
    /// The first tokens of the chunks so far, the query's own last.
    starts: &'a [usize],
    end: usize,
    pub needs_start: Cell<bool>,
    pub needs_end: Cell<bool>,
    /// Whether more was asked than that a token comes before the end, which leaves it open.
    pub tells_end: Cell<bool>,
}

impl<'a> Step<'a> {
    pub fn new(token: usize, starts: &'a [usize], end: usize) -> Self {
        let [needs_start, needs_end, tells_end] = Default::default();
        Self { token, starts, end, needs_start, needs_end, tells_end }
    }

    pub fn starts(&self) -> &[usize] {
        self.needs_start.set(true);
        self.starts
    }

    pub fn start(&self) -> usize {
        self.starts()[self.starts.len() - 1]
    }

    pub fn end(&self) -> usize {
        self.needs_end.set(true);
        self.tells_end.set(true);
        self.end
    }

    /// A chunk's keys are all written before its queries run.
    pub fn is_written(&self, token: usize) -> bool {
        self.needs_end.set(self.needs_end.get() || token > self.token);
        token < self.end
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Half {
    Keys,
    Values,
}

/// A query head's request for one slot's key or value.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub half: Half,
    pub slot: usize,
    pub head: usize,
}

type Mask<'a> = Box<dyn Fn(&Step<'_>) -> Vec<usize> + 'a>;
type Count<'a> = Box<dyn Fn(&Step<'_>) -> usize + 'a>;
type Fetch<'a> = Box<dyn Fn(&Step<'_>, Request, &mut [f64]) + 'a>;

/// A wrong way to attend. What it leaves out is done rightly.
pub(super) struct Rule<'a> {
    pub text: String,
    /// The slots that a query sees.
    pub mask: Option<Mask<'a>>,
    /// How many slots of zeros it sees besides.
    pub padding: Option<Count<'a>>,
    /// Fills in what a slot holds, over zeros.
    pub fetch: Option<Fetch<'a>>,
    pub softmax: Softmax,
}

impl<'a> Rule<'a> {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), mask: None, padding: None, fetch: None, softmax: Softmax::Right }
    }

    pub fn seeing<I: IntoIterator<Item = usize>>(self, mask: impl Fn(&Step<'_>) -> I + 'a) -> Self {
        Self { mask: Some(Box::new(move |step| mask(step).into_iter().collect())), ..self }
    }

    pub fn padded(self, count: impl Fn(&Step<'_>) -> usize + 'a) -> Self {
        Self { padding: Some(Box::new(count)), ..self }
    }

    pub fn fetching(self, fetch: impl Fn(&Step<'_>, Request, &mut [f64]) + 'a) -> Self {
        Self { fetch: Some(Box::new(fetch)), ..self }
    }
}
