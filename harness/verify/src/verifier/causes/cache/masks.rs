//! Rules in which the cache is right, but a query sees the wrong slots.

use itertools::Itertools;

use super::{Half, Replay, Rule};

/// Sizes of the blocks in which kernels go through the keys.
pub(super) const BLOCKS: [usize; 11] = [2, 4, 8, 16, 32, 64, 128, 256, 6, 12, 24];

pub(super) fn rules<'a>(replay: &'a Replay<'a>) -> Vec<Rule<'a>> {
    let edge = replay.edge;
    let mut all = vec![
        Rule::new("each token misses its own key, the newest: the causal mask hides each token from itself, or the cache's length is one short")
            .seeing(|step| 0..step.token),
        Rule::new("each token sees only its own key: the mask hides the earlier ones, or the cache is lost at every decode step")
            .seeing(|step| [step.token]),
        Rule::new("the causal mask is aligned to the first key, not the last: it lacks the offset of the chunk or decode step in the cache")
            .seeing(|step| 0..=step.token - step.start()),
    ];
    for end in [edge, edge + 1, edge.saturating_sub(1)].into_iter().filter(|&end| end > 0) {
        all.extend([
            Rule::new(format!("the mask or the cache's length is stuck, so that only the first {end} keys are seen and no newer ones"))
                .seeing(move |step| 0..end.min(step.token + 1)),
            Rule::new(format!("each token sees only the first {end} keys and its own, as when every decode step overwrites the same cache slot"))
                .seeing(move |step| (0..end.min(step.token)).chain([step.token])),
        ]);
    }
    let firsts = [edge].into_iter().chain(BLOCKS.map(|block| edge / block * block));
    for first in firsts.filter(|&first| first > 0).unique() {
        let text = format!(
            "the cache has dropped live tokens, 0 to {}: the earlier chunk or page is lost, or hidden by the mask",
            first - 1
        );
        all.push(Rule::new(text).seeing(move |step| first..=step.token));
    }
    for block in BLOCKS {
        let text =
            format!("the tail of the keys, after the last whole block of {block}, is dropped");
        let whole = move |count: usize| count / block * block;
        let or_all = move |count: usize| if count < block { count } else { whole(count) };
        all.extend([
            Rule::new(&text).seeing(move |step| 0..whole(step.token + 1)),
            Rule::new(&text).seeing(move |step| 0..or_all(step.token + 1)),
            Rule::new(&text).seeing(move |step| 0..or_all(step.end()).min(step.token + 1)),
            Rule::new(&text).seeing(move |step| (0..whole(step.token)).chain([step.token])),
            Rule::new(format!("only the last block or page of {block} keys counts, as when each block overwrites the accumulator"))
                .seeing(move |step| whole(step.token)..=step.token),
        ]);
    }
    all.extend(of_chunks(replay));
    all.extend(BLOCKS.map(|block| {
            Rule::new(format!("the causal mask works in whole blocks of {block}, so a token sees future keys in its own block"))
                .seeing(move |step| 0..(step.token + 1).next_multiple_of(block).min(step.end()))
    }));
    all.extend(windows(edge));
    for lag in 2..=8 {
        let text = format!(
            "the newest {lag} keys are missing: the causal mask or the cache's length is off by -{lag}"
        );
        all.push(Rule::new(text).seeing(move |step| 0..(step.token + 1).saturating_sub(lag)));
    }
    all.extend(extra_slots(replay));
    all
}

fn of_chunks<'a>(replay: &'a Replay<'a>) -> Vec<Rule<'a>> {
    let mut all = vec![
        Rule::new("each chunk sees only its own keys: the earlier chunks are lost from the cache, or hidden by the mask")
            .seeing(|step| step.start()..=step.token),
        Rule::new("there is no causal mask within a chunk, so its tokens see future keys")
            .seeing(|step| 0..step.end()),
        Rule::new("a chunk sees only the earlier chunks: its own keys are masked, or reach the cache after attention")
            .seeing(|step| 0..step.start()),
        Rule::new("the mask hides the other tokens of a token's own chunk")
            .seeing(|step| (0..step.start()).chain([step.token])),
        Rule::new("every token of a chunk has the causal mask of the chunk's first")
            .seeing(|step| 0..=step.start()),
        Rule::new("the cache keeps only the previous chunk, and the earlier ones are lost")
            .seeing(|step| step.starts()[step.starts().len().saturating_sub(2)]..=step.token),
        Rule::new("a chunk sees all its own keys with no causal mask, and none from the cache")
            .seeing(|step| step.start()..step.end()),
        Rule::new("the causal mask is transposed within a chunk, so its tokens see future keys and not past ones")
            .seeing(|step| (0..step.start()).chain(step.token..step.end())),
        Rule::new("the chunk's offset is added to the causal mask twice, so its tokens see future keys")
            .seeing(|step| 0..step.end().min(step.token + step.start() + 1)),
        Rule::new("each token's own key is counted twice, as when it is in the cache and appended too")
            .seeing(|step| (0..=step.token).chain([step.token])),
        Rule::new("a chunk's keys are counted twice, as when they are in the cache and appended too")
            .seeing(|step| (0..=step.token).chain(step.start()..=step.token)),
        Rule::new("the mask sets the scores of future keys to zero, not to minus infinity")
            .seeing(|step| 0..step.end())
            .fetching(|step, request, out| {
                if request.half == Half::Values || request.slot <= step.token {
                    replay.read(step, request, request.slot, out);
                }
            }),
        Rule::new("the mask is applied after the softmax, whose sum includes future keys")
            .seeing(|step| 0..step.end())
            .fetching(|step, request, out| {
                if request.half == Half::Keys || request.slot <= step.token {
                    replay.read(step, request, request.slot, out);
                }
            }),
    ];
    for ahead in 1..=4 {
        let text = format!(
            "the causal mask is off by {ahead:+}, so each token sees a future key within its chunk"
        );
        all.push(Rule::new(text).seeing(move |step| 0..step.end().min(step.token + 1 + ahead)));
    }
    all
}

