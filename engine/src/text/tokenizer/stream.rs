//! Turns tokens into text one at a time.

use tokscope_base::Result;

use super::Tokenizer;

/// Tokens kept as context: decoders treat the start of a text specially, by dropping a space.
const CONTEXT: usize = 6;

/// Gives the text of each new token, holding back a character until all of its bytes have come.
#[derive(Debug)]
pub struct TextStream {
    tokenizer: Tokenizer,
    /// Some tokens whose text has been given, then those held back.
    window: Vec<u32>,
    given_tokens: usize,
    given_text: String,
}

impl TextStream {
    /// A stream of the text that follows `prompt`.
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32]) -> Result<Self> {
        let mut stream = Self {
            tokenizer: tokenizer.clone(),
            window: prompt.to_vec(),
            given_tokens: 0,
            given_text: String::new(),
        };
        stream.mark_given()?;
        Ok(stream)
    }

    /// The text that `token` completes, which may be none.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.window.push(token);
        let text = self.held_back()?;
        // A character has four bytes at most; what stays broken for longer will not mend.
        let may_mend = self.window.len() - self.given_tokens < 16;
        if text.ends_with(char::REPLACEMENT_CHARACTER) && may_mend {
            return Ok(String::new());
        }
        self.mark_given()?;
        Ok(text)
    }

    /// What is still held back, with U+FFFD for an unfinished character.
    pub fn held_back(&self) -> Result<String> {
        let text = self.tokenizer.decode(&self.window)?;
        match text.strip_prefix(&self.given_text) {
            Some(new) => Ok(new.to_owned()),
            // A broken byte can spoil the whole run of byte tokens before it.
            None => self.tokenizer.decode(&self.window[self.given_tokens..]),
        }
    }

    /// Shortens the window to a context that starts on a whole character, where there is one.
    fn mark_given(&mut self) -> Result<()> {
        let latest = self.window.len().saturating_sub(CONTEXT);
        let mut start = latest;
        self.given_text = self.tokenizer.decode(&self.window[start..])?;
        while self.given_text.starts_with(char::REPLACEMENT_CHARACTER)
            && start > latest.saturating_sub(3)
        {
            start -= 1;
            self.given_text = self.tokenizer.decode(&self.window[start..])?;
        }
        self.window.drain(..start);
        self.given_tokens = self.window.len();
        Ok(())
    }
}
