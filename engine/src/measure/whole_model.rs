//! Cases that run a whole model through the public [`Engine`].

use tokscope_base::Result;

use super::inputs::{random_matrix, random_values};
use super::prepared::PreparedCase;
use crate::arch::Family;
use crate::arch::config::Config;
use crate::engine::{Engine, EngineOptions};
use crate::format::blocks::DType;
use crate::format::tensor::Tensor;
use crate::graph::{Graph, Node, Rope};
use crate::model::Model;

const PREFILL_TOKENS: usize = 64;
const DECODE_DEPTH: usize = 64;

/// Two layers with the mix of types of a small Q4_K_M file.
pub(super) fn small_model() -> Result<Model> {
    let config = Config {
        ffn_size: 1024,
        heads: 6,
        kv_heads: 2,
        head_dim: 64,
        rope: Rope::plain(1e4, 64),
        attention_scale: 0.125,
        ..Config::outline(Family::Llama, [1024, 384, 2, 1024], 1e-5).expect("the sizes are valid")
    };
    let mut graph = config.graph();
    give_random_weights(&mut graph, |node| match (node.role(), node.layer) {
        ("embed" | "v", _) => DType::Q8_0,
        ("ffn_out", Some(0)) => DType::Q6_K,
        ("ffn_out", _) => DType::Q4_K,
        _ => DType::Q5_0,
    });
    Ok(Model::in_memory("random weights", config, graph))
}

/// A model of any graph, with random f32 weights. Its configuration has only the outline.
pub fn random_model(graph: Graph) -> Model {
    random_model_in(graph, DType::F32)
}

/// The same, with matmuls of this type.
pub(crate) fn random_model_in(mut graph: Graph, dtype: DType) -> Model {
    give_random_weights(&mut graph, |node| if node.op.is_matmul() { dtype } else { DType::F32 });
    let layers =
        graph.nodes().iter().filter_map(|node| node.layer).max().map_or(1, |last| last + 1);
    let sizes = [graph.logits().width, graph.token_embedding().width, layers, 1024];
    let config = Config::outline(Family::Llama, sizes, 0.0).expect("the sizes are valid");
    Model::in_memory("random weights", config, graph)
}

/// Matrices get the type that `dtype_of` names, and the output is tied to an embedding of its shape.
fn give_random_weights(graph: &mut Graph, dtype_of: impl Fn(&Node) -> DType) {
    let mut seeds = 1..;
    for node in &mut graph.nodes {
        let lens = node.parameter_shapes.iter().map(|(_, dims)| dims.iter().product());
        let parameter = |len| Tensor::vector("random", random_values(len, 0).iter().copied());
        node.parameters = lens.map(parameter).collect();
        let Some(shape) = node.shape else { continue };
        let (dtype, rows, columns) = match shape.dims()[..] {
            [rows, columns] => (dtype_of(node), rows, columns),
            ref dims => (DType::F32, 1, dims[0]),
        };
        let seeds = seeds.by_ref().take(shape.count());
        node.weights = seeds.map(|seed| random_matrix(dtype, rows, columns, seed)).collect();
    }
    let (logits, others) = graph.nodes.split_last_mut().expect("a graph has nodes");
    if logits.shape.map(|it| it.dims()) == others[0].shape.map(|it| it.dims()) {
        logits.weights.clone_from(&others[0].weights);
        logits.is_tied = true;
    }
}

pub(super) fn prefill(model: &Model, options: &EngineOptions) -> Result<PreparedCase> {
    steps(model, options, 0, PREFILL_TOKENS)
}

pub(super) fn decode(model: &Model, options: &EngineOptions) -> Result<PreparedCase> {
    steps(model, options, DECODE_DEPTH, 1)
}

/// Each run feeds the same `count` tokens after the same `depth`.
fn steps(
    model: &Model,
    options: &EngineOptions,
    depth: usize,
    count: usize,
) -> Result<PreparedCase> {
    let vocabulary = model.config().vocab_size;
    let tokens: Vec<u32> = (0..depth + count).map(|i| ((i * 37 + 5) % vocabulary) as u32).collect();
    let mut engine = Engine::new(model, options)?;
    let mut cache = engine.new_cache().with_limit(tokens.len());
    if depth > 0 {
        engine.forward(&mut cache, &tokens[..depth])?;
    }
    let start = (!cache.can_go_back()).then(|| cache.clone());
    Ok(PreparedCase::timing_itself(move |times, out| {
        for left in (0..times).rev() {
            match &start {
                Some(start) => cache.clone_from(start),
                None => cache.truncate(depth),
            }
            let logits = engine.forward(&mut cache, &tokens[depth..])?;
            if left == 0 {
                out.sized(logits.len()).copy_from_slice(logits);
            }
        }
        Ok(None)
    }))
}
