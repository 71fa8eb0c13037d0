//! How well a model predicts a text, and how much worse than its base.
//!
//! The method is llama-perplexity's: the tokens are cut into windows of one context each, and
//! only the second half of a window is scored, so that every prediction has some past. Bits per
//! byte count the whole text, since the halves are other passages under another tokenizer.

mod base_file;
mod bits;
mod text;

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use rayon::prelude::*;
use serde::Serialize;
use tokscope_engine::internal::vocabulary_difference;
use tokscope_engine::{Adapter, Device, Engine, Feed, KvType, Logits, Tokenizer};
use tokscope_verify::record::DEFAULT_CHUNK;

use crate::console;
use crate::statistics::{Estimate, percentile};
pub use base_file::write_base;
pub use bits::Compression;
pub use text::read_tokens;

pub static SAMPLE_TEXT: &str = include_str!(concat!(env!("OUT_DIR"), "/embedded/sample.txt"));
pub const SHORTEST_CONTEXT: usize = 8;

/// Each `_error` is the standard error of the figure before it.
#[derive(Debug, Serialize)]
pub struct Evaluation {
    pub perplexity: f64,
    pub perplexity_error: f64,
    #[serde(flatten)]
    pub compression: Compression,
    #[serde(flatten)]
    pub against_base: Option<Divergence>,
    pub tokens: usize,
    pub context: usize,
    pub kernels: &'static str,
    pub kv_type: KvType,
    pub device: Device,
    pub adapter: Option<Adapter>,
}

#[derive(Debug, Serialize)]
pub struct Divergence {
    pub base_perplexity: f64,
    pub base_perplexity_error: f64,
    pub perplexity_ratio: f64,
    pub perplexity_ratio_error: f64,
    pub kl_mean: f64,
    pub kl_mean_error: f64,
    pub kl_median: f64,
    pub kl_p90: f64,
    pub kl_p99: f64,
    pub kl_max: f64,
    pub top1_agreement: f64,
    pub top1_agreement_error: f64,
}

/// A text as one tokenizer reads it.
pub struct Text {
    pub tokenizer: Tokenizer,
    pub tokens: Vec<u32>,
    /// Tokens in a window.
    pub context: usize,
}

/// One prediction by both models.
struct Prediction {
    nll: f64,
    base_nll: f64,
    divergence: f64,
    same_top_token: bool,
}

/// Refuses a model and a base whose tokens differ. Either may have rows of padding that the other
/// lacks, if their tokenizers show that this is all.
pub fn check_vocabularies(sizes: [usize; 2], tokenizers: [Option<&Tokenizer>; 2]) -> Result<()> {
    let [ours, theirs] = sizes;
    let difference = match tokenizers {
        [Some(model), Some(base)] => vocabulary_difference([model, base], sizes),
        _ => (ours != theirs).then(|| "no tokenizer shows that the rest is padding".into()),
    };
    match difference {
        Some(difference) => bail!(
            "the model has {ours} tokens and the base has {theirs}, and {difference}; compare models with one vocabulary"
        ),
        None => Ok(()),
    }
}

/// Every window starts with `first`, if there is one. A last, shorter window is left out.
pub fn windows(
    tokens: &[u32],
    first: Option<u32>,
    context: usize,
) -> impl Iterator<Item = Vec<u32>> {
    tokens
        .chunks_exact(context)
        .map(move |window| [&[first.unwrap_or(window[0])], &window[1..]].concat())
}

