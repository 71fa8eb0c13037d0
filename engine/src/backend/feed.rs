//! What a step is given for one sequence.

use super::cache::KvCache;

/// Which tokens of a [`Feed`] get logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logits {
    /// None: the tokens only fill the cache.
    None,
    /// The last, which is all that generation needs.
    Last,
    /// Every token.
    All,
}

/// The next tokens of one sequence. A step takes one feed for each sequence in the batch.
#[derive(Debug)]
pub struct Feed<'a> {
    pub(crate) cache: &'a mut KvCache,
    pub(crate) tokens: &'a [u32],
    pub(crate) positions: Option<&'a [u32]>,
    pub(crate) logits: Logits,
    pub(crate) is_disposable: bool,
}

impl<'a> Feed<'a> {
    /// Appends `tokens` to `cache`, asking for the last one's logits.
    pub fn new(cache: &'a mut KvCache, tokens: &'a [u32]) -> Self {
        Self { cache, tokens, positions: None, logits: Logits::Last, is_disposable: false }
    }

    /// Chooses which tokens get logits.
    pub fn logits(self, logits: Logits) -> Self {
        Self { logits, ..self }
    }

    /// Gives each token a position for the rotary or the learned embedding, in place of its index in the cache.
    pub fn positions(self, positions: &'a [u32]) -> Self {
        Self { positions: Some(positions), ..self }
    }

    /// A step with taps copies a recurrent state first, in case a hook fails. This spares that copy,
    /// and such a failure then has the cache computed again.
    #[doc(hidden)]
    pub fn disposable(self) -> Self {
        Self { is_disposable: true, ..self }
    }

    /// Where the tokens go in the cache, once it has grown for them.
    pub(crate) fn slots(&self) -> std::ops::Range<usize> {
        self.cache.len() - self.tokens.len()..self.cache.len()
    }

    pub(crate) fn rows_with_logits(&self) -> usize {
        match self.logits {
            Logits::None => 0,
            Logits::Last => 1,
            Logits::All => self.tokens.len(),
        }
    }
}
