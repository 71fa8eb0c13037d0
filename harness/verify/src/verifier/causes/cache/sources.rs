//! Rules in which a slot holds the right token's key or value, but of another layer or head, or changed.

use itertools::{Itertools, iproduct};
use ndarray::Axis;
use tokscope_engine::Node;
use tokscope_engine::internal::Op;

use super::slots::HALVES;
use super::{Half, Replay, Request, Rule, Step, copy};
use crate::verifier::oracle::rotation::Rotation;
use crate::verifier::oracle::rounding::Rounding;
use crate::verifier::oracle::{Operation, Rows, Site};

/// Another layer's number, keys and values.
pub(super) type Layer = (usize, [Rows; 2]);

/// Whether a slot is one of the wrong ones, given the first failing token.
type Extent = fn(&Step<'_>, usize, usize) -> bool;

const EXTENTS: [(Extent, &str); 6] = [
    (|_, _, _| true, ""),
    (|_, slot, edge| slot >= edge, ", in the slots from EDGE on"),
    (|_, slot, edge| slot < edge, ", in the slots before EDGE"),
    (|step, slot, _| slot < step.start(), ", in the slots of earlier chunks and decode steps"),
    (|step, slot, _| slot >= step.start(), ", in the slots of the newest chunk or decode step"),
    (
        |step, slot, edge| slot + 1 >= edge && slot < step.token,
        ", in the slots of earlier decode steps",
    ),
];

/// The layers beside this one, the first and the last.
pub(super) fn other_layers(replay: &Replay<'_>, tokens: &[usize]) -> Vec<Layer> {
    let site = replay.site;
    let widths = |node: &Node| site.graph().inputs(node).map(|input| input.width).collect_vec();
    let is_alike =
        |node: &&Node| matches!(node.op, Op::Attention(_)) && widths(node) == widths(site.node);
    let alike = site.graph().nodes().iter().filter(is_alike).collect_vec();
    let own = alike.iter().position(|node| node.id == site.node.id).unwrap_or(0);
    let chosen = [alike.len() - 1, own.saturating_sub(1), own + 1, 0].into_iter().unique();
    let layer = |node: &&Node| {
        let other = Site { inputs: site.graph().inputs(node).collect(), ..site.clone() };
        Some((node.layer?, replay.attention.cached(&other, tokens)))
    };
    chosen.filter(|&index| index != own).filter_map(|index| layer(alike.get(index)?)).collect()
}

/// A rule for each extent, in which `change` is given what these halves of a slot should hold.
fn changing<'a>(
    replay: &'a Replay<'a>,
    text: &str,
    halves: &'a [Half],
    change: impl Fn(&Step<'_>, Request, &mut [f64]) + Clone + 'a,
) -> [Rule<'a>; 6] {
    EXTENTS.map(|(is_wrong, extent)| {
        let change = change.clone();
        Rule::new(text.to_owned() + &extent.replace("EDGE", &replay.edge.to_string())).fetching(
            move |step, request, out| {
                replay.read(step, request, request.slot, out);
                if halves.contains(&request.half) && is_wrong(step, request.slot, replay.edge) {
                    change(step, request, out);
                }
            },
        )
    })
}

pub(super) fn rules<'a>(replay: &'a Replay<'a>, others: &'a [Layer]) -> Vec<Rule<'a>> {
    let mut all = rotations(replay);
    for ((layer, rows), (halves, what)) in iproduct!(others, HALVES) {
        let text = format!("the {what} come from another layer's cache, that of layer {layer}");
        let rules = changing(replay, &text, halves, |_, request, out| {
            copy(&rows[request.half as usize], request.slot, replay.kv_head(request.head), out)
        });
        all.extend(rules);
    }
    // The key-value head that is read, given the query head, the right one and their number.
    type HeadMap = fn(usize, usize, usize) -> usize;
    let maps: [(HeadMap, &str); 7] = [
        (
            |head, _, count| head % count,
            "the key-value heads are tiled across the query heads instead of repeated",
        ),
        (|_, _, _| 0, "every query head reads the first"),
        (|_, _, count| count - 1, "every query head reads the last"),
        (|_, right, count| (right + 1) % count, "each query head reads the next"),
        (|_, right, count| (right + count - 1) % count, "each query head reads the previous"),
        (|_, right, count| count - 1 - right, "they are in reverse order"),
        (
            |head, _, count| (head / count).min(count - 1),
            "the query head is divided by their number, not by the group's size",
        ),
    ];
    for ((map, how), (halves, what)) in iproduct!(maps, HALVES) {
        let text = format!("the {what} come from the wrong KV head of the cache ({how})");
        all.extend(changing(replay, &text, halves, move |_, request, out| {
            let head = map(request.head, replay.kv_head(request.head), replay.attention.kv_heads);
            copy(replay.own(request.half), request.slot, head, out);
        }));
    }
    if replay.attention.dim == replay.attention.value_dim {
        for (halves, text) in HALVES.iter().map(|it| it.0).zip([
            "keys and values are swapped in the cache",
            "the key cache holds the values",
            "the value cache holds the keys",
        ]) {
            all.extend(changing(replay, text, halves, |_, request, out| {
                let other = if request.half == Half::Keys { Half::Values } else { Half::Keys };
                copy(replay.own(other), request.slot, replay.kv_head(request.head), out);
            }));
        }
    }
    all.extend(narrowed(replay));
    all
}

