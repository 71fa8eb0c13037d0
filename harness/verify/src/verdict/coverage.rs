//! The parts of "what could not have shown" that `verify` and `diff` say alike.

use tokscope_trace::Sequence;
use tokscope_trace::Trace;
use tokscope_trace::order::layer_of;
use tokscope_trace::unmatched::Missing;

use super::Report;
use crate::statistics::median;

/// Over several operations, a fault in one is diluted: a dropped bias or a wrong attention scale
/// can move a layer's output by less than this.
pub const WIDEST_LIMIT_OVER_A_SPAN: f64 = 0.05;
/// At one operation, most faults move a row by more than this.
pub const WIDEST_LIMIT_AT_AN_OPERATION: f64 = 0.25;
/// A wrong epsilon, or another form of GELU, moves a row by about this much.
const SMALL_FAULT: f64 = 0.002;

/// What one token, or one token repeated, leaves untested in attention.
pub fn uniform_tokens(sequence: &Sequence) -> Option<String> {
    let tokens = if sequence.len() == 1 { "only one token" } else { "all tokens alike" };
    sequence.is_uniform().then(|| {
        format!("with {tokens}, attention returns the same value whatever its scores, so a wrong scale, mask or KV cache cannot show; use several different tokens")
    })
}

/// A window of `tokens` that the sequence never fills, in a model whose context can.
pub fn unreached_window(sequence: &Sequence, tokens: usize, context: usize) -> Option<String> {
    (sequence.len()..context).contains(&tokens).then(|| {
        format!("the trace does not reach the edge of the sliding window, so that is untested; it takes over {tokens} tokens")
    })
}

/// A note if the limits of the hooks that pass would hide a small fault.
pub fn small_faults(limits: impl Iterator<Item = f64>) -> Option<String> {
    let typical = median(&Vec::from_iter(limits)).filter(|&it| it > SMALL_FAULT)?;
    Some(format!(
        "a typical limit here is {} of a row; a smaller fault, such as a wrong norm epsilon, needs a trace in f32",
        percent(typical)
    ))
}

/// Such as "layers.0.ffn_out to layers.0.resid_post, layers 1 to 29, final_norm, logits".
/// `all` is in the order of the pass.
pub fn describe_hooks(all: &[&str], is_chosen: impl Fn(&str) -> bool) -> String {
    const MOST_PARTS: usize = 6;
    let mut parts = Vec::new();
    let layers: Vec<_> =
        all.chunk_by(|a, b| layer_of(a).is_some() && layer_of(a) == layer_of(b)).collect();
    let whole_layer =
        |hooks: &[&str]| layer_of(hooks[0]).filter(|_| hooks.iter().all(|hook| is_chosen(hook)));
    for run in layers.chunk_by(|a, b| whole_layer(a).is_some() && whole_layer(b).is_some()) {
        match whole_layer(run[0]).zip(whole_layer(run[run.len() - 1])) {
            Some((first, last)) if first == last => parts.push(format!("layer {first}")),
            Some((first, last)) => parts.push(format!("layers {first} to {last}")),
            None => {
                parts.extend(run[0].split(|hook| !is_chosen(hook)).filter_map(
                    |hooks| match hooks {
                        [] => None,
                        [only] => Some(only.to_string()),
                        [first, .., last] => Some(format!("{first} to {last}")),
                    },
                ))
            }
        }
    }
    let more = if parts.len() > MOST_PARTS { " and more" } else { "" };
    parts.truncate(MOST_PARTS);
    parts.join(", ") + more
}

pub fn percent(share: f64) -> String {
    if share < 0.1 { format!("{:.1}%", 100.0 * share) } else { format!("{:.0}%", 100.0 * share) }
}

impl Report {
    /// Says which of a trace's arrays, and of the rules that named them, matched nothing.
    pub(crate) fn account_for_unmatched(
        &mut self,
        owner: &str,
        trace: &Trace,
        missing: &[Missing],
    ) {
        let remarks = trace.unmatched.remarks(owner, missing);
        self.leave_unchecked(remarks.mistakes);
        self.notes.extend(remarks.harmless);
        if trace.table("logits").is_some_and(|table| table.pending_cap.is_some()) {
            self.leave_unchecked([format!(
                "lm_head in {owner} comes before the soft cap of the logits, so the cap was applied here and is untested; save the model's output as `logits`"
            )]);
        }
    }
}
