//! Where a recurrent model's prompt is paused to keep a copy of its state, which cannot go back.

use super::prefix_cache::End;

/// A chat's next turn may render the last few tokens of a prompt otherwise, such as an empty thought.
const RETOLD_TOKENS: usize = 16;
/// Pauses at even distances, for prefixes that nothing else marks.
const MOST_INTERVALS: usize = 4;
/// A pause costs a pass and a copy, and is worth it to save this many tokens.
pub(super) const WORTH_KEEPING: usize = 16;

/// The lengths to pause at, each with its reason. `step` is the engine's usual.
pub(super) fn plan(prompt: &[u32], turn_ends: &[u32], step: usize) -> Vec<(usize, End)> {
    // The last token runs in any case, for its logits.
    let end = match prompt.len().checked_sub(RETOLD_TOKENS) {
        Some(end) if end >= WORTH_KEEPING => end,
        _ => prompt.len() - 1,
    };
    let spacing = (prompt.len() / MOST_INTERVALS).max(step / 2).next_power_of_two();
    let mut pauses: Vec<_> =
        (spacing..end).step_by(spacing).map(|len| (len, End::Interval)).collect();
    // The first turn is the system prompt.
    let first_turn = prompt.iter().skip(1).position(|token| turn_ends.contains(token));
    pauses.extend(first_turn.map(|at| (at + 2, End::Fork)));
    pauses.retain(|(len, _)| (WORTH_KEEPING..=end.saturating_sub(WORTH_KEEPING)).contains(len));
    pauses.extend((end >= WORTH_KEEPING).then_some((end, End::Prompt)));
    pauses
}
