//! Rules in which a slot of the cache holds another token's key or value, or none.

use itertools::{Itertools, iproduct};

use super::{Half, Replay, Rule, Step};

/// Which halves of the cache are wrong, and what they are called.
pub(super) const HALVES: [(&[Half], &str); 3] = [
    (&[Half::Keys, Half::Values], "keys and values"),
    (&[Half::Keys], "keys, but not the values,"),
    (&[Half::Values], "values, but not the keys,"),
];

/// A rule for each choice of halves, given the token that a slot holds. `WHAT` names the halves.
fn holding<'a>(
    replay: &'a Replay<'a>,
    text: &str,
    token_in: impl Fn(&Step<'_>, usize) -> Option<usize> + Copy + 'a,
) -> [Rule<'a>; 3] {
    HALVES.map(|(halves, what)| {
        Rule::new(text.replace("WHAT", what)).fetching(move |step, request, out| {
            let is_wrong = halves.contains(&request.half);
            let token = if is_wrong { token_in(step, request.slot) } else { Some(request.slot) };
            token.into_iter().for_each(|token| replay.read(step, request, token, out));
        })
    })
}

pub(super) fn rules<'a>(replay: &'a Replay<'a>) -> Vec<Rule<'a>> {
    let edge = replay.edge;
    let mut all = Vec::new();
    let text = format!(
        "the WHAT of tokens from {edge} on are not written to the cache, whose slots hold zeros"
    );
    all.extend(holding(replay, &text, move |_, slot| (slot < edge).then_some(slot)));
    all.extend(holding(replay, &text, move |step, slot| {
        (slot < edge || slot == step.token).then_some(slot)
    }));
    let text = "each token's own cache slot holds zeros for its WHAT: they are written after attention, or shifted to a slot that is off by +1";
    all.extend(holding(replay, text, |step, slot| (slot < step.token).then_some(slot)));
    let text =
        "the newest WHAT reach the cache after attention, so their own slots still hold zeros";
    all.extend(holding(replay, text, |step, slot| (slot < step.start()).then_some(slot)));
    let text = format!("the cache's WHAT before token {edge} are lost, and their slots hold zeros");
    all.extend(holding(replay, &text, move |_, slot| (slot >= edge).then_some(slot)));
    let text = "the cache's WHAT of earlier chunks are lost, and their slots hold zeros";
    all.extend(holding(replay, text, |step, slot| (slot >= step.start()).then_some(slot)));
    let text =
        "the WHAT of each chunk's last token are not written to the cache, whose slot holds zeros";
    all.extend(holding(replay, text, |step, slot| {
        (slot + 1 != step.end() && !step.starts().contains(&(slot + 1))).then_some(slot)
    }));
    for lost in [edge, edge.saturating_sub(1), 0].into_iter().unique() {
        let text =
            format!("the WHAT of token {lost} are lost from the cache, whose slot holds zeros");
        let text = match lost + 1 == edge {
            true => {
                text + ", or the later ones are shifted to a slot that is off by -1 and overwrite it"
            }
            false => text,
        };
        all.extend(holding(replay, &text, move |_, slot| (slot != lost).then_some(slot)));
    }
    let text = "each chunk's WHAT are written to the cache from slot 0, without the chunk's offset, and overwrite earlier ones";
    all.extend(holding(replay, text, |step, slot| {
        let ends = step.starts().iter().skip(1).copied().chain([step.end()]).collect_vec();
        let chunks = step.starts().iter().zip(ends).rev();
        chunks
            .map(|(start, end)| (start + slot, end))
            .find(|(token, end)| token < end)
            .map(|it| it.0)
    }));
    for target in [edge, edge.saturating_sub(1), 0].into_iter().unique() {
        let text = format!(
            "the cache's write position is stuck: the WHAT of each decode step overwrite slot {target}"
        );
        for first in [edge, edge + 1] {
            all.extend(holding(replay, &text, move |step, slot| match slot == target {
                true => Some(step.token),
                false => (slot < first).then_some(slot),
            }));
        }
        let text = format!(
            "the WHAT of the newest tokens are stale: their cache slots repeat token {target}"
        );
        all.extend(holding(replay, &text, move |_, slot| {
            Some(if slot < edge { slot } else { target })
        }));
    }
    let text = "the newest WHAT are stale: a token's own cache slot holds the previous token's";
    all.extend(holding(replay, text, |step, slot| Some(slot.min(step.token.saturating_sub(1)))));
    all.extend(shifts(replay));
    all.extend(rings(replay));
    all
}

