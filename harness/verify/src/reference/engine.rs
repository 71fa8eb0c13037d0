//! Our own engine as the reference.

use anyhow::Result;
use tokscope_engine::internal::{self, Op, head_size, operand_of};
use tokscope_engine::{Engine, EngineOptions, Graph, Model, Node};
use tokscope_trace::{Precision, Trace, TraceWriter};

use super::{Operand, Reference, Step, check_ids};
use crate::record::{DEFAULT_CHUNK, in_exact_mode, replay, steps};

/// The engine in exact mode.
pub struct EngineReference {
    model: Model,
    options: EngineOptions,
    /// Made on first use, since most traces need none.
    engine: Option<Engine>,
    steps: Vec<Step>,
}

impl EngineReference {
    pub fn new(model: &Model, options: &EngineOptions) -> Self {
        let options = in_exact_mode(options);
        let steps = model.graph().nodes().iter().map(|node| step_of(model.graph(), node));
        Self { model: model.clone(), options, engine: None, steps: steps.collect() }
    }

    /// Frees the engine's memory until it is needed again.
    pub fn release(&mut self) {
        self.engine = None;
    }
}

fn step_of(graph: &Graph, node: &Node) -> Step {
    let attention = operand_of(graph, node);
    let operand = attention.and_then(|(_, operand)| match operand {
        internal::Operand::Queries => Some(Operand::Queries),
        internal::Operand::Keys => Some(Operand::Keys),
        internal::Operand::Values => None,
    });
    let mut in_layer = graph.nodes().iter().filter(|it| it.layer == node.layer);
    let rotated = in_layer.find_map(|it| match &it.op {
        Op::Rope { rope, .. } => Some(rope.channels),
        _ => None,
    });
    let head_size = head_size(graph, node);
    Step {
        name: node.name.clone(),
        width: node.width,
        inputs: node.inputs.iter().map(|id| id.index()).collect(),
        head_size,
        operand,
        // A converter permutes the heads of layers without RoPE too.
        rotated: operand.and(rotated.or(head_size)).into_iter().collect(),
        scale: attention.map(|(it, _)| it.scale.into()),
        has_matrix: node.op.is_matmul(),
        tiled_heads: tiled_heads(graph, node),
        // Other engines scale the logits, not their input; the last mix has too few values; and
        // tiled heads are a layout of the hook before them.
        needs_a_name: node.role().starts_with("expert")
            || node.op.is_choice()
            || matches!(
                node.role(),
                "final_scaled" | "final_mix" | "final_mix_weights" | "ssm_tiled"
            ),
        ..Step::default()
    }
}

fn tiled_heads(graph: &Graph, node: &Node) -> Option<[usize; 2]> {
    const BY_VALUE_HEAD: [&str; 8] =
        ["v", "v_conv", "gate", "beta", "alpha", "scan", "norm", "gated"];
    node.role().strip_prefix("ssm_").filter(|role| BY_VALUE_HEAD.contains(role))?;
    let in_layer = |role| graph.node(&format!("layers.{}.{role}", node.layer?));
    match in_layer("ssm_tiled").and(in_layer("ssm_scan"))?.op {
        Op::LinearAttention(sizes, _) => Some([sizes.key_heads, sizes.heads / sizes.key_heads]),
        _ => None,
    }
}

impl Reference for EngineReference {
    fn steps(&self) -> &[Step] {
        &self.steps
    }

    fn replay(&mut self, values: &Trace) -> Result<Trace> {
        check_ids(&values.name, values.tokens(), self.model.config().vocab_size)?;
        let engine = match &mut self.engine {
            Some(engine) => engine,
            none => none.insert(Engine::new(&self.model, &self.options)?),
        };
        isolate(engine, values, 0)
    }
}

/// The engine's output at every hook, given the trace's values at the hooks before it. The last
/// `decoded` tokens go through the cache one at a time.
pub fn isolate(exact: &mut Engine, values: &Trace, decoded: usize) -> Result<Trace> {
    let sequence = &values.sequence;
    let mut writer = TraceWriter::scratch(sequence, Precision::F32)?;
    replay(
        exact,
        sequence,
        &steps(sequence.len(), DEFAULT_CHUNK, decoded),
        |node, first, rows| {
            writer.append_named(&node.name, node.width, rows)?;
            if let Some(table) = values.table(&node.name) {
                table.read(first, rows);
            }
            Ok(())
        },
    )?;
    writer.into_trace("the engine")
}
