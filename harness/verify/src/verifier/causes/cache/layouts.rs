//! Rules in which the cache is written in one layout and read in another.

use itertools::{Itertools, iproduct};

use super::masks::capacities;
use super::slots::HALVES;
use super::{Replay, Rule, Step, copy};

/// A rule for each choice of halves, given the token and head at a slot and key-value head.
fn addressed<'a>(
    replay: &'a Replay<'a>,
    text: &str,
    source: impl Fn(&Step<'_>, usize, usize) -> (usize, usize) + Copy + 'a,
) -> [Rule<'a>; 3] {
    HALVES.map(|(halves, what)| {
        Rule::new(text.replace("WHAT", what)).fetching(move |step, request, out| {
            let right = (request.slot, replay.kv_head(request.head));
            let is_wrong = halves.contains(&request.half);
            let (token, head) = if is_wrong { source(step, right.0, right.1) } else { right };
            if token < replay.len() && head < replay.attention.kv_heads && step.is_written(token) {
                copy(replay.own(request.half), token, head, out);
            }
        })
    })
}

pub(super) fn rules<'a>(replay: &'a Replay<'a>) -> Vec<Rule<'a>> {
    let (heads, kv_heads) = (replay.attention.heads, replay.attention.kv_heads);
    let mut all = Vec::new();
    for stride in
        [1, heads, 2 * kv_heads, kv_heads + 1].into_iter().unique().filter(|&it| it != kv_heads)
    {
        let text = format!(
            "the cache's WHAT are read in the wrong layout, with a stride of {stride} heads between slots instead of {kv_heads}"
        );
        all.extend(addressed(replay, &text, move |_, slot, head| {
            let at = slot * stride + head;
            (at / kv_heads, at % kv_heads)
        }));
    }
    // A cache that grows has as many slots as there are tokens so far.
    let sizes = capacities(replay)
        .into_iter()
        .filter(|&it| it.is_power_of_two() || it == replay.case.len());
    for size in [None].into_iter().chain(sizes.take(5).map(Some)) {
        let size = move |step: &Step<'_>| size.unwrap_or_else(|| step.end());
        let text = "the cache's WHAT have the wrong layout: [tokens, heads, d] is read as [heads, tokens, d]";
        all.extend(addressed(replay, text, move |step, slot, head| {
            let at = head * size(step) + slot;
            (at / kv_heads, at % kv_heads)
        }));
        let text = "the cache's WHAT have the wrong layout: [heads, tokens, d] is read as [tokens, heads, d]";
        all.extend(addressed(replay, text, move |step, slot, head| {
            let at = slot * kv_heads + head;
            (at % size(step), at / size(step))
        }));
        let text = "the cache's WHAT have the wrong layout: the stride between heads is the number of tokens, not of slots";
        all.extend(addressed(replay, text, move |step, slot, head| {
            let at = head * step.end() + slot;
            (at % size(step), at / size(step))
        }));
        for ((halves, what), is_stored_transposed) in iproduct!(HALVES, [false, true]) {
            let text = format!(
                "the cache's {what} have the wrong layout: [tokens, d] and [d, tokens] are transposed"
            );
            all.push(Rule::new(text).fetching(move |step, request, out| {
                if !halves.contains(&request.half) {
                    return replay.read(step, request, request.slot, out);
                }
                let (dim, slots) = (out.len(), size(step));
                for (channel, out) in out.iter_mut().enumerate() {
                    let (token, channel) = match is_stored_transposed {
                        true => (
                            (request.slot * dim + channel) % slots,
                            (request.slot * dim + channel) / slots,
                        ),
                        false => (
                            (channel * slots + request.slot) / dim,
                            (channel * slots + request.slot) % dim,
                        ),
                    };
                    if token < replay.len() && channel < dim && step.is_written(token) {
                        *out = replay.own(request.half)
                            [(token, replay.kv_head(request.head) * dim + channel)];
                    }
                }
            }));
        }
    }
    let text = "each chunk's WHAT are written to the cache in the wrong layout: [tokens, heads, d] is taken for [heads, tokens, d]";
    all.extend(addressed(replay, text, move |step, slot, head| {
        let start = step.starts().iter().copied().rfind(|&start| start <= slot).unwrap_or(0);
        let end =
            step.starts().iter().copied().find(|&start| start > slot).unwrap_or_else(|| step.end());
        let at = head * (end - start) + slot - start;
        (start + at / kv_heads, at % kv_heads)
    }));
    all
}
