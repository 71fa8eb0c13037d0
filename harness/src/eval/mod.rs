//! How much worse a model predicts a text than its base does.
//!
//! The method is llama-perplexity's: the tokens are cut into windows of one context each, and
//! only the second half of a window is scored, so that every prediction has some past.

mod base_file;
mod text;

use anyhow::{Result, bail, ensure};
use rayon::prelude::*;
use serde::Serialize;
use tokscope_engine::internal::vocabulary_difference;
use tokscope_engine::{Engine, EngineOptions, Feed, KvType, Logits, Tokenizer};

use crate::console;
use crate::statistics::{Estimate, percentile};
pub use base_file::write_base;
pub use text::read_tokens;
use tokscope_verify::record::DEFAULT_CHUNK;

pub static SAMPLE_TEXT: &str = include_str!(concat!(env!("OUT_DIR"), "/embedded/sample.txt"));
pub const SHORTEST_CONTEXT: usize = 8;

/// Each `_error` is the standard error of the figure before it.
#[derive(Debug, Serialize)]
pub struct Evaluation {
    pub perplexity: f64,
    pub perplexity_error: f64,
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
    pub tokens: usize,
    pub context: usize,
    pub kernels: &'static str,
    pub kv_type: KvType,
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
    engines: [&mut Engine; 2],
    tokens: &[u32],
    first: Option<u32>,
    context: usize,
) -> Result<Evaluation> {
    let [model, base] = engines;
    let width = model.model().config().vocab_size;
    let base_width = base.model().config().vocab_size;
    let vocab = width.min(base_width);
    let bar = console::step_progress("evaluating", tokens.len() / context);
    let mut predictions = Vec::new();
    for window in windows(tokens, first, context) {
        let mut ours = model.new_cache().with_limit(context).reaching(context);
        let mut theirs = base.new_cache().with_limit(context).reaching(context);
        let (past, scored) = window.split_at(context / 2);
        model.forward(&mut ours, past)?;
        base.forward(&mut theirs, past)?;
        for (inputs, targets) in
            scored[..scored.len() - 1].chunks(DEFAULT_CHUNK).zip(scored[1..].chunks(DEFAULT_CHUNK))
        {
            ensure!(
                targets.iter().all(|&token| (token as usize) < vocab),
                "the text has a token outside the model's {vocab}; use the model's own tokenizer"
            );
            let logits = model.step(&mut [Feed::new(&mut ours, inputs).logits(Logits::All)])?;
            let base_logits =
                base.step(&mut [Feed::new(&mut theirs, inputs).logits(Logits::All)])?;
            let rows =
                logits.par_chunks(width).zip(base_logits.par_chunks(base_width)).zip(targets);
            predictions.par_extend(rows.map(|((logits, base_logits), &target)| {
                compare(&logits[..vocab], &base_logits[..vocab], target as usize)
            }));
        }
        bar.inc(1);
    }
    let finite = predictions.iter().all(|it| (it.nll + it.base_nll + it.divergence).is_finite());
    ensure!(finite, "a model's logits are not finite; `tokscope verify` finds where that starts");
    Ok(summarize(&predictions, context, model.options()))
}

fn compare(logits: &[f32], base_logits: &[f32], target: usize) -> Prediction {
    let top_and_log_sum_exp = |logits: &[f32]| {
        let top_token = (0..logits.len())
            .fold(0, |best, token| if logits[token] > logits[best] { token } else { best });
        let peak = logits[top_token];
        let total: f64 = logits.iter().map(|&logit| f64::from((logit - peak).exp())).sum();
        (top_token, f64::from(peak) + total.ln())
    };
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

fn summarize(predictions: &[Prediction], context: usize, options: &EngineOptions) -> Evaluation {
    let column = |read: fn(&Prediction) -> f64| predictions.iter().map(read).collect::<Vec<_>>();
    let exponential = |read| {
        let Estimate { mean, error } = Estimate::of(&column(read));
        (mean.exp(), mean.exp() * error)
    };
    let (perplexity, perplexity_error) = exponential(|it| it.nll);
    let (base_perplexity, base_perplexity_error) = exponential(|it| it.base_nll);
    let (perplexity_ratio, perplexity_ratio_error) = exponential(|it| it.nll - it.base_nll);
    // Rounding can take a divergence of zero a hair below it.
    let divergences = column(|it| it.divergence.max(0.0));
    let kl = Estimate::of(&divergences);
    let agreement = Estimate::of(&column(|it| it.same_top_token.into()));
    let [kl_median, kl_p90, kl_p99, kl_max] =
        [0.5, 0.9, 0.99, 1.0].map(|share| percentile(&divergences, share).unwrap_or(0.0));
    Evaluation {
        perplexity,
        perplexity_error,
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
        tokens: predictions.len(),
        context,
        kernels: options.kernels.name(),
        kv_type: options.kv_type,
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
