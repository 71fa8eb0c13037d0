//! Decides what each rank of a stage computes of each node.
//!
//! The matmul that ends an attention or a feed-forward block is divided by its columns, so each rank
//! gets a term of the sum. From there, each earlier node is narrowed to the channels that a rank
//! needs of it, as far back as the matmuls that begin the block. What cannot be narrowed, every rank
//! computes whole.

use std::ops::Range;

use itertools::Itertools;
use tokscope_engine::internal::{Attention, Held, Op, Portion};
use tokscope_engine::{Error, Graph, Node, Result, Tensor};

use super::narrowing::{input_portion, widened};

/// The most ranks in a stage that a refusal looks at.
const MOST_LISTED: usize = 64;

pub(crate) struct Division {
    /// For each node and each rank.
    held: Vec<Vec<Held>>,
    /// For each node, whether its terms are added up before anything reads it.
    is_reduced: Vec<bool>,
}

/// What each rank needs of a node, once one of its readers is known.
#[derive(Clone)]
enum Need {
    Whole,
    Portions(Vec<Portion>),
}

impl Division {
    /// The error lists the counts that work.
    pub fn new(graph: &Graph, ranks: usize) -> Result<Self> {
        Self::try_new(graph, ranks).map_err(|problem| {
            let counts = (1..=MOST_LISTED).filter(|&count| Self::try_new(graph, count).is_ok());
            Error::Argument(format!(
                "cannot divide this model's tensors among {ranks} ranks: {problem}; the counts \
                 that work are {}; a pipeline can use more ranks",
                counts.format(", ")
            ))
        })
    }

    fn try_new(graph: &Graph, ranks: usize) -> std::result::Result<Self, String> {
        let nodes = graph.nodes();
        let mut held = vec![vec![Held::Whole; ranks]; nodes.len()];
        if ranks == 1 {
            return Ok(Self { held, is_reduced: vec![false; nodes.len()] });
        }
        // Layers that share keys must divide their heads alike, whatever their weights' types.
        let of_heads = nodes.iter().filter(|node| attention_before(graph, node).is_some());
        let head_block = of_heads.map(block_columns).max().unwrap_or(1);
        let mut needs: Vec<Option<Need>> = vec![None; nodes.len()];
        for node in nodes.iter().rev() {
            let own = &mut held[node.id.index()];
            if let Some(columns) = columns_by_rank(graph, node, head_block, ranks)? {
                *own = columns.into_iter().map(|it| Held::Term(Some(it))).collect();
            } else if node.id == graph.logits().id {
                let ranges = divide(node.width, 1, ranks)
                    .ok_or_else(|| format!("its vocabulary has only {} tokens", node.width))?;
                *own = portions(ranges, node.width).map(Held::Channels).collect();
            } else if let Some(Need::Portions(needed)) = needs[node.id.index()].take()
                && let Some(portions) = widened(node, needed)
            {
                *own = portions.into_iter().map(Held::Channels).collect();
            }
            for (index, input) in node.inputs.iter().enumerate() {
                let needed = own.iter().map(|held| input_portion(graph, node, held, index));
                let need = &mut needs[input.index()];
                *need = Some(joined(need.take(), needed.collect()));
            }
        }
        if !held.iter().any(|held| matches!(held[0], Held::Term(_))) {
            return Err("it has neither attention nor feed-forward blocks".into());
        }
        let is_reduced = postpone_reductions(graph, &mut held);
        Ok(Self { held, is_reduced })
    }

    /// By each rank of the stage.
    pub fn held(&self, node: &Node) -> &[Held] {
        &self.held[node.id.index()]
    }

    pub fn is_reduced(&self, node: &Node) -> bool {
        self.is_reduced[node.id.index()]
    }

    /// The share of a node's weights that one rank has.
    pub fn share(&self, node: &Node, position: usize) -> f64 {
        match &self.held(node)[position] {
            Held::Channels(it) | Held::Term(Some(it)) => it.range.len() as f64 / it.span as f64,
            Held::Whole | Held::Term(None) => 1.0,
        }
    }
}

fn block_columns(node: &Node) -> usize {
    node.weights.iter().map(Tensor::block_columns).max().unwrap_or(1)
}

fn is_linear(node: &Node) -> bool {
    matches!(node.op, Op::Matmul { soft_cap: None } | Op::ExpertMatmul)
}

/// The attention whose heads this matmul merges.
fn attention_before(graph: &Graph, matmul: &Node) -> Option<Attention> {
    fn behind(graph: &Graph, node: &Node) -> Option<Attention> {
        match node.op {
            Op::Attention(attention) => Some(attention),
            Op::GatedActivation(_) | Op::HeadMatmul | Op::Scale(_) => {
                graph.inputs(node).find_map(|input| behind(graph, input))
            }
            _ => None,
        }
    }
    behind(graph, graph.inputs(matmul).next().filter(|_| is_linear(matmul))?)
}

