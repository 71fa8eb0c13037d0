//! The tokens of a trace, and their positions.

use anyhow::{Result, ensure};

/// The tokens that a trace was made from.
#[derive(Clone, Debug, PartialEq)]
#[doc(hidden)]
pub struct Sequence {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
}

impl Sequence {
    /// One more than the furthest position.
    pub fn reach(&self) -> usize {
        self.positions.iter().max().map_or(0, |&last| last as usize + 1)
    }

    pub fn new(tokens: Vec<u32>) -> Self {
        Self { positions: (0..).take(tokens.len()).collect(), tokens }
    }

    pub fn set_positions(&mut self, positions: &[u32]) -> Result<()> {
        let tokens = self.len();
        ensure!(
            positions.len() == tokens,
            "found {} positions for {tokens} tokens",
            positions.len()
        );
        self.positions = positions.to_vec();
        Ok(())
    }

    #[expect(clippy::len_without_is_empty, reason = "a trace has at least one token")]
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether the tokens start with `prompt` and go on past it.
    pub fn continues(&self, prompt: &[u32]) -> bool {
        (1..self.len()).contains(&prompt.len()) && self.tokens.starts_with(prompt)
    }

    /// Whether there is one token, or one over and over.
    pub fn is_uniform(&self) -> bool {
        self.tokens.iter().all(|token| *token == self.tokens[0])
    }
}