fn windows<'a>(edge: usize) -> Vec<Rule<'a>> {
    let mut all = Vec::new();
    let sizes = (1..=edge).rev().filter(|size| edge - size < 64 || size.is_power_of_two());
    for (sinks, size) in [0, 1, 2, 4].into_iter().cartesian_product(sizes.collect_vec()) {
        let text = match sinks {
            0 => format!(
                "each token sees only a sliding window of {size}, as when the mask has one or the cache wraps around and overwrites its oldest slots"
            ),
            _ => format!(
                "each token sees only the first {sinks} keys and a sliding window of {size}, as when the cache evicts the rest"
            ),
        };
        all.push(Rule::new(text).seeing(move |step| {
            let first = (step.token + 1).saturating_sub(size);
            (0..sinks.min(first)).chain(first..=step.token)
        }));
    }
    all
}

fn extra_slots<'a>(replay: &'a Replay<'a>) -> Vec<Rule<'a>> {
    const UNMASKED: &str = "unwritten cache slots, which hold zeros, are not masked";
    let mut all = Vec::new();
    for count in 1..=16 {
        let text = match count {
            1 => "one extra slot of zeros is in the softmax: the mask or the cache's length is off by +1".into(),
            _ => format!("{UNMASKED}: {count} extra ones are in the softmax"),
        };
        all.push(Rule::new(text).padded(move |_| count));
    }
    let text = "the mask or the cache's length is off by +1, so each token sees one extra slot: a future key, or zeros";
    all.push(Rule::new(text).seeing(|step| 0..step.token + 2));
    for block in BLOCKS.into_iter().filter(|&block| block < replay.len()) {
        let text = format!("{UNMASKED}: the keys are padded to a whole block or page of {block}");
        let padding = move |count: usize| count.next_multiple_of(block) - count;
        all.extend([
            Rule::new(&text).padded(move |step| padding(step.token + 1)),
            Rule::new(&text).padded(move |step| padding(step.end())),
            Rule::new(&text).seeing(move |step| 0..(step.token + 1).next_multiple_of(block)),
        ]);
    }
    for size in capacities(replay) {
        let text = format!("{UNMASKED}: the softmax covers all {size} slots");
        all.push(Rule::new(&text).padded(move |step| size.saturating_sub(step.token + 1)));
        if size.is_power_of_two() || size == replay.case.len() {
            all.push(Rule::new(&text).padded(move |step| size.saturating_sub(step.end())));
            all.push(
                Rule::new(text)
                    .seeing(|step| 0..step.end())
                    .padded(move |step| size.saturating_sub(step.end())),
            );
        }
    }
    all
}

/// How many slots a cache may have.
pub(super) fn capacities(replay: &Replay<'_>) -> Vec<usize> {
    let (len, context) = (replay.case.len(), replay.site.model.config().context_length);
    let round = (4..=15).map(|power| 1 << power).chain((1..=16).flat_map(|it| [16 * it, 50 * it]));
    [len, context]
        .into_iter()
        .chain(round)
        .chain(len..=len + 16)
        .filter(|&it| it >= len)
        .unique()
        .collect()
}

pub(super) fn dropped_ranges<'a>(replay: &'a Replay<'a>) -> Vec<Rule<'a>> {
    let edge = replay.edge;
    let is_likely = |at: &usize| {
        edge <= 48
            || *at < 5
            || edge + 1 - at < 5
            || at.is_multiple_of(edge.next_power_of_two() / 16)
    };
    let ranges = (0..=edge + 1).filter(is_likely).tuple_combinations();
    let rule = |(first, end): (usize, usize)| {
        let text = format!(
            "the cache has dropped live tokens, {first} to {}, or the mask hides their keys",
            end - 1
        );
        Rule::new(text).seeing(move |step| (0..first).chain(end..=step.token))
    };
    ranges.map(rule).collect()
}
