//! Turns each operation into dispatches of the shaders, and says which operations have none.

mod matrices;
mod rows;
mod sequences;

use super::dispatch::{Dispatch, RowTable, Value};
use crate::backend::cpu::Angles;
use crate::graph::{Function, Graph, Node, Op, Rule};
use crate::kernels::device::Adapter;
use crate::kernels::gpu::panels::RowFormat;
use crate::kernels::gpu::source::{MOST_EXPERTS, Source};
use crate::kernels::kv::{KvType, PAGE_TOKENS};
use rows::Fused;

/// The floats in a workgroup's memory that every device has.
const WORKGROUP_FLOATS: usize = 4096;

/// What kernels are chosen by.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub graph: &'a Graph,
    pub adapter: &'a Adapter,
    pub kv_type: KvType,
    pub exact: bool,
}

/// Why a node has to run on the CPU, if it has to.
pub(super) fn lacks_kernel(node: &Node, target: Target<'_>) -> Option<String> {
    let too_large = |is_so: bool| is_so.then(|| "too large for its GPU kernel".to_owned());
    match node.op {
        Op::Embedding { .. } | Op::PositionEmbedding | Op::ExpertLookup => {
            Some("a look-up, whose table needs no GPU memory".into())
        }
        Op::Gather(_) if node.inputs.is_empty() => Some("it comes from another rank".into()),
        Op::Compress(_) | Op::SelectEntries(_) | Op::SparseAttention(_) => {
            Some(format!("no GPU kernel for {}", node.kind()))
        }
        Op::Matmul { .. } | Op::HeadMatmul | Op::ExpertMatmul => {
            let formats =
                Vec::from_iter(node.weights.iter().map(|it| RowFormat::of(it, target.exact)));
            match formats[0].filter(|_| formats.iter().all(|it| *it == formats[0])) {
                Some(format) => too_large(
                    formats.len() > MOST_EXPERTS
                        || format.panel_bytes() > target.adapter.binding_bytes,
                ),
                None => Some(format!("no GPU kernel for {} weights", node.weights[0].dtype())),
            }
        }
        Op::Attention(_) if target.kv_type.is_compressed() => {
            Some(format!("no GPU kernel for a {} cache", target.kv_type))
        }
        // Four queries, and two values for each of their scores.
        Op::Attention(it) => too_large(4 * (it.key_dim + 2 * PAGE_TOKENS) > WORKGROUP_FLOATS),
        Op::LinearAttention(it, Rule::Mamba3(_)) => {
            too_large(it.rank * (2 * it.key_dim + it.value_dim) > WORKGROUP_FLOATS)
        }
        Op::TopK(_) => too_large(target.graph[node.inputs[0]].width > MOST_EXPERTS),
        _ => None,
    }
}

/// Gathers the dispatches of neighbouring nodes.
pub(super) struct Compiler<'a> {
    target: Target<'a>,
    dispatches: Vec<Dispatch>,
    /// Row operations that the next may still join.
    fused: Fused,
    /// What a row's record holds after its slot and its page tables.
    pub row_tables: Vec<RowTable>,
    /// Each different window has a page table.
    pub windows: Vec<Option<usize>>,
}

impl<'a> Compiler<'a> {
    pub fn new(target: Target<'a>, windows: Vec<Option<usize>>) -> Self {
        let (dispatches, row_tables) = Default::default();
        Self { target, dispatches, fused: Fused::default(), row_tables, windows }
    }

    /// The dispatches so far. Nothing is fused across this call.
    pub fn take(&mut self) -> Vec<Dispatch> {
        self.dispatches.extend(std::mem::take(&mut self.fused).finish());
        std::mem::take(&mut self.dispatches)
    }

    fn push(&mut self, dispatch: Dispatch) {
        self.dispatches.extend(std::mem::take(&mut self.fused).finish());
        self.dispatches.push(dispatch);
    }

    /// The kernel that a row operation is to join.
    fn fused(&mut self, uses_cache: bool) -> &mut Fused {
        if !self.fused.has_room(uses_cache) {
            self.dispatches.extend(std::mem::take(&mut self.fused).finish());
        }
        &mut self.fused
    }

    fn input(&self, node: &Node, index: usize) -> Value {
        Value::of(&self.target.graph[node.inputs[index]])
    }

    /// The table's place in a row's record.
    fn row_table(&mut self, table: RowTable) -> usize {
        if !self.row_tables.contains(&table) {
            self.row_tables.push(table.clone());
        }
        let earlier = self.row_tables.iter().take_while(|it| **it != table);
        1 + self.windows.len() + earlier.map(RowTable::words).sum::<usize>()
    }

    /// Only matmuls have several nodes in a job.
    pub fn compile(&mut self, job: &[Node]) {
        let node = &job[0];
        match &node.op {
            Op::Matmul { .. } | Op::HeadMatmul | Op::ExpertMatmul => self.matmuls(job),
            &Op::RmsNorm { epsilon, span } => self.rms_norm(node, span, epsilon),
            &Op::LayerNorm { epsilon } => self.layer_norm(node, epsilon),
            &Op::Rope { ref rope, head_dim, placement } => {
                let angles = Angles { rope: rope.clone(), group: placement.group };
                self.rope(node, angles, head_dim, placement)
            }
            &Op::Activation(function) => self.elementwise(node, "activation", &[&function]),
            &Op::GatedActivation(function) => {
                self.elementwise(node, "gated_activation", &[&function, &0.0])
            }
            &Op::ClampedSwiglu { limit } => {
                self.elementwise(node, "gated_activation", &[&Function::Silu, &limit])
            }
            Op::Add => self.add(node),
            &Op::Scale(factor) => {
                let learned = node.weights.first().map_or(1.0, |it| it.to_vec()[0]);
                let place = self.row_table(RowTable::Factor { factor, learned });
                self.elementwise(node, "scale", &[&place])
            }
            Op::Gather(stretches) => self.gather(node, stretches),
            Op::ExpertSum | Op::ReadStreams => {
                let parts = self.input(node, 0).width / node.width;
                self.elementwise(node, "weighted_sum", &[&parts])
            }
            &Op::TopK(routing) => self.top_k(node, routing),
            &Op::ExpertWeights { routing, normalises } => {
                self.expert_weights(node, routing, normalises)
            }
            &Op::StreamWeights(sinkhorn) => self.stream_weights(node, sinkhorn),
            Op::WriteStreams => self.write_streams(node),
            &Op::Attention(settings) => self.attention(node, settings),
            &Op::Conv(function) => self.convolution(node, function),
            Op::Scan => self.scan(node),
            &Op::LinearAttention(sizes, Rule::Mamba3(settings)) => {
                self.mamba3(node, sizes, settings)
            }
            &Op::LinearAttention(sizes, rule) => self.linear_attention(node, sizes, rule),
            Op::Embedding { .. }
            | Op::PositionEmbedding
            | Op::ExpertLookup
            | Op::Compress(_)
            | Op::SelectEntries(_)
            | Op::SparseAttention(_) => unreachable!("{node} was placed on the CPU"),
        }
    }
}

fn file(name: &'static str) -> Source {
    Source::default().with_file(name)
}

/// A node's parameter, or `len` times the value that would change nothing.
fn parameter_or(node: &Node, name: &str, neutral: f32, len: usize) -> Vec<f32> {
    node.parameter(name).unwrap_or_else(|| vec![neutral; len])
}

fn bias_of(node: &Node) -> Vec<f32> {
    node.bias.as_ref().map_or_else(|| vec![0.0; node.width], |bias| bias.to_vec())
}
