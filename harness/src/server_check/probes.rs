//! The prompts that a server is sent.

use anyhow::{Result, ensure};
use tokscope_engine::{ChatTemplate, Message, Tokenizer};
use tokscope_verify::logprobs::server::Route;

use crate::eval::SAMPLE_TEXT;

/// Digits, contractions and runs of spaces are where tokenizers differ.
const CODE: &str = "# Tide table, 14 March 1907. It isn't exact: 1,204 readings were lost.\n\
def tide(hour):\n    period = 12.42\n    return 3.5 * sin(hour / period)\n\n\ndef";
/// Far enough for the slow channels of RoPE to turn, and past the usual prefill chunk of 512.
const LONG: usize = 640;

pub struct Probe {
    pub label: String,
    /// For a plain completion, only the first one's content counts.
    pub turns: Vec<Message>,
    /// What the server should make of them.
    pub tokens: Vec<u32>,
}

/// The model's own way from text to tokens.
pub struct Prompter<'a> {
    pub tokenizer: &'a Tokenizer,
    /// Or why there is none.
    pub template: Result<ChatTemplate>,
    pub vocab_size: usize,
    pub context_length: usize,
}

impl Prompter<'_> {
    /// Those of at most `room` tokens, shortest first. `text` replaces the fixed ones.
    pub(super) fn probes(
        &self,
        route: Route,
        text: Option<&str>,
        room: usize,
    ) -> Result<Vec<Probe>> {
        let user = |text: &str| Message::new("user", text);
        let chats = match (text, route) {
            (Some(text), _) => vec![vec![user(text)]],
            (None, Route::Completions) => vec![
                // After a single token, attention has nothing to get wrong.
                vec![user("The")],
                vec![user(CODE)],
                vec![user(self.prose(room.min(LONG) / 4))],
                vec![user(self.prose(room.min(LONG)))],
            ],
            (None, Route::Chat) => vec![
                vec![user("Tell me a story about a lighthouse.")],
                vec![
                    user(self.prose(room.min(LONG) / 4)),
                    Message::new("assistant", "I have read it."),
                    user("Now tell it again in your own words."),
                ],
            ],
        };
        let mut probes = Vec::new();
        for turns in chats {
            let tokens = match (route, &self.template) {
                (Route::Completions, _) => self.tokenizer.encode(&turns[0].content)?,
                (Route::Chat, Ok(template)) => template.encode(&turns, self.tokenizer)?,
                (Route::Chat, Err(error)) => anyhow::bail!("{error:#}"),
            };
            ensure!(
                tokens.iter().all(|&token| (token as usize) < self.vocab_size),
                "the tokenizer gives a token outside this model's ids, 0 to {}",
                self.vocab_size - 1
            );
            if (1..=room).contains(&tokens.len()) {
                probes.push(Probe { label: String::new(), turns, tokens });
            }
        }
        ensure!(!probes.is_empty(), "no prompt has 1 to {room} tokens, which the context leaves");
        probes.sort_by_key(|probe| probe.tokens.len());
        let noun = if route == Route::Chat { "chat" } else { "completion" };
        probes.iter_mut().zip(1..).for_each(|(probe, it)| probe.label = format!("{noun} {it}"));
        Ok(probes)
    }

    /// The longest start of the prose that has at most so many tokens, and ends inside a sentence.
    fn prose(&self, tokens: usize) -> &'static str {
        let is_in_sentence = |end: &usize| SAMPLE_TEXT[..*end].ends_with(char::is_lowercase);
        let ends: Vec<_> =
            SAMPLE_TEXT.match_indices(' ').map(|it| it.0).filter(is_in_sentence).collect();
        let fits = |end: &usize| {
            self.tokenizer.encode(&SAMPLE_TEXT[..*end]).is_ok_and(|found| found.len() <= tokens)
        };
        &SAMPLE_TEXT[..ends[ends.partition_point(fits).saturating_sub(1)]]
    }
}
