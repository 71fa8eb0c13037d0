use std::ops::ControlFlow;

use anyhow::Result;
use serde_json::json;
use tokscope_engine::{Finish, GenerateOptions, Sampler, Sampling};

use super::Outcome;
use super::options::{Compute, ModelChoice, TokenizerChoice};
use crate::console;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelChoice,
    /// The text to continue
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// The most tokens to generate
    #[arg(short = 'n', long, value_name = "N", default_value_t = GenerateOptions::default().max_tokens)]
    max_tokens: usize,
    #[command(flatten)]
    tokenizer: TokenizerChoice,
    /// Temperature; 0 is greedy
    #[arg(long, value_name = "X", default_value_t = Sampling::default().temperature, allow_negative_numbers = true)]
    temp: f32,
    /// Sample among this many tokens; 0 is all
    #[arg(long, value_name = "K", default_value_t = Sampling::default().top_k)]
    top_k: usize,
    /// Sample among the fewest tokens whose probabilities reach this sum
    #[arg(long, value_name = "P", default_value_t = Sampling::default().top_p, allow_negative_numbers = true)]
    top_p: f32,
    /// Seed for sampling [default: a new one, which is printed]
    #[arg(long)]
    seed: Option<u64>,
    /// Go on past the model's end token
    #[arg(long)]
    ignore_eos: bool,
    /// Print one JSON object at the end instead of streaming
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    compute: Compute,
}

impl Arguments {
    fn generate_options(&self) -> Result<GenerateOptions> {
        let mut options = GenerateOptions::default();
        (options.max_tokens, options.ignore_eos) = (self.max_tokens, self.ignore_eos);
        let sampling = &mut options.sampling;
        (sampling.temperature, sampling.top_k, sampling.top_p) =
            (self.temp, self.top_k, self.top_p);
        let clock = || std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.subsec_nanos().into());
        sampling.seed = self.seed.unwrap_or_else(clock);
        // A mistake here should not wait for a download.
        Sampler::new(sampling)?;
        Ok(options)
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    arguments.compute.check()?;
    let options = arguments.generate_options()?;
    let located = arguments.model.locate()?;
    let tokenizer = located.tokenizer(arguments.tokenizer.tokenizer.as_deref())?;
    let mut engine = arguments.compute.engine(&located.model)?;

    let (mut streamed, mut written) = (0, Ok(true));
    let generation = engine.generate(&tokenizer, &arguments.prompt, &options, |token| {
        if !arguments.json {
            streamed += token.text.len();
            written = console::print(token.text);
        }
        if matches!(written, Ok(true)) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    written?;

    let (kernels, threads, seed) =
        (engine.kernels().name(), engine.threads(), options.sampling.seed);
    let (prefill, decode) = (generation.prefill_tok_s(), generation.decode_tok_s());
    if arguments.json {
        console::print_json(&json!({
            "prompt_tokens": generation.prompt_tokens,
            "tokens": generation.tokens,
            "text": generation.text,
            "finish": generation.finish,
            "prefill_tok_s": prefill,
            "decode_tok_s": decode,
            "kernels": kernels,
            "threads": threads,
            "seed": seed,
        }))?;
    } else {
        console::print_line(&generation.text[streamed..])?;
        console::note(format_args!(
            "{} prompt tokens at {prefill:.1} tok/s, {} generated at {decode:.1} tok/s (--kernels {kernels} -t {threads} --seed {seed})",
            generation.prompt_tokens.len(),
            generation.tokens.len()
        ));
    }
    if generation.finish == Finish::ContextFull {
        console::warn(format_args!(
            "stopped at the end of the model's context of {} tokens",
            located.model.config().context_length
        ));
    }
    Ok(Outcome::Passed)
}
