//! Tokenizes a long text a window at a time, since tokenizing takes up to 250 times a text's size.
//!
//! No place is safe to cut at for every tokenizer, and a text may have no spaces or line breaks.
//! So windows overlap, and two are joined only where both read the overlap as the same tokens.

use tokscope_base::{Error, Result};

use super::Tokenizer;

/// From the start of one window to that of the next. It has many divisors, so that in a long run
/// of one character the next window usually starts in step with the tokens.
const STRIDE: usize = 26_880;
/// Several times the longest real token.
const OVERLAP: usize = 2048;
/// Starts of the next window that are tried before this one is made wider.
const TRIED_STARTS: usize = 256;
const WIDEST_STRIDE: usize = 16 * STRIDE;
/// A text that is no longer than this is tokenized at once.
pub(super) const SHORT_TEXT: usize = 2 * (STRIDE + OVERLAP);

/// Gives the tokens of [`Tokenizer::encode_plain`] for a text that comes in parts.
#[derive(Debug)]
pub struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    /// From the start of the current window.
    text: String,
    stride: usize,
    /// The current window's tokens, if they are known.
    window: Option<Vec<u32>>,
    /// How many of them stand for text that the window before has covered.
    covered: usize,
}

/// Where the next window takes over.
struct Seam {
    start: usize,
    /// The tokens at the end of this window that the next one has too.
    shared: usize,
    next_window: Vec<u32>,
    covered: usize,
}

impl<'a> Encoder<'a> {
    /// An encoder at the start of a text.
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, text: String::new(), stride: STRIDE, window: None, covered: 0 }
    }

    /// Takes more text, and appends to `tokens` those that no later text can change.
    pub fn push(&mut self, text: &str, tokens: &mut Vec<u32>) -> Result<()> {
        self.text.push_str(text);
        while self.text.len() > self.stride + STRIDE + 2 * OVERLAP {
            let end = self.text.floor_char_boundary(self.stride + OVERLAP);
            let window = self.window.take().map_or_else(|| self.encode(0, end), Ok)?;
            if let Some(seam) = self.seam(&window, end)? {
                tokens.extend(&window[self.covered..window.len() - seam.shared]);
                self.text.drain(..seam.start);
                self.window = Some(seam.next_window);
                self.covered = seam.covered;
                self.stride = STRIDE;
            } else if self.stride < WIDEST_STRIDE {
                self.stride *= 2;
            } else {
                return Err(Error::Argument(format!(
                    "cannot tokenize the text: over {WIDEST_STRIDE} bytes of it are read as one piece; break it up"
                )));
            }
        }
        Ok(())
    }

    /// Appends the tokens that remain at the end of the text.
    pub fn finish(self, tokens: &mut Vec<u32>) -> Result<()> {
        tokens.extend(self.encode(0, self.text.len())?.into_iter().skip(self.covered));
        Ok(())
    }

    fn encode(&self, start: usize, end: usize) -> Result<Vec<u32>> {
        self.tokenizer.encode_at_once(&self.text[start..self.text.floor_char_boundary(end)], false)
    }

    fn seam(&self, window: &[u32], end: usize) -> Result<Option<Seam>> {
        let starts = (self.stride..).filter(|&start| self.text.is_char_boundary(start));
        for start in starts.take(TRIED_STARTS) {
            // Only its first few tokens may differ, for the lack of what came before.
            let overlap = self.encode(start, end)?;
            let pairs = overlap.iter().rev().zip(window.iter().skip(self.covered).rev());
            let shared = pairs.take_while(|(ours, theirs)| ours == theirs).count();
            let covered = overlap.len() - shared;
            if covered > overlap.len() / 4 {
                continue;
            }
            // And the text after `end` may change only its last ones.
            let next_window = self.encode(start, start + STRIDE + OVERLAP)?;
            let holds = next_window.starts_with(&overlap[..overlap.len().div_ceil(2)]);
            return Ok(holds.then_some(Seam { start, shared, next_window, covered }));
        }
        Ok(None)
    }
}
