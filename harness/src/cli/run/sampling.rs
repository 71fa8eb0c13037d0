//! The options that say what is generated.

use anyhow::Result;
use tokscope_engine::{GenerateOptions, Sampling};

#[derive(clap::Args)]
#[command(next_help_heading = "Generation")]
pub struct GenerationChoice {
    /// The most tokens to generate, in each turn
    #[arg(short = 'n', long, value_name = "N", default_value_t = GenerateOptions::default().max_tokens)]
    max_tokens: usize,
    /// Temperature; 0 is greedy
    #[arg(long, visible_alias = "temperature", value_name = "X", default_value_t = Sampling::default().temperature, allow_negative_numbers = true)]
    temp: f32,
    /// Sample among this many tokens; 0 is all
    #[arg(long, value_name = "K", default_value_t = Sampling::default().top_k)]
    top_k: usize,
    /// Sample among the fewest tokens whose probabilities reach this sum
    #[arg(long, value_name = "P", default_value_t = Sampling::default().top_p, allow_negative_numbers = true)]
    top_p: f32,
    /// Sample among tokens at least this share as likely as the likeliest
    #[arg(long, value_name = "P", default_value_t = 0.0, allow_negative_numbers = true)]
    min_p: f32,
    /// Above 1, tokens of the prompt and the output become less likely
    #[arg(
        long,
        alias = "repetition-penalty",
        value_name = "X",
        default_value_t = 1.0,
        allow_negative_numbers = true
    )]
    repeat_penalty: f32,
    /// Only the latest N tokens count for it [default: all]
    #[arg(long, value_name = "N")]
    repeat_last_n: Option<usize>,
    /// Taken off the logit of each token that is in the output
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    presence_penalty: f32,
    /// The same for each time that it is there
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    frequency_penalty: f32,
    /// End the output before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Seed for sampling [default: a new one, which is printed]
    #[arg(long)]
    seed: Option<u64>,
    /// Go on past the model's end token
    #[arg(long)]
    ignore_eos: bool,
}

impl GenerationChoice {
    /// Checks them too: a mistake should not wait for a download.
    pub fn options(&self) -> Result<GenerateOptions> {
        let mut options = GenerateOptions::default();
        (options.max_tokens, options.ignore_eos, options.stop) =
            (self.max_tokens, self.ignore_eos, self.stop.clone());
        let sampling = &mut options.sampling;
        (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p) =
            (self.temp, self.top_k, self.top_p, self.min_p);
        sampling.repetition_penalty = self.repeat_penalty;
        sampling.repetition_window = self.repeat_last_n.unwrap_or(usize::MAX);
        (sampling.presence_penalty, sampling.frequency_penalty) =
            (self.presence_penalty, self.frequency_penalty);
        let clock = || std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.subsec_nanos().into());
        sampling.seed = self.seed.unwrap_or_else(clock);
        options.check()?;
        Ok(options)
    }
}
