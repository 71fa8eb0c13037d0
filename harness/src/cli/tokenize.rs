use anyhow::{Result, bail};
use serde_json::json;

use super::Outcome;
use super::options::ModelChoice;
use super::prompt::{self, Prompt, PromptChoice};
use crate::console;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelChoice,
    #[command(flatten)]
    prompt: PromptChoice,
    /// Print one JSON object, with the text as well
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let (prompt, located) = (arguments.prompt.read()?, arguments.model.locate()?);
    let tokenizer = arguments.prompt.text.tokenizer(&located)?;
    let (tokens, text) = match prompt {
        Prompt::Text(text) => (prompt::encode_text(&tokenizer, &text)?, text),
        Prompt::Conversation(messages) => {
            let template = arguments.prompt.text.template(&located, &tokenizer)?;
            (template.encode(&messages, &tokenizer)?, template.render(&messages)?)
        }
        Prompt::Opening(_) => bail!("found no message from the user; give -p TEXT or -f FILE"),
    };
    match arguments.json {
        true => console::print_json(
            &json!({"text": text, "decoded": tokenizer.decode(&tokens)?, "tokens": tokens}),
        )?,
        false => {
            console::print_line(tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(","))?
        }
    }
    Ok(Outcome::Passed)
}
