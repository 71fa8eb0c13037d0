//! Generates for `run`, and shows what comes.

use anyhow::Result;
use serde_json::{Value, json};
use tokscope_engine::{
    ChatTemplate, Event, Finish, GenerateOptions, Generation, Message, Prompt, Session,
    SessionOptions, Tokenizer,
};

use super::Arguments;
use crate::cli::generation::Checked;
use crate::cli::options::compute_flags;
use crate::cli::template;
use crate::models::Located;
use crate::{console, shutdown};

pub struct Writer {
    pub session: Session,
    /// `None` unless this is a chat.
    template: Option<ChatTemplate>,
    pub options: GenerateOptions,
    pub streams: bool,
}

impl Writer {
    pub fn new(
        arguments: &Arguments,
        located: &Located,
        tokenizer: &Tokenizer,
        mut settings: SessionOptions,
        options: Checked<'_>,
    ) -> Result<Self> {
        let options = options.for_model(located, tokenizer)?;
        arguments.draft.apply(&mut settings)?;
        let engine = arguments.compute.engine(&located.model)?;
        let session = Session::new(engine, tokenizer.clone(), &settings)?;
        Ok(Self { session, template: settings.template, options, streams: !arguments.json })
    }

    pub fn answer(&mut self, messages: &[Message]) -> Result<Generation> {
        let answered = self.write(messages.into());
        // The session's error does not say whether the template was at fault.
        if let (Err(_), Some(template)) = (&answered, &self.template) {
            template::render(template, messages)?;
        }
        answered
    }

    /// Goes step by step, so that Ctrl-C in a chat also stops a prefill, which brings no token.
    /// It is cancelled too when the reader of standard output leaves.
    fn generate(&mut self, prompt: Prompt<'_>) -> Result<Generation> {
        let id = self.session.submit(prompt, &self.options)?;
        let mut has_reader = true;
        while has_reader && !shutdown::was_interrupted() {
            for (_, event) in self.session.step() {
                match event {
                    Event::Token(token) if self.streams => {
                        has_reader &= console::print(&token.text)?
                    }
                    Event::Finished(generation) => return Ok(generation?),
                    _ => {}
                }
            }
        }
        Ok(self.session.cancel(id).expect("it has not finished"))
    }

    pub fn write(&mut self, prompt: Prompt<'_>) -> Result<Generation> {
        let generation = self.generate(prompt)?;
        let never_began = generation.finish == Finish::Cancelled && generation.tokens.is_empty();
        if self.streams && !never_began {
            console::print_line("")?;
            let cached = generation.cached_tokens;
            let all = generation.prompt_tokens.len();
            console::note(format_args!(
                "{} prompt tokens{} at {:.1} tok/s, {} generated at {:.1} tok/s{} ({} --seed {})",
                all - cached,
                if cached > 0 { format!(" after {cached} cached") } else { String::new() },
                generation.prefill_tok_s(),
                generation.tokens.len(),
                generation.decode_tok_s(),
                match generation.drafted_tokens {
                    0 => String::new(),
                    drafted =>
                        format!(", {} of {drafted} guesses right", generation.accepted_tokens),
                },
                compute_flags(self.session.engine()),
                self.options.sampling.seed
            ));
        }
        self.warning(&generation).inspect(|warning| console::warn(warning));
        Ok(generation)
    }

    pub fn warning(&self, generation: &Generation) -> Option<String> {
        let is_constrained = self.options.constraint.is_some();
        match generation.finish {
            Finish::ContextFull => Some(format!(
                "stopped, since the context of {} tokens is full",
                self.session.context()
            )),
            Finish::MaxTokens if is_constrained => Some(format!(
                "stopped after {} tokens, so the output may not meet its constraint; raise -n",
                self.options.max_tokens
            )),
            Finish::StopString if is_constrained => {
                Some("stopped at a stop string, so the output may not meet its constraint".into())
            }
            _ => None,
        }
    }

    pub fn described(&self, generation: &Generation) -> Value {
        json!({
            "prompt_tokens": generation.prompt_tokens,
            "cached_tokens": generation.cached_tokens,
            "tokens": generation.tokens,
            "text": generation.text,
            "finish": generation.finish,
            "prefill_tok_s": generation.prefill_tok_s(),
            "decode_tok_s": generation.decode_tok_s(),
            "drafted_tokens": generation.drafted_tokens,
            "accepted_tokens": generation.accepted_tokens,
            "kv_type": self.session.engine().options().kv_type,
            "kernels": self.session.engine().options().kernels.name(),
            "device": self.session.engine().options().device,
            "adapter": self.session.engine().adapter(),
            "threads": self.session.engine().options().threads,
            "seed": self.options.sampling.seed,
        })
    }
}
