//! The input that `verify` uses when the user gives none.

use tokscope_engine::Config;

/// Past the end of a page of the cache (64) and of a segment of attention (128).
const LENGTH: usize = 136;

/// A trace of more tokens takes gigabytes on a real model.
const LONGEST_WINDOW: usize = 256;

/// Digits, runs of spaces, contractions and other scripts are where tokenizers differ.
pub const TEXT: &str = "The lighthouse keeper's log, 14 March 1907: wind NW, 32 knots; barometer 29.85 and \
falling.  She'd counted 1,204 gulls before noon, and didn't trust a single one.\n\n\
fn tide(hour: u32) -> f64 {\n    3.5 * (hour as f64 / 12.42).sin()\n}\n\n\
\"Où est le phare?\" asked the sailor. 灯台はどこですか。 Nobody answered, so he rowed on, past the \
rocks and the wreck, until the lamp came round again and showed him the way into the harbour. ⚓";

/// For a model without a tokenizer: ids spread over the vocabulary.
pub fn tokens(config: &Config) -> Vec<u32> {
    (1..=LENGTH as u64)
        .map(|index| (index * index * 7919 % config.vocab_size as u64) as u32)
        .collect()
}

/// The probe over and over, to a little past a sliding window that is short enough to reach, but
/// not past a capped context.
pub fn past_window(config: &Config, tokens: Vec<u32>) -> Vec<u32> {
    let window = config.window.as_ref().map(|it| it.tokens).filter(|&it| it <= LONGEST_WINDOW);
    let len = window.map_or(0, |tokens| tokens + 8).max(tokens.len());
    let len = if config.context_is_capped { len.min(config.context_length) } else { len };
    tokens.into_iter().cycle().take(len).collect()
}

/// Positions for the last few of `len` tokens, out to the end of the context, where faults in
/// the rotary embedding are largest.
pub fn far_positions(config: &Config, len: usize) -> Vec<u32> {
    let end = config.context_length;
    let far = [end / 4, end / 2, end.saturating_sub(2), end - 1];
    far.into_iter().filter(|&position| position > len).map(|position| position as u32).collect()
}
