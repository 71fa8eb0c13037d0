//! Hypotheses about compressed entries, their selection, and attention over them.

use super::{Evidence, Hypothesis};
use crate::verifier::oracle::Operation;
use crate::verifier::oracle::sparse_attention::{Compression, Selection, SparseAttention};

pub(super) fn for_compression<'a>(
    evidence: &Evidence<'a>,
    right: &Compression,
) -> Vec<Hypothesis<'a>> {
    let changed = evidence.varying(right, Operation::Compress);
    vec![
        changed("the bias for a token's place in its group is dropped", &|it| it.bias.fill(0.0)),
        changed("the tokens are averaged, without their gates", &|it| it.sharpness = 0.0),
        changed("the group before is left out of an entry", &|it| it.sees_earlier = false),
        changed("the halves for this group and the next are swapped", &|it| it.swaps_halves = true),
    ]
}

pub(super) fn for_selection<'a>(evidence: &Evidence<'a>, right: Selection) -> Vec<Hypothesis<'a>> {
    let scored =
        |text: &str, term| evidence.changed(text, Operation::Select(Selection { term, ..right }));
    vec![
        scored("the indexer's products do not go through ReLU", |weight, product| weight * product),
        scored("the indexer's heads are added without their weights", |_, product| {
            product.max(0.0)
        }),
        scored("the entries with the lowest scores are selected", |weight, product| {
            -weight * product.max(0.0)
        }),
    ]
}

pub(super) fn for_attention<'a>(
    evidence: &Evidence<'a>,
    right: &SparseAttention,
) -> Vec<Hypothesis<'a>> {
    let changed = evidence.varying(right, Operation::AttendSparsely);
    vec![
        changed("the attention sinks are left out", &|it| it.sinks.fill(f64::NEG_INFINITY)),
        changed("the attention scores are not scaled", &|it| it.settings.scale = 1.0),
        changed("the sliding window is ignored", &|it| it.settings.window = usize::MAX),
        changed("the sliding window is one token too long", &|it| it.settings.window += 1),
        changed("the compressed entries are left out", &|it| it.settings.rate = None),
        changed("every entry is seen, not only the selected ones", &|it| {
            it.follows_selection = false
        }),
        changed("an entry is hidden from its own last token", &|it| it.delay = 1),
    ]
}
