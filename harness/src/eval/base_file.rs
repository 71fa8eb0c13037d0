//! A model's logprobs in the file that `llama-perplexity --kl-divergence-base` reads, so that
//! another engine can be scored on our tokens, and against our run of the original.
//!
//! All is little-endian: `_logits_`; the context, the vocabulary's size and the number of windows,
//! as u32; every window's tokens; then each scored prediction. That is a step and a lowest logprob
//! as f32, and for each token a u16 of steps above the lowest, padded to an even count.

use std::io::Write;

use anyhow::{Result, ensure};
use tokscope_engine::{Engine, Feed, Logits};
use tokscope_verify::record::DEFAULT_CHUNK;

use super::windows;

/// Readers leave out logprobs below -16, so what is clipped must lie below that.
const RANGE: f32 = 20.0;

/// The windows, and the predictions in each, are those of [`super::evaluate`].
pub fn write_base(
    engine: &mut Engine,
    tokens: &[u32],
    first: Option<u32>,
    context: usize,
    file: &mut impl Write,
) -> Result<()> {
    let vocab_size = engine.model().config().vocab_size;
    let windows: Vec<_> = windows(tokens, first, context).collect();
    let header = [context, vocab_size, windows.len()].map(|count| count as u32);
    let numbers = header.iter().chain(windows.iter().flatten());
    file.write_all(b"_logits_")?;
    file.write_all(&Vec::from_iter(numbers.flat_map(|number| number.to_le_bytes())))?;
    for window in &windows {
        let mut cache = engine.new_cache().with_limit(context).reaching(context);
        let (past, scored) = window.split_at(context / 2);
        engine.forward(&mut cache, past)?;
        for inputs in scored[..scored.len() - 1].chunks(DEFAULT_CHUNK) {
            let logits = engine.step(&mut [Feed::new(&mut cache, inputs).logits(Logits::All)])?;
            for row in logits.chunks(vocab_size) {
                file.write_all(&encode(row)?)?;
            }
        }
    }
    Ok(())
}

fn encode(logits: &[f32]) -> Result<Vec<u8>> {
    let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = logits.iter().map(|&logit| f64::from((logit - peak).exp())).sum();
    ensure!(total.is_finite(), "the original's logits are not finite");
    let step = RANGE / f32::from(u16::MAX);
    let lowest = -RANGE - total.ln() as f32;
    let mut bytes = [step, lowest].map(f32::to_le_bytes).concat();
    // The cast clips at zero.
    let levels = logits.iter().map(|&logit| ((logit - peak + RANGE) / step).round() as u16);
    bytes.extend(levels.flat_map(u16::to_le_bytes));
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prediction_reads_back_as_its_logprobs() {
        let bytes = encode(&[7.0 + 0.25f32.ln(), 7.0 + 0.75f32.ln(), -90.0]).unwrap();
        let (scales, levels) = bytes.split_at(8);
        let [step, lowest] = [0, 1].map(|at| f32::from_le_bytes(scales.as_chunks().0[at]));
        let levels = levels.as_chunks().0.iter().map(|&level| f32::from(u16::from_le_bytes(level)));
        let logprobs: Vec<_> = levels.map(|level| lowest + step * level).collect();
        approx::assert_abs_diff_eq!(logprobs[0], 0.25f32.ln(), epsilon = step);
        approx::assert_abs_diff_eq!(logprobs[1], 0.75f32.ln(), epsilon = 1e-5);
        assert!(logprobs[2] < -16.0 && logprobs.len() == 4);
    }
}