/// Rows of padding that only one model has are left out of its softmax.
pub fn evaluate(
    model: &mut Engine,
    mut base: Option<&mut Engine>,
    text: &Text,
) -> Result<Evaluation> {
    let Text { tokenizer, tokens, context } = text;
    let width = model.model().config().vocab_size;
    let base_width = base.as_ref().map_or(width, |base| base.model().config().vocab_size);
    let vocab = width.min(base_width);
    ensure!(
        tokens.iter().all(|&token| (token as usize) < vocab),
        "the text has a token outside the model's {vocab}; use the model's own tokenizer"
    );
    let bar = console::step_progress("evaluating", tokens.len().div_ceil(*context));
    let mut lengths = HashMap::new();
    let mut length =
        |token| *lengths.entry(token).or_insert_with(|| tokenizer.bytes_of(token).len());
    let mut costs = Vec::new();
    let mut scored = Vec::new();
    let mut predictions = Vec::new();
    for original in tokens.chunks(*context) {
        let first = tokenizer.first_token();
        let window = [&[first.unwrap_or(original[0])], &original[1..]].concat();
        costs.push((if Some(original[0]) == first { 0 } else { length(original[0]) }, None));
        let last = window.len() - 1;
        // A last, shorter window counts only towards bits per byte.
        let half = if window.len() == *context { context / 2 } else { last };
        let mut ours = model.new_cache().with_limit(*context).reaching(*context);
        let mut theirs = match base.as_mut().filter(|_| half < last) {
            Some(base) => {
                let mut cache = base.new_cache().with_limit(*context).reaching(*context);
                base.forward(&mut cache, &window[..half])?;
                Some((base, cache))
            }
            None => None,
        };
        for part in [0..half, half..last] {
            for start in part.clone().step_by(DEFAULT_CHUNK) {
                let end = part.end.min(start + DEFAULT_CHUNK);
                let (inputs, targets) = (&window[start..end], &window[start + 1..=end]);
                let logits = model.step(&mut [Feed::new(&mut ours, inputs).logits(Logits::All)])?;
                let rows = logits.par_chunks(width).map(|row| &row[..vocab]).zip(targets);
                let nlls: Vec<f64> = rows.clone().map(|(row, &target)| nll(row, target)).collect();
                costs.extend(targets.iter().zip(&nlls).map(|(&it, &nll)| (length(it), Some(nll))));
                if start < half {
                    continue;
                }
                scored.extend(nlls);
                let Some((base, cache)) = &mut theirs else { continue };
                let base_logits = base.step(&mut [Feed::new(cache, inputs).logits(Logits::All)])?;
                predictions.par_extend(rows.zip(base_logits.par_chunks(base_width)).map(
                    |((row, &target), base_row)| compare(row, &base_row[..vocab], target as usize),
                ));
            }
        }
        bar.inc(1);
    }
    let finite = costs.iter().filter_map(|(_, nll)| *nll).all(f64::is_finite)
        && predictions.iter().all(|it| (it.base_nll + it.divergence).is_finite());
    ensure!(finite, "a model's logits are not finite; `tokscope verify` finds where that starts");
    let (perplexity, perplexity_error) = exponential(&scored);
    Ok(Evaluation {
        perplexity,
        perplexity_error,
        compression: Compression::of(&costs),
        against_base: base.is_some().then(|| summarize(&predictions)),
        tokens: scored.len(),
        context: *context,
        kernels: model.options().kernels.name(),
        kv_type: model.options().kv_type,
        device: model.options().device,
        adapter: model.adapter().cloned(),
    })
}

fn top_and_log_sum_exp(logits: &[f32]) -> (usize, f64) {
    let top_token = (0..logits.len())
        .fold(0, |best, token| if logits[token] > logits[best] { token } else { best });
    let peak = logits[top_token];
    let total: f64 = logits.iter().map(|&logit| f64::from((logit - peak).exp())).sum();
    (top_token, f64::from(peak) + total.ln())
}

/// The negative log-likelihood.
fn nll(logits: &[f32], target: u32) -> f64 {
    top_and_log_sum_exp(logits).1 - f64::from(logits[target as usize])
}

fn compare(logits: &[f32], base_logits: &[f32], target: usize) -> Prediction {
    let (top_token, log_sum_exp) = top_and_log_sum_exp(logits);
    let (base_top_token, base_log_sum_exp) = top_and_log_sum_exp(base_logits);
    let terms = logits.iter().zip(base_logits).map(|(&logit, &base_logit)| {
        let logprob = f64::from(logit) - log_sum_exp;
        let base_logprob = f64::from(base_logit) - base_log_sum_exp;
        base_logprob.exp() * (base_logprob - logprob)
    });
    Prediction {
        nll: log_sum_exp - f64::from(logits[target]),
        base_nll: base_log_sum_exp - f64::from(base_logits[target]),
        divergence: terms.sum(),
        same_top_token: top_token == base_top_token,
    }
}

/// Of the mean, with its standard error.
fn exponential(values: &[f64]) -> (f64, f64) {
    let Estimate { mean, error } = Estimate::of(values);
    (mean.exp(), mean.exp() * error)
}

fn summarize(predictions: &[Prediction]) -> Divergence {
    let column = |read: fn(&Prediction) -> f64| predictions.iter().map(read).collect::<Vec<_>>();
    let (base_perplexity, base_perplexity_error) = exponential(&column(|it| it.base_nll));
    let (perplexity_ratio, perplexity_ratio_error) =
        exponential(&column(|it| it.nll - it.base_nll));
    // Rounding can take a divergence of zero a hair below it.
    let divergences = column(|it| it.divergence.max(0.0));
    let kl = Estimate::of(&divergences);
    let agreement = Estimate::of(&column(|it| it.same_top_token.into()));
    let [kl_median, kl_p90, kl_p99, kl_max] =
        [0.5, 0.9, 0.99, 1.0].map(|share| percentile(&divergences, share).unwrap_or(0.0));
    Divergence {
        base_perplexity,
        base_perplexity_error,
        perplexity_ratio,
        perplexity_ratio_error,
        kl_mean: kl.mean,
        kl_mean_error: kl.error,
        kl_median,
        kl_p90,
        kl_p99,
        kl_max,
        top1_agreement: agreement.mean,
        top1_agreement_error: agreement.error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn divergence_is_from_the_base_to_the_model() {
        let prediction = compare(&[0.25f32.ln(), 0.75f32.ln()], &[3.0, 3.0], 0);
        approx::assert_relative_eq!(
            prediction.divergence,
            0.5 * (4.0f64 / 3.0).ln(),
            epsilon = 1e-6
        );
        approx::assert_relative_eq!(prediction.nll, 4f64.ln(), epsilon = 1e-6);
        assert!(!prediction.same_top_token);
    }
}
