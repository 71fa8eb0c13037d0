//! The fields that say how tokens are picked, and how many.

use serde::Deserialize;
use serde_json::Value;
use tokscope_engine::{GenerateOptions, Sampling};

use super::Endpoint;
use super::fields::{Fields, OneOrMore};
use crate::refusal::{Refusal, Result};
use crate::shared::{Shared, random};

const MAX_TOP_LOGPROBS: i32 = 20;
const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;
/// OpenAI's default for completions.
const COMPLETION_TOKENS: usize = 16;

pub fn read(fields: &mut Fields, endpoint: Endpoint, shared: &Shared) -> Result<GenerateOptions> {
    let mut options = GenerateOptions::default();
    options.max_tokens = max_tokens(fields, endpoint)?.min(shared.settings.max_tokens);
    options.ignore_eos = fields.flag("ignore_eos")?;
    options.sampling = sampling(fields, shared)?;
    options.log_probabilities = logprobs(fields, endpoint)?;

    let expected = format!("up to {MOST_STOPS} texts of up to {LONGEST_STOP} bytes");
    let stops = fields.read("stop", expected, |value| {
        let stops = OneOrMore::<String>::deserialize(value).ok()?.into_list();
        (stops.len() <= MOST_STOPS && stops.iter().all(|it| it.len() <= LONGEST_STOP))
            .then_some(stops)
    })?;
    options.stop = stops.into_iter().flatten().filter(|stop| !stop.is_empty()).collect();
    Ok(options)
}

fn max_tokens(fields: &mut Fields, endpoint: Endpoint) -> Result<usize> {
    let (least, usual) = if endpoint == Endpoint::Completions {
        (0.0, COMPLETION_TOKENS)
    } else {
        (1.0, usize::MAX)
    };
    let newer =
        if endpoint == Endpoint::Responses { "max_output_tokens" } else { "max_completion_tokens" };
    let [newer, older] = [newer, "max_tokens"].map(|name| {
        let expected = format!("a whole number from {least}, or -1 for no limit");
        fields.read(name, expected, |value| match value.as_f64()? {
            -1.0 => Some(usize::MAX),
            count => (count.fract() == 0.0 && count >= least).then_some(count as usize),
        })
    });
    Ok(newer?.or(older?).unwrap_or(usual))
}

/// How many of the likeliest tokens come with each, if log-probabilities are wanted.
fn logprobs(fields: &mut Fields, endpoint: Endpoint) -> Result<Option<usize>> {
    if endpoint == Endpoint::Completions {
        fields.ignore_flag("logprobs", false);
        return Ok(fields.whole("logprobs", 0, MAX_TOP_LOGPROBS)?.map(|count| count as usize));
    }
    let count = fields.whole("top_logprobs", 0, MAX_TOP_LOGPROBS)?.unwrap_or(0) as usize;
    let is_wanted = match endpoint {
        // The other things that may be included belong to built-in tools and hidden reasoning.
        Endpoint::Responses => {
            let included = fields.get::<Vec<String>>("include", "a list of texts")?;
            count > 0 || included.iter().flatten().any(|it| it == "message.output_text.logprobs")
        }
        _ => fields.flag("logprobs")?,
    };
    if !is_wanted && count > 0 {
        return Err(Refusal::invalid("top_logprobs", "needs `logprobs` to be true"));
    }
    Ok(is_wanted.then_some(count))
}

fn sampling(fields: &mut Fields, shared: &Shared) -> Result<Sampling> {
    let mut sampling = shared.settings.sampling.clone();
    for (name, range, setting) in [
        ("temperature", 0.0..=2.0, &mut sampling.temperature),
        ("top_p", 0.0..=1.0, &mut sampling.top_p),
        ("min_p", 0.0..=1.0, &mut sampling.min_p),
        ("presence_penalty", -2.0..=2.0, &mut sampling.presence_penalty),
        ("frequency_penalty", -2.0..=2.0, &mut sampling.frequency_penalty),
    ] {
        *setting = fields.number(name, range)?.unwrap_or(*setting);
    }
    let top_k = fields.whole("top_k", -1, i32::MAX)?;
    sampling.top_k = top_k.map_or(sampling.top_k, |count| count.max(0) as usize);
    let [ours, theirs] =
        ["repetition_penalty", "repeat_penalty"].map(|it| fields.number(it, 0.01..=100.0));
    sampling.repetition_penalty = ours?.or(theirs?).unwrap_or(sampling.repetition_penalty);

    let vocab_size = shared.vocab_size;
    let expected = format!("token ids below {vocab_size}, each with a number from -100 to 100");
    let bias = fields.read("logit_bias", expected, |biases| {
        let each = biases.as_object()?.iter().map(|(token, bias)| {
            let token = token.parse::<u32>().ok().filter(|&it| (it as usize) < vocab_size)?;
            Some((token, bias.as_f64().filter(|it| it.abs() <= 100.0)? as f32))
        });
        each.collect()
    })?;
    sampling.logit_bias = bias.unwrap_or(sampling.logit_bias);

    let seed = |seed: &Value| {
        let signed =
            seed.as_i64().or(seed.as_f64().filter(|it| it.fract() == 0.0).map(|it| it as i64));
        match signed {
            // As in llama.cpp and vLLM.
            Some(-1) => Some(random()),
            _ => seed.as_u64().or(signed.map(i64::cast_unsigned)),
        }
    };
    sampling.seed = fields.read("seed", "a whole number", seed)?.unwrap_or_else(random);
    Ok(sampling)
}
