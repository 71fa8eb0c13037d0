//! Turns a sequence's tokens into text, and into the parts of a message.

use tokscope_base::Result;

use super::request::{Finish, GenerateOptions};
use super::stop_strings::StopStrings;
use crate::text::chat::Message;
use crate::text::response::parser::Parser;
use crate::text::tokenizer::{TextStream, Tokenizer};
use crate::text::tools::Part;

pub(super) struct Output {
    tokenizer: Tokenizer,
    stream: TextStream,
    stops: StopStrings,
    parser: Option<Parser>,
    pub text: String,
    pub message: Message,
}

impl Output {
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32], options: &GenerateOptions) -> Result<Self> {
        Ok(Self {
            tokenizer: tokenizer.clone(),
            stream: TextStream::new(tokenizer, prompt)?,
            stops: StopStrings::new(&options.stop),
            parser: options.reading.as_ref().map(Parser::new),
            text: String::new(),
            message: Message::new("assistant", ""),
        })
    }

    /// A stop string must not cut a tool call.
    pub fn drop_stop_strings(&mut self) {
        self.stops.clear();
    }

    /// What a token adds; an end token is `None`. A stop string changes `finish`.
    pub fn push(
        &mut self,
        token: Option<u32>,
        finish: &mut Option<Finish>,
    ) -> Result<(String, Vec<Part>)> {
        let mut piece = token.map(|token| self.stream.push(token)).transpose()?.unwrap_or_default();
        if finish.is_some() {
            piece += &self.stream.held_back()?;
        }
        let name = token.and_then(|token| self.tokenizer.special_name(token));
        let (mut text, is_stopped) = self.stops.push(&piece, &name.unwrap_or_default());
        if is_stopped {
            *finish = Some(Finish::StopString);
        } else if finish.is_some() {
            text += &self.stops.held();
        }
        let parts = match &mut self.parser {
            Some(parser) => {
                parser.push(token, &piece);
                parser.release(text.len(), finish.map(|finish| finish == Finish::EndToken))
            }
            None => Part::merged(vec![Part::Content(text.clone())]),
        };
        self.text += &text;
        parts.iter().for_each(|part| self.message.push(part));
        Ok((text, parts))
    }
}