fn ends_feed_forward(graph: &Graph, matmul: &Node) -> bool {
    let Some(input) = graph.inputs(matmul).next().filter(|_| is_linear(matmul)) else {
        return false;
    };
    matches!(input.op, Op::Activation(_) | Op::GatedActivation(_) | Op::ClampedSwiglu { .. })
        && graph.inputs(input).all(is_linear)
}

/// For a matmul that ends a block, each rank's columns.
fn columns_by_rank(
    graph: &Graph,
    node: &Node,
    head_block: usize,
    ranks: usize,
) -> std::result::Result<Option<Vec<Portion>>, String> {
    let Some(columns) = node.weights.first().map(Tensor::columns) else { return Ok(None) };
    let ranges = if let Some(attention @ Attention { heads, kv_heads, .. }) =
        attention_before(graph, node)
    {
        let size = columns / heads;
        let step = (1..=heads).find(|count| count * size % head_block == 0).unwrap_or(heads);
        let by_rank = divide_heads(attention, step, ranks).ok_or_else(|| {
            format!(
                "{node} merges {heads} heads of {size} channels, with {kv_heads} of keys, in \
                 blocks of {head_block} columns"
            )
        })?;
        by_rank.into_iter().map(|heads| heads.start * size..heads.end * size).collect()
    } else if ends_feed_forward(graph, node) {
        let block = block_columns(node);
        divide(columns, block, ranks)
            .ok_or_else(|| format!("{node} has {columns} columns, in blocks of {block}"))?
    } else {
        return Ok(None);
    };
    Ok(Some(portions(ranges, columns).collect()))
}

fn portions(ranges: Vec<Range<usize>>, span: usize) -> impl Iterator<Item = Portion> {
    ranges.into_iter().map(move |range| Portion { range, span })
}

/// As evenly as multiples of `step` allow. `None` if some would get nothing.
fn divide(len: usize, step: usize, count: usize) -> Option<Vec<Range<usize>>> {
    let steps = len.div_ceil(step);
    let start = |index: usize| (index * steps / count * step).min(len);
    (steps >= count).then(|| (0..count).map(|index| start(index)..start(index + 1)).collect())
}

/// A rank gets whole groups of the heads that share keys, or else part of one group, whose keys it
/// then computes and keeps too. Cuts are at multiples of `step` heads.
fn divide_heads(attention: Attention, step: usize, ranks: usize) -> Option<Vec<Range<usize>>> {
    let Attention { heads, kv_heads, .. } = attention;
    let group = heads / kv_heads;
    let groups = (1..=kv_heads).find(|count| count * group % step == 0).unwrap_or(kv_heads);
    divide(heads, groups * group, ranks).or_else(|| {
        let sharers = divide(ranks, 1, kv_heads).filter(|_| groups == 1)?;
        let within = sharers.iter().enumerate().map(|(index, sharers)| {
            let (first, own) = (index * group, divide(group, step, sharers.len())?);
            Some(own.into_iter().map(move |heads| first + heads.start..first + heads.end))
        });
        Some(within.collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
    })
}

/// What serves both the readers so far and one more.
fn joined(so_far: Option<Need>, more: Option<Vec<Portion>>) -> Need {
    match (so_far, more) {
        (None, Some(more)) => Need::Portions(more),
        (Some(Need::Portions(known)), Some(more)) if known[0].span == more[0].span => {
            let hull = |(a, b): (Portion, Portion)| Portion {
                range: a.range.start.min(b.range.start)..a.range.end.max(b.range.end),
                span: a.span,
            };
            Need::Portions(known.into_iter().zip(more).map(hull).collect())
        }
        _ => Need::Whole,
    }
}

/// Terms go on through linear operations, so routed and shared experts take one reduction together.
/// Returns which nodes are still reduced.
fn postpone_reductions(graph: &Graph, held: &mut [Vec<Held>]) -> Vec<bool> {
    let readers = graph.nodes().iter().flat_map(|node| &node.inputs).counts();
    let mut is_reduced = Vec::from_iter(held.iter().map(|it| matches!(it[0], Held::Term(_))));
    for node in graph.nodes() {
        let linear_in = match node.op {
            Op::Add => &node.inputs[..],
            Op::Scale(_) | Op::ExpertSum => &node.inputs[..1],
            Op::GatedActivation(_) => &node.inputs[1..],
            _ => continue,
        };
        let own = &mut held[node.id.index()];
        if own[0] == Held::Whole
            && linear_in.iter().all(|input| is_reduced[input.index()] && readers[input] == 1)
        {
            own.fill(Held::Term(None));
            linear_in.iter().for_each(|input| is_reduced[input.index()] = false);
            is_reduced[node.id.index()] = true;
        }
    }
    is_reduced
}
