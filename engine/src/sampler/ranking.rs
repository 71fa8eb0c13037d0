//! The likeliest tokens of a row of logits.

/// What is taken off every logit to give a log-probability.
pub(crate) fn log_sum(logits: &[f32]) -> f64 {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    f64::from(peak) + logits.iter().map(|logit| f64::from((logit - peak).exp())).sum::<f64>().ln()
}

/// The greatest logits with their tokens, in order.
pub(crate) fn likeliest(logits: &[f32], count: usize) -> Vec<(f32, u32)> {
    let mut best = Vec::new();
    keep_best(&mut best, logits, count.max(1));
    best.sort_unstable_by(likeliest_first);
    best.truncate(count);
    best
}

/// One pass over the logits, which rarely finds one above the worst kept so far.
pub(super) fn keep_best(candidates: &mut Vec<(f32, u32)>, logits: &[f32], count: usize) {
    let count = if count == 0 { logits.len() } else { count.min(logits.len()) };
    let mut floor = f32::NEG_INFINITY;
    candidates.clear();
    for (&logit, token) in logits.iter().zip(0..) {
        if logit > floor {
            candidates.push((logit, token));
            if candidates.len() == 2 * count {
                floor = candidates.select_nth_unstable_by(count - 1, likeliest_first).1.0;
                candidates.truncate(count);
            }
        }
    }
    if count < logits.len() {
        candidates.sort_unstable_by(likeliest_first);
        candidates.truncate(count);
    }
}

/// Ties go to the lower id, as with PyTorch's `argmax`.
pub(super) fn likeliest_first(a: &(f32, u32), b: &(f32, u32)) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}
