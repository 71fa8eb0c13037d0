//! Predicts a model's speed on a board that nobody has measured.
//!
//! A pass has to read its bytes and to spend its cycles. At best the two overlap wholly, and at worst
//! they add up, and each takes longer than on paper. docs/predict.md has the method and its errors.

pub mod boards;
mod cycles;

use crate::bench::plan::{GENERATED_TOKENS, PROMPT_TOKENS};
use crate::bench::results::Phase;
use crate::bench::workload::{Run, Workload};
use crate::statistics::Range;
use boards::BoardSpec;

pub const CAVEAT: &str = "No prediction has been checked against tokscope on a real board. Other engines' \
    published speeds mostly agree in decode, but are up to several times lower in prefill.";
/// A prompt passes through the weights in steps of this many tokens.
const PREFILL_STEP: usize = 128;
/// A value of a norm, an activation or a state costs about as much as this many f32 multiply-adds.
const MACS_PER_VALUE: f64 = 8.0;
/// For starting an operation and waiting for its threads.
const CYCLES_PER_NODE: f64 = 1000.0;
/// How much longer than on paper the reading may take.
const READING_MARGIN: f64 = 1.5;

/// To two digits, since a third would claim too much.
pub fn rounded(range: Range) -> String {
    let [low, high] = [range.low, range.high].map(|speed| {
        let exponent = speed.log10().floor() - 1.0;
        let step = 10f64.powf(exponent);
        format!("{:.*}", (-exponent).clamp(0.0, 6.0) as usize, (speed / step).round() * step)
    });
    format!("{low} to {high}")
}

/// Tokens a second on all of the board's cores, with the model in memory.
pub fn speed(
    workload: &Workload,
    kv_type: &str,
    board: &BoardSpec,
    (phase, tokens, depth): (Phase, usize, usize),
) -> Range {
    let run = match phase {
        Phase::Prefill => Run { tokens, depth, passes: tokens.div_ceil(PREFILL_STEP), logits: 1 },
        Phase::Decode => Run { tokens, depth, passes: tokens, logits: tokens },
    };
    let core = board.core;
    let matmuls = workload.matmuls.iter().map(|it| {
        it.macs(run) * core.matmul(if it.for_logits { Phase::Decode } else { phase }, &it.dtype)
    });
    let attention =
        workload.attention.iter().map(|it| it.macs(run) * core.attention(phase, kv_type));
    let values = tokens as f64 * (workload.other_values as f64 + workload.state_bytes as f64 / 4.0);
    let shared = matmuls.chain(attention).sum::<f64>()
        + values * MACS_PER_VALUE * core.matmul(Phase::Prefill, "F32");
    let serial = run.passes as f64 * workload.nodes.max(1) as f64 * CYCLES_PER_NODE;
    let computing = (shared / board.cores as f64 + serial) / (board.ghz * 1e9);
    let reading = workload.bytes_read(run) / board.bandwidth;
    let high = tokens as f64 / (core.margins.0 * computing).max(reading);
    let low = tokens as f64 / (core.margins.1 * computing + READING_MARGIN * reading);
    Range { low, middle: (low * high).sqrt(), high }
}

/// Decode at the end of a context, where it is slowest.
pub fn last_tokens(context: usize) -> (Phase, usize, usize) {
    let tokens = GENERATED_TOKENS.min(context).max(1);
    (Phase::Decode, tokens, context.saturating_sub(tokens))
}

/// A prompt that leaves the context room.
pub fn prompt(context: usize) -> (Phase, usize, usize) {
    (Phase::Prefill, PROMPT_TOKENS.min(context).max(1), 0)
}
