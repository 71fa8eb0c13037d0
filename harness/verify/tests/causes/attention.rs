//! Faults of masks, the cache and the softmax.

use crate::*;

const HOOK: &str = "layers.0.attn";

/// A slot's keys and values, for both key-value heads.
type Slot = (Vec<f32>, Vec<f32>);

fn slot(trace: &Recording, token: usize) -> Slot {
    (trace.row("layers.0.k_rope", token), trace.row("layers.0.v", token))
}

fn empty() -> Slot {
    (vec![0.0; 2 * HEAD], vec![0.0; 2 * HEAD])
}

fn softmax(scores: &[f32]) -> Vec<f32> {
    let peak = scores.iter().copied().fold(f32::MIN, f32::max);
    let powers: Vec<_> = scores.iter().map(|score| (score - peak).exp()).collect();
    scaled(&powers, powers.iter().sum::<f32>().recip())
}

fn attend(
    trace: &Recording,
    token: usize,
    slots: &[Slot],
    weigh: fn(&[f32]) -> Vec<f32>,
) -> Vec<f32> {
    let queries = trace.row("layers.0.q_rope", token);
    let heads = queries.chunks(HEAD).enumerate().flat_map(|(head, query)| {
        let part = head / 3 * HEAD..(head / 3 + 1) * HEAD;
        let score = |slot: &Slot| dot(query, &slot.0[part.clone()]) / (HEAD as f32).sqrt();
        let weights = weigh(&Vec::from_iter(slots.iter().map(score)));
        let terms = slots.iter().zip(weights).map(|(slot, it)| scaled(&slot.1[part.clone()], it));
        terms.fold(vec![0.0; HEAD], |total, term| sum(&total, &term))
    });
    heads.collect()
}

#[track_caller]
fn seeing(words: &[&str], slots: impl Fn(&Recording, usize) -> Vec<Slot>) {
    let trace = Recording::healthy();
    trace.explains(HOOK, words, |token, _| attend(&trace, token, &slots(&trace, token), softmax));
}

#[track_caller]
fn masked<I: Iterator<Item = usize>>(words: &[&str], mask: impl Fn(usize) -> I) {
    seeing(words, |trace, token| mask(token).map(|it| slot(trace, it)).collect());
}

/// `holds` gets the query's token and a slot's number.
#[track_caller]
fn cached(words: &[&str], holds: impl Fn(&Recording, usize, usize) -> Slot) {
    seeing(words, |trace, token| (0..=token).map(|at| holds(trace, token, at)).collect());
}

#[test]
fn masks_that_go_wrong_with_chunks_are_named_with_the_chunks() {
    let words = ["mask is aligned to the first key", "tokens 7, 16 to 19", "from token 7 on"];
    masked(&words, |token| 0..=token - chunk_of(token).start);
    masked(&["earlier chunks are lost"], |token| chunk_of(token).start..=token);
    masked(&["future keys", "within a chunk"], |token| 0..chunk_of(token).end);
    masked(&["misses its own key", "from token 16 on"], |it| 0..it + usize::from(!is_decoded(it)));
    masked(&["sliding window of 5"], |token| token.saturating_sub(4)..=token);
    masked(&["tail of the keys", "block of 4"], |it| {
        0..if it < 4 { it + 1 } else { (it + 1) / 4 * 4 }
    });
    masked(&["dropped live tokens, 2 to 5"], |it| {
        (0..=it).filter(move |at| it < 16 || !(2..6).contains(at))
    });
}

#[test]
fn two_faults_that_give_the_same_values_are_both_named() {
    let words = ["dropped live tokens, 0 to 15", "or when only the last block"];
    masked(&words, |it| if it < 16 { 0..=it } else { 16..=it });
    masked(&words, |it| if it < 18 { 0..=it } else { 16..=it });
    masked(&["last block or page of 8", "or when each chunk sees only its own"], |it| {
        it / 8 * 8..=it
    });
}

#[test]
fn a_rule_that_needs_overlapping_chunks_gives_way() {
    masked(&["the causal mask is off by +1"], |token| 0..chunk_of(token).end.min(token + 2));
    // A block that is longer than every chunk does give the same values.
    let words = ["no causal mask within a chunk", "or when the causal mask works in whole blocks"];
    masked(&words, |token| 0..chunk_of(token).end);
}

#[test]
fn a_mask_of_no_known_form_is_solved_for() {
    let words = ["mask", "token 3 misses the keys of tokens 2"];
    masked(&words, |token| (0..=token).filter(move |&at| at == token || at % 3 != 2));
}