/// Steps of an int8 cache in one unit.
const INT8_STEPS: [f64; 12] =
    [8.0, 10.0, 15.875, 16.0, 20.0, 31.75, 32.0, 50.0, 63.5, 64.0, 100.0, 127.0];

fn narrowed<'a>(replay: &'a Replay<'a>) -> Vec<Rule<'a>> {
    let mut all = Vec::new();
    let roundings = [Rounding::F16, Rounding::BF16, Rounding::FP8_UNSCALED, Rounding::WHOLE_ROW];
    for (rounding, (halves, what)) in iproduct!(roundings, HALVES) {
        let text = format!("the cache's {what} are rounded to {rounding}");
        all.extend(changing(replay, &text, halves, move |_, _, out| rounding.apply(out.into())));
    }
    for (halves, what) in HALVES {
        for rounding in [Rounding::WHOLE_ROW, Rounding::GROUPS_OF_32, Rounding::Q8_0] {
            let text = format!("the cache's {what} are rounded to {rounding}");
            let round = move |_: &Step<'_>, request: Request, out: &mut [f64]| {
                let mut row = replay.own(request.half).select(Axis(0), &[request.slot]);
                rounding.apply(row.row_mut(0));
                copy(&row, 0, replay.kv_head(request.head), out);
            };
            all.extend(changing(replay, &text, halves, round).into_iter().take(1));
        }
        for (steps, wraps) in iproduct!(INT8_STEPS, [false, true]) {
            let beyond = if wraps { "overflow and wrap around" } else { "saturate" };
            let text = format!(
                "the cache's {what} are rounded to int8 with a fixed scale of 1/{steps}, so large ones {beyond}"
            );
            let round = move |_: &Step<'_>, _, out: &mut [f64]| {
                for value in out {
                    let code = (*value * steps).round_ties_even() as i64;
                    *value = if wraps { (code as i8).into() } else { code.clamp(-127, 127) as f64 }
                        / steps;
                }
            };
            all.extend(changing(replay, &text, halves, round).into_iter().take(1));
        }
        let dim = replay.attention.dim.min(replay.attention.value_dim);
        for end in crate::verifier::causes::inputs::loop_ends(dim) {
            let text = format!("the {what} lack the tail of each head, from channel {end} on");
            let [all_slots, newer, ..] =
                changing(replay, &text, halves, move |_, _, out| out[end..].fill(0.0));
            all.extend([all_slots, newer]);
        }
        for bound in [0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0, 16.0, 127.0, 448.0, 65504.0] {
            let text = format!("the cache's {what} saturate: they are clamped to ±{bound}");
            let clamp = move |_: &Step<'_>, _, out: &mut [f64]| {
                out.iter_mut().for_each(|it| *it = it.clamp(-bound, bound))
            };
            all.extend(changing(replay, &text, halves, clamp).into_iter().take(1));
        }
    }
    all
}

fn rotations<'a>(replay: &'a Replay<'a>) -> Vec<Rule<'a>> {
    let site = replay.site;
    let Operation::Rotate(rotation) = Site::new(site.model, site.inputs[1], site.values).operation
    else {
        return Vec::new();
    };
    let rotation = std::rc::Rc::new(Rotation { amplitude: 1.0, ..rotation });
    let positions = &site.values.sequence().positions;
    // By how many positions a key is turned further, given its own and the query's.
    type Turn = fn(&Step<'_>, usize, f64, f64) -> f64;
    let turns: [(Turn, &str); 5] = [
        (|_, _, own, _| -own, "the keys are cached before their rotation"),
        (|_, _, own, _| own, "the cached keys are rotated twice"),
        (
            |_, _, own, query| query - own,
            "the cached keys are rotated at the query's position, not their own",
        ),
        (
            |_, _, _, query| query,
            "the cached keys are rotated twice, the second time at the query's position",
        ),
        (
            |step, slot, own, _| {
                own * step.starts().iter().filter(|&&start| start > slot).count() as f64
            },
            "the cached keys are rotated twice and more, again at every chunk or decode step",
        ),
    ];
    let rules = turns.into_iter().flat_map(|(turn, text)| {
        let rotation = rotation.clone();
        changing(replay, text, &[Half::Keys], move |step, request, out| {
            let [own, query] = [request.slot, step.token].map(|token| f64::from(positions[token]));
            rotation.turn(out.into(), turn(step, request.slot, own, query));
        })
    });
    rules.collect()
}
