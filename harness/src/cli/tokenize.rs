use anyhow::{Result, bail};
use serde_json::json;
use tokscope_engine::{TextStream, Tokenizer};

use super::Outcome;
use super::options::ModelChoice;
use super::prompt::{self, Prompt, PromptChoice};
use crate::console;

/// The most tokens that are decoded or printed at once: as text they take many times their size.
const BATCH: usize = 1 << 16;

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
    let prompt = arguments.prompt.read()?;
    let located = arguments.model.locate()?;
    let prompt = arguments.prompt.suited_to(&located, prompt)?;
    let tokenizer = arguments.prompt.text.tokenizer(&located)?;
    let (tokens, text) = match prompt {
        Prompt::Text(text) => (prompt::encode_text(&tokenizer, &text, usize::MAX)?, text),
        Prompt::Conversation(messages) => {
            let template = arguments.prompt.text.template(&located, &tokenizer)?;
            let text = super::template::render(&template, &messages)?;
            (template.encode(&messages, &tokenizer)?, text)
        }
        Prompt::Opening(_) => bail!("found no message from the user; give -p TEXT or -f FILE"),
    };
    if arguments.json {
        console::print(&format!("{{\n  \"text\": {},\n", json!(text)))?;
        console::print(&format!("  \"decoded\": {},\n", json!(decoded(&tokenizer, &tokens)?)))?;
        console::print("  \"tokens\": [")?;
    }
    for (index, batch) in tokens.chunks(BATCH).enumerate() {
        let ids: Vec<_> = batch.iter().map(u32::to_string).collect();
        console::print(&format!("{}{}", if index > 0 { "," } else { "" }, ids.join(",")))?;
    }
    console::print_line(if arguments.json { "]\n}" } else { "" })?;
    Ok(Outcome::Passed)
}

fn decoded(tokenizer: &Tokenizer, tokens: &[u32]) -> Result<String> {
    if tokens.len() <= BATCH {
        return Ok(tokenizer.decode(tokens)?);
    }
    let mut stream = TextStream::new(tokenizer, &[])?;
    let text = tokens.iter().map(|&token| stream.push(token)).collect::<Result<String, _>>()?;
    Ok(text + &stream.held_back()?)
}
