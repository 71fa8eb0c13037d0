//! For each operation: which of its channels can be computed alone, from what, and with which weights.

use std::ops::Range;

use itertools::Itertools;
use tokscope_engine::internal::{Attention, Held, Op, Portion, State, Stretch};
use tokscope_engine::{Graph, Node, Tensor};

/// Portions that hold the needed ones, that can be computed alone, and that leave no channel out.
/// `None` if every rank has to compute the whole node.
pub(super) fn widened(node: &Node, mut portions: Vec<Portion>) -> Option<Vec<Portion>> {
    let span = portions[0].span;
    let is_plain = span == node.width;
    let step = match node.op {
        Op::Activation(_) | Op::GatedActivation(_) | Op::ClampedSwiglu { .. } | Op::Scale(_) => 1,
        Op::ExpertMatmul if span == node.weights[0].rows() => 1,
        Op::Matmul { .. } | Op::Gather(_) if is_plain => 1,
        Op::HeadMatmul if is_plain => node.weights[0].rows(),
        Op::Rope { head_dim, .. } if is_plain => head_dim,
        Op::RmsNorm { span, .. } if is_plain => span,
        Op::Attention(it) if is_plain => it.value_dim,
        _ => return None,
    };
    let starts = portions.iter().map(|it| it.range.start).skip(1).chain([span]).collect_vec();
    portions[0].range.start = 0;
    for (Portion { range, .. }, next) in portions.iter_mut().zip(starts) {
        *range = rounded_out(range.start..range.end.max(next), step);
        if let Op::Attention(it) = node.op
            && key_heads(it, range).len() > 1
        {
            *range = rounded_out(range.clone(), it.heads / it.kv_heads * step);
        }
    }
    portions.iter().any(|it| it.range.len() < span).then_some(portions)
}

fn rounded_out(range: Range<usize>, step: usize) -> Range<usize> {
    range.start / step * step..range.end.next_multiple_of(step)
}

/// A range of units of `from` channels, as one of units of `to`.
fn rescaled(range: &Range<usize>, from: usize, to: usize) -> Range<usize> {
    range.start / from * to..range.end.div_ceil(from) * to
}

/// Those that serve these channels of the output.
fn key_heads(attention: Attention, channels: &Range<usize>) -> Range<usize> {
    rescaled(channels, attention.heads / attention.kv_heads * attention.value_dim, 1)
}

/// The stretches that make these channels of a gather's output.
fn clipped(stretches: &[Stretch], channels: &Range<usize>) -> Vec<Stretch> {
    let mut end = 0;
    let clip = |&Stretch { input, start, len }: &Stretch| {
        let first = end;
        end += len;
        let kept = channels.start.max(first)..channels.end.min(end);
        (!kept.is_empty()).then(|| Stretch {
            input,
            start: start + kept.start - first,
            len: kept.len(),
        })
    };
    stretches.iter().filter_map(clip).collect()
}

/// What a rank reads of one of a node's inputs. `None` is all of it.
pub(super) fn input_portion(
    graph: &Graph,
    node: &Node,
    held: &Held,
    index: usize,
) -> Option<Portion> {
    let portion = match held {
        Held::Whole | Held::Term(None) => return None,
        Held::Term(Some(columns)) => return (index == 0).then(|| columns.clone()),
        Held::Channels(portion) => portion,
    };
    let range = match &node.op {
        Op::Matmul { .. } | Op::ExpertMatmul => return None,
        Op::HeadMatmul => {
            rescaled(&portion.range, node.weights[0].rows(), node.weights[0].columns())
        }
        &Op::Attention(it) => match index {
            0 => rescaled(&portion.range, it.value_dim, it.key_dim),
            1 => rescaled(&key_heads(it, &portion.range), 1, it.key_dim),
            _ => rescaled(&key_heads(it, &portion.range), 1, it.value_dim),
        },
        Op::Gather(stretches) => {
            let stretches = clipped(stretches, &portion.range);
            let own = || stretches.iter().filter(|it| it.input == index);
            own().map(|it| it.start).min()?..own().map(|it| it.start + it.len).max()?
        }
        _ => return Some(portion.clone()),
    };
    Some(Portion { range, span: graph[node.inputs[index]].width })
}

/// The values in a row that a rank has of a node.
pub(crate) fn width_of(node: &Node, held: &Held) -> usize {
    match held {
        Held::Channels(Portion { range, span }) => node.width / span * range.len(),
        Held::Whole | Held::Term(_) => node.width,
    }
}

/// Turns a copy of `whole` into one rank's part of it, whose inputs are its [`input_portion`]s.
pub(super) fn narrow(graph: &Graph, whole: &Node, held: &Held, is_first: bool, node: &mut Node) {
    let rows = |it: &Tensor, rows: &Range<usize>| it.slice(rows.clone(), 0..it.columns());
    let columns = |it: &Tensor, columns: &Range<usize>| it.slice(0..it.rows(), columns.clone());
    let elements = |it: &Tensor, range: &Range<usize>| {
        Tensor::of_floats(it.name(), &it.to_vec()[range.clone()], range.len())
    };
    node.width = width_of(whole, held);
    let range = match held {
        Held::Whole | Held::Term(None) => {
            node.weights.iter_mut().for_each(|it| *it = rows(it, &(0..it.rows())));
            return;
        }
        Held::Term(Some(Portion { range, .. })) => {
            node.weights.iter_mut().for_each(|it| *it = columns(it, range));
            node.lora.iter_mut().for_each(|lora| lora.a = columns(&lora.a, range));
            node.bias.take_if(|_| !is_first);
            return;
        }
        Held::Channels(portion) => &portion.range,
    };
    match &mut node.op {
        Op::Matmul { .. } | Op::ExpertMatmul => {
            node.weights.iter_mut().for_each(|it| *it = rows(it, range));
            node.lora.iter_mut().for_each(|lora| lora.b = rows(&lora.b, range));
            node.bias.iter_mut().for_each(|it| *it = elements(it, range));
        }
        Op::HeadMatmul => {
            let heads = &whole.weights[rescaled(range, whole.weights[0].rows(), 1)];
            node.weights = heads.iter().map(|it| rows(it, &(0..it.rows()))).collect();
        }
        Op::RmsNorm { .. } => {
            let for_each_channel = node.weights.iter_mut().filter(|it| it.columns() == whole.width);
            for_each_channel.for_each(|it| *it = elements(it, range));
        }
        Op::Attention(it) => {
            (it.heads, it.kv_heads) = (range.len() / it.value_dim, key_heads(*it, range).len());
            if let Some(State::Kv { heads, .. }) = &mut node.state {
                *heads = it.kv_heads;
            }
        }
        Op::Gather(stretches) => {
            let shifted = |it: Stretch| {
                let read =
                    input_portion(graph, whole, held, it.input).expect("it has this stretch");
                Stretch { start: it.start - read.range.start, ..it }
            };
            *stretches = clipped(stretches, range).into_iter().map(shifted).collect();
        }
        _ => {}
    }
}
