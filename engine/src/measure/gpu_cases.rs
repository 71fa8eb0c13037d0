//! A GPU's kernels, each as one operation of a small graph, timed by the device's timestamps.

use std::time::Duration;

use tokscope_base::Result;

use super::cases::KernelCase;
use super::prepared::PreparedCase;
use super::whole_model::{self, random_model_in};
use crate::backend::feed::{Feed, Logits};
use crate::engine::{Engine, EngineOptions};
use crate::format::blocks::DType;
use crate::graph::{Attention, Builder, Function, Matrices, NodeId, Rope, Routing, Rule};
use crate::model::Model;

const WIDTH: usize = 1024;
const VOCABULARY: usize = 64;
const PREFILL_TOKENS: usize = 64;
/// The nodes whose time counts have a role that starts so.
const TIMED: &str = "timed";

/// Adds the operation to a graph, after a value of [`WIDTH`] channels.
type Operation = fn(&mut Builder, NodeId) -> NodeId;

const OPERATIONS: [(&str, Operation); 7] = [
    ("attention", |graph, x| {
        let settings = Attention {
            heads: 8,
            kv_heads: 2,
            key_dim: 128,
            value_dim: 128,
            scale: 0.088,
            window: None,
            score_cap: None,
            is_latent: false,
        };
        let [keys, values] = ["k", "v"].map(|role| graph.matmul(role, x, 256));
        graph.attention(TIMED, [x, keys, values], settings)
    }),
    ("rows", |graph, x| {
        let normal = graph.rms_norm("timed_norm", x, 1e-5);
        let turned = graph.rope("timed_rope", normal, &Rope::plain(1e4, 128), 128);
        let gated = graph.gated("timed_gate", Function::Silu, turned, x);
        graph.add(TIMED, &[x, gated])
    }),
    ("experts", |graph, x| {
        let scores = graph.matmul("router", x, 8);
        let chosen = graph.top_k("timed_choice", scores, 2, Routing::PLAIN);
        graph.expert_matmul(TIMED, x, chosen, [8, WIDTH / 2, WIDTH])
    }),
    ("convolution", |graph, x| graph.conv(TIMED, x, 4, Function::Silu)),
    ("scan", |graph, x| {
        let [b, c] = ["b", "c"].map(|role| graph.matmul(role, x, 16));
        graph.scan(TIMED, [x, x, b, c, x])
    }),
    ("gated_delta", |graph, x| {
        let steps = graph.matmul("dt", x, HEADS.heads);
        graph.linear_attention(TIMED, &[x, x, x, steps, steps], HEADS, Rule::GatedDelta)
    }),
    ("mamba2_scan", |graph, x| {
        let joined = graph.join_heads("xbc", &[x, x, x], 1);
        let steps = graph.matmul("dt", x, HEADS.heads);
        let rule = Rule::Mamba2 { step_limits: [0.0, f32::INFINITY] };
        graph.linear_attention(TIMED, &[joined, steps], HEADS, rule)
    }),
];

const HEADS: Matrices =
    Matrices { heads: 8, key_heads: 8, key_dim: 128, value_dim: 128, rank: 1, angles: 0 };

fn model_around(operation: Operation, dtype: DType) -> Model {
    let mut graph = Builder::default();
    let embedded = graph.embedding("embed", VOCABULARY, WIDTH, 1.0);
    graph.begin_layer(0);
    let output = operation(&mut graph, embedded);
    graph.begin_logits();
    graph.logits(output, VOCABULARY, None);
    random_model_in(graph.finish(), dtype)
}

/// Each run feeds the same `count` tokens after the same `depth`.
fn prepare(
    model: &Model,
    options: &EngineOptions,
    depth: usize,
    count: usize,
) -> Result<PreparedCase> {
    let tokens = Vec::from_iter((0..depth + count).map(|at| ((at * 37 + 5) % VOCABULARY) as u32));
    let mut engine = Engine::new(model, options)?;
    let mut start = engine.new_cache();
    engine.forward(&mut start, &tokens[..depth])?;
    let graph = model.graph().clone();
    Ok(PreparedCase::timing_itself(move |times, out| {
        let timings = engine.timed(|engine| {
            (0..times).try_for_each(|_| {
                let mut cache = start.clone();
                let logits = engine
                    .step(&mut [Feed::new(&mut cache, &tokens[depth..]).logits(Logits::All)])?;
                out.sized(logits.len()).copy_from_slice(logits);
                Ok(())
            })
        })?;
        let is_timed = |node: &NodeId| graph[*node].role().starts_with(TIMED);
        let timed = timings.iter().filter(|timing| timing.nodes.iter().any(is_timed));
        Ok(Some(Duration::from_secs_f64(timed.map(|timing| timing.seconds).sum::<f64>().abs())))
    }))
}

impl KernelCase {
    /// Those for options that name a GPU. The whole model's are timed by the clock.
    pub fn all_on_gpu() -> Vec<Self> {
        let matmul: Operation = |graph, x| graph.matmul(TIMED, x, WIDTH);
        let types = DType::ALL.into_iter().filter(|&dtype| dtype != DType::Q8_K);
        let matmuls = types.map(|dtype| (dtype.to_string(), matmul, dtype));
        let others = OPERATIONS.map(|(name, operation)| (name.to_owned(), operation, DType::Q4_0));
        let mut cases = Vec::new();
        for (name, operation, dtype) in matmuls.chain(others) {
            let depth = if name == "attention" { 512 } else { 1 };
            for (phase, tokens) in [("decode", 1), ("prefill", PREFILL_TOKENS)] {
                cases.push(Self::of_steps(format!("{name}/{phase}"), 1e-3, move |options| {
                    prepare(&model_around(operation, dtype), options, depth, tokens)
                }));
            }
        }
        cases.extend(Self::of_whole("model", whole_model::small_model));
        cases
    }
}