#[test]
fn extra_slots_are_told_apart_by_what_they_hold() {
    let with = |trace: &Recording, token: usize, extra: Vec<Slot>| {
        let extra = extra.into_iter().filter(|_| is_decoded(token));
        (0..=token).map(|at| slot(trace, at)).chain(extra).collect()
    };
    seeing(&["one extra slot of zeros"], |trace, it| with(trace, it, vec![empty()]));
    seeing(&["not masked", "all 64 slots"], |trace, it| with(trace, it, vec![empty(); 63 - it]));
    let foreign = |token| Vec::from_iter((0..2 * HEAD).map(|channel| noise(token, channel)));
    seeing(&["extra cache slot", "stale"], |trace, it| {
        with(trace, it, vec![(foreign(it), foreign(it + 50))])
    });
}

#[test]
fn slots_that_hold_another_token_are_named() {
    cached(&["written to the cache from slot 0"], |trace, token, at| {
        let writer = (0..chunk_of(token).end).rfind(|&it| it - chunk_of(it).start == at);
        writer.map_or_else(empty, |it| slot(trace, it))
    });
    cached(&["values, but not the keys, are shifted", "off by +1"], |trace, _, at| {
        (slot(trace, at).0, at.checked_sub(1).map_or_else(empty, |it| slot(trace, it)).1)
    });
    seeing(&["wraps around after 12 slots"], |trace, token| {
        let newest = |at| (0..chunk_of(token).end).rfind(|it| it % 12 == at).unwrap();
        (0..12.min(token + 1)).map(|at| slot(trace, newest(at))).collect()
    });
    cached(&["pages 0 and 2", "swapped", "4 slots"], |trace, token, at| {
        let other = if is_decoded(token) { [8, 4, 0, 12, 16][at / 4] + at % 4 } else { at };
        (slot(trace, at).0, slot(trace, other).1)
    });
    cached(&["[tokens, heads, d] is read as [heads, tokens, d]"], |trace, token, at| {
        let flat = |hook: &str| trace.hooks[hook][..chunk_of(token).end].concat();
        let read = |flat: Vec<f32>| {
            let heads = flat.chunks(flat.len() / 2).flat_map(|head| &head[at * HEAD..][..HEAD]);
            heads.copied().collect()
        };
        (read(flat("layers.0.k_rope")), read(flat("layers.0.v")))
    });
}

#[test]
fn slots_of_another_layer_head_or_rotation_are_named() {
    cached(&["another layer's cache", "layer 1", "earlier chunks"], |trace, token, at| {
        match at < chunk_of(token).start {
            true => (trace.row("layers.1.k_rope", at), trace.row("layers.1.v", at)),
            false => slot(trace, at),
        }
    });
    cached(&["wrong KV head", "the first"], |trace, _, at| {
        let (keys, values) = slot(trace, at);
        (keys[..HEAD].repeat(2), values[..HEAD].repeat(2))
    });
    cached(&["before their rotation", "slots from 16 on"], |trace, _, at| {
        let hook = if is_decoded(at) { "layers.0.k" } else { "layers.0.k_rope" };
        (trace.row(hook, at), slot(trace, at).1)
    });
    cached(&["rotated twice"], |trace, _, at| {
        let (keys, values) = slot(trace, at);
        (rotated(&keys, trace.file.positions()[at]), values)
    });
}

#[test]
fn faults_of_the_softmax_are_named() {
    let causal = |trace: &Recording, token: usize, weigh| {
        attend(trace, token, &Vec::from_iter((0..=token).map(|at| slot(trace, at))), weigh)
    };
    let unrescaled: fn(&[f32]) -> Vec<f32> = |scores| {
        let peak = |end: usize| scores.iter().take(end).copied().fold(f32::MIN, f32::max);
        let powers = scores.iter().enumerate().map(|(at, it)| (it - peak(at / 4 * 4 + 4)).exp());
        let powers: Vec<_> = powers.collect();
        scaled(&powers, powers.iter().sum::<f32>().recip())
    };
    let trace = Recording::healthy();
    let words = ["online softmax does not rescale", "blocks of 4"];
    trace.explains(HOOK, &words, |token, _| causal(&trace, token, unrescaled));

    let loud =
        trace.with("layers.0.q_rope", |token, row| scaled(&row, if token > 9 { 1e3 } else { 1.0 }));
    let without_maximum: fn(&[f32]) -> Vec<f32> = |scores| {
        let powers: Vec<_> = scores.iter().map(|score| score.exp()).collect();
        scaled(&powers, powers.iter().sum::<f32>().recip())
    };
    let words = ["exp overflows f32 in the softmax", "token 10"];
    loud.explains(HOOK, &words, |token, _| causal(&loud, token, without_maximum));
}
