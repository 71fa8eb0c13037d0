//! Divides the layers among the stages of a pipeline, by their memory and their speed.

use tokscope_engine::internal::{Op, State};
use tokscope_engine::{Error, Graph, Node, Result, Tensor};

use crate::shard::nodes_of;

/// Memory is left for a cache of so many tokens.
const RESERVED_TOKENS: usize = 4096;
/// Speeds closer than this count as equal, so that equal machines divide alike in every run.
const SAME_SPEED: f64 = 1.25;

/// What a layer asks of its stage.
#[derive(Clone, Copy)]
pub(crate) struct Cost {
    pub bytes: f64,
    /// Multiply-adds for each token of a prompt.
    pub work: f64,
}

/// What a stage has.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub bytes: f64,
    pub speed: f64,
}

/// The weights that each token is multiplied by.
pub(crate) fn work_of(graph: &Graph, node: &Node) -> f64 {
    let size = |matrix: &Tensor| (matrix.rows() * matrix.columns()) as f64;
    match node.op {
        Op::ExpertMatmul => size(&node.weights[0]) * graph[node.inputs[1]].width as f64,
        _ if node.op.is_matmul() => node.weights.iter().map(size).sum(),
        _ => 0.0,
    }
}

/// An embedding is read a row at a time, and takes next to no memory.
pub(crate) fn weight_bytes(node: &Node) -> usize {
    let matrices = node.weights.iter().filter(|_| node.op.is_matmul());
    matrices.map(Tensor::multiplied_bytes).sum()
}

pub(crate) fn layer_costs(graph: &Graph, layers: usize) -> Vec<Cost> {
    let cache_bytes = |node: &Node| match node.state {
        Some(State::Kv { heads, key_dim, value_dim, window }) => {
            2 * heads * (key_dim + value_dim) * window.unwrap_or(usize::MAX).min(RESERVED_TOKENS)
        }
        _ => 0,
    };
    let cost = |layer| {
        let nodes = &graph.nodes()[nodes_of(graph, layer..layer + 1)];
        let for_prompts = nodes.iter().filter(|node| !node.is_for_logits);
        Cost {
            bytes: nodes.iter().map(|it| (weight_bytes(it) + cache_bytes(it)) as f64).sum(),
            work: for_prompts.map(|node| work_of(graph, node)).sum(),
        }
    };
    (0..layers).map(cost).collect()
}

/// Refuses more stages than layers, and counts of layers that are not the model's.
pub(crate) fn check(layers: usize, stages: usize, given: &[usize]) -> Result<()> {
    let problem = if stages > layers {
        format!(
            "cannot divide {layers} layers among {stages} stages; the counts that work are 1 to {layers}"
        )
    } else if !given.is_empty()
        && (given.len() != stages || given.contains(&0) || given.iter().sum::<usize>() != layers)
    {
        format!(
            "found stages of {given:?} layers, expected {stages} counts above 0 that add up to {layers}"
        )
    } else {
        return Ok(());
    };
    Err(Error::Argument(problem))
}

/// Each stage's number of layers, and by what factor the fullest stage exceeds its memory; 1 if
/// none does. Work is in proportion to speed as far as memory allows.
pub(crate) fn divide(costs: &[Cost], stages: &[Capacity]) -> (Vec<usize>, f64) {
    let fastest = stages.iter().map(|it| it.speed).fold(0.0, f64::max);
    let fullness = |stage: usize, cost: Cost| cost.bytes / stages[stage].bytes;
    let (_, least_fullness) = cheapest(costs, stages.len(), fullness, f64::max);
    let excess = least_fullness.max(1.0);
    // A sum of squares is least when all stages take equally long.
    let squared = |stage: usize, cost: Cost| match stages[stage].speed {
        _ if fullness(stage, cost) > excess => f64::INFINITY,
        speed if speed * SAME_SPEED >= fastest => cost.work * cost.work / fastest,
        speed => cost.work * cost.work / speed,
    };
    (cheapest(costs, stages.len(), squared, |a, b| a + b).0, excess)
}

/// The division with the least price, where `combine` joins the prices of stages. Of equal ones, it
/// has the fewest layers in the last stage, which has the output matrix too.
fn cheapest(
    costs: &[Cost],
    stages: usize,
    price: impl Fn(usize, Cost) -> f64,
    combine: fn(f64, f64) -> f64,
) -> (Vec<usize>, f64) {
    // For each number of layers, their best division among the stages so far.
    let mut best = vec![(Vec::new(), f64::INFINITY); costs.len() + 1];
    best[0].1 = 0.0;
    for stage in 0..stages {
        let extended = |end: usize| {
            let (mut own, mut found) =
                (Cost { bytes: 0.0, work: 0.0 }, (Vec::new(), f64::INFINITY));
            for start in (0..end).rev() {
                own.bytes += costs[start].bytes;
                own.work += costs[start].work;
                let total = combine(best[start].1, price(stage, own));
                if total < found.1 * (1.0 - 1e-9) {
                    found = ([&best[start].0[..], &[end - start]].concat(), total);
                }
            }
            found
        };
        best = (0..=costs.len()).map(extended).collect();
    }
    best.pop().expect("there are layers")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn divided(stages: &[(f64, f64)]) -> (Vec<usize>, f64) {
        let stages = stages.iter().map(|&(bytes, speed)| Capacity { bytes, speed });
        divide(&[Cost { bytes: 10.0, work: 1.0 }; 12], &Vec::from_iter(stages))
    }

    #[test]
    fn layers_follow_speed_as_far_as_memory_allows() {
        const AMPLE: f64 = f64::INFINITY;
        assert_eq!(divided(&[(AMPLE, 1.0), (AMPLE, 3.0)]), (vec![3, 9], 1.0));
        assert_eq!(divided(&[(AMPLE, 1.0), (AMPLE, 1.2)]), (vec![6, 6], 1.0));
        assert_eq!(divided(&[(AMPLE, 1.0), (55.0, 3.0)]), (vec![7, 5], 1.0));
        assert_eq!(divided(&[(AMPLE, 1.0), (AMPLE, 1e-6)]), (vec![11, 1], 1.0));
        assert_eq!(divided(&[(AMPLE, 1.0); 5]).0, [3, 3, 2, 2, 2]);
    }

    #[test]
    fn a_model_that_fits_nowhere_is_divided_by_memory() {
        assert_eq!(divided(&[(20.0, 9.0), (40.0, 1.0)]), (vec![4, 8], 2.0));
    }
}