fn shifts<'a>(replay: &'a Replay<'a>) -> Vec<Rule<'a>> {
    let (edge, len) = (replay.edge, replay.len());
    let mut all = Vec::new();
    let firsts = [edge, 0, edge + 1].into_iter().unique();
    for (by, first) in iproduct!([1, -1, 2, -2isize], firsts) {
        let text = format!(
            "the WHAT are shifted in the cache: from token {first} on, their slot is off by {by:+}"
        );
        let moved = move |slot: usize| slot.checked_add_signed(-by).filter(|&token| token >= first);
        all.extend(holding(replay, &text, move |step, slot| {
            moved(slot).filter(|&token| step.is_written(token)).or((slot < first).then_some(slot))
        }));
        // Reading at a shifted index, which stops at the ends or wraps around.
        all.extend(holding(replay, &text, move |_, slot| {
            Some(moved(slot).unwrap_or(if slot < first { slot } else { first }))
        }));
        all.extend(holding(replay, &text, move |_, slot| match slot < first {
            true => Some(slot),
            false => slot.checked_add_signed(-by),
        }));
        if first == 0 {
            all.extend(holding(replay, &text, move |step, slot| {
                Some((slot as isize - by).rem_euclid(step.end() as isize) as usize)
            }));
            all.extend(holding(replay, &text, move |step, slot| {
                Some(slot.saturating_add_signed(-by).min(step.end() - 1).min(len))
            }));
        }
    }
    // The reader follows the writer, so the gap or the overwritten slot is all that shows.
    for (first, gap) in iproduct!([edge, edge + 1], [1, 2]) {
        let text = format!(
            "from token {first} on, the cache slot is off by -{gap}, and overwrites the keys and values before it"
        );
        all.push(
            Rule::new(text)
                .seeing(move |step| (0..first.saturating_sub(gap)).chain(first..=step.token)),
        );
    }
    all
}

fn rings<'a>(replay: &'a Replay<'a>) -> Vec<Rule<'a>> {
    let (edge, len) = (replay.edge, replay.len());
    let mut all = Vec::new();
    let larger = (edge + 2..len).filter(|size| size % 4 == 0).take(8);
    let smaller = (1..12).map(|power| 1 << power).filter(|&size| size < edge);
    for size in [edge, edge + 1].into_iter().chain(larger).chain(smaller).filter(|&size| size > 0) {
        let text = format!(
            "the cache wraps around after {size} slots, where new WHAT overwrite the oldest"
        );
        let newest = move |step: &Step<'_>, slot: usize| {
            let slot = slot % size;
            slot + (step.end() - 1).saturating_sub(slot) / size * size
        };
        all.extend(holding(replay, &text, move |step, slot| Some(newest(step, slot))));
        all.extend(holding(replay, &text, move |step, slot| {
            (slot < size).then(|| newest(step, slot))
        }));
        let [both, ..] = holding(replay, &text, move |step, slot| Some(newest(step, slot)));
        all.push(both.seeing(move |step| 0..size.min(step.token + 1)));
        let [both, ..] = holding(replay, &text, move |step, slot| Some(newest(step, slot)));
        all.push(both.seeing(move |step| 0..=step.token % size));
        let text = format!(
            "the WHAT are read from cache slots that wrap modulo {size}, as when every page is the first"
        );
        all.extend(holding(replay, &text, move |_, slot| Some(slot % size)));
    }
    all
}

pub(super) fn pages<'a>(replay: &'a Replay<'a>) -> Vec<Rule<'a>> {
    let (edge, len) = (replay.edge, replay.len());
    let mut all = Vec::new();
    for size in [16, 8, 32, 4, 64].into_iter().filter(|&size| size < len) {
        let pages = len.div_ceil(size);
        // Unless the fault sets in later, the first failing token is in the first wrong page.
        let wrong = (0..=edge / size).rev().take(4).chain([0, 1]).unique();
        let pairs = wrong
            .cartesian_product(0..pages)
            .filter(|(a, b)| a != b && (a.abs_diff(*b) <= 4 || *b < 2));
        for (page, other) in pairs {
            let moved = move |slot: usize, from: usize, to: usize| {
                (slot / size == from).then_some(to * size + slot % size)
            };
            let text = format!(
                "the cache's page table is wrong: the WHAT of page {page} are read from page {other}, with {size} slots in a page"
            );
            all.extend(holding(replay, &text, move |_, slot| {
                moved(slot, page, other).or(Some(slot))
            }));
            if page < other {
                let text = format!(
                    "pages {page} and {other} of the cache's WHAT are swapped, with {size} slots in a page"
                );
                let rules = holding(replay, &text, move |_, slot| {
                    moved(slot, page, other).or(moved(slot, other, page)).or(Some(slot))
                });
                // Once both pages are full, swapping the keys is the same as swapping the values.
                let either = text.replace("WHAT", "keys or values, but not of both,");
                all.extend(rules.into_iter().enumerate().map(|(index, rule)| match index {
                    0 => rule,
                    _ => Rule { text: either.clone(), ..rule },
                }));
            }
            let (old, new) = (page.min(other), page.max(other));
            let text = format!(
                "pages {old} and {new} of the cache share their {size} slots, so new WHAT overwrite old ones"
            );
            let [both, ..] = holding(replay, &text, move |step, slot| {
                moved(slot, old, new).filter(|&token| step.is_written(token)).or(Some(slot))
            });
            all.push(both);
        }
    }
    all
}
