//! The operations that read and write what a sequence keeps.

use super::rows::call;
use super::{Compiler, bias_of, file, parameter_or};
use crate::backend::gpu::dispatch::{Arguments, Cached, Dispatch, Height, Value, Variant};
use crate::graph::{Attention, Function, Mamba3, Matrices, Node, Rule};
use crate::kernels::gpu::source::{SPLITS, Source};
use crate::kernels::kv::{KvType, PAGE_TOKENS};
use crate::kernels::linear_attention::LENGTH_EPSILON;

/// Those of a workgroup in the shaders of convolutions and scans.
const THREADS: usize = 64;
/// The query heads that share a read of a page in `attention.wgsl`.
const BUNDLE: usize = 4;

impl Compiler<'_> {
    /// The keys are stored, splits of the past are attended to, and their results are merged.
    pub(super) fn attention(&mut self, node: &Node, settings: Attention) {
        let Attention { heads, kv_heads, key_dim, value_dim, .. } = settings;
        let keeper = self.target.graph.keeper_of(node);
        let table =
            self.windows.iter().position(|&it| it == keeper.window()).expect("it is listed");
        let per_word = if self.target.kv_type == KvType::F16 { 2 } else { 1 };
        let words = settings.own_key_dim().div_ceil(per_word) + value_dim.div_ceil(per_word);
        let floats = kv_heads * words * PAGE_TOKENS;
        let cached = Cached { keeper: keeper.id, table: Some(table), floats };
        let shape = file("pages")
            .with("HEADS", heads)
            .with("KV_HEADS", kv_heads)
            .with("KEY_DIM", key_dim)
            .with("OWN_KEY_DIM", settings.own_key_dim())
            .with("VALUE_DIM", value_dim)
            .with("PER_WORD", per_word)
            .with("PAGE_TABLE", table)
            .with("WINDOW", settings.window.unwrap_or(usize::MAX));
        let around = file("attention_rows").joined(&shape);
        let [queries, keys, values] = [0, 1, 2].map(|index| self.input(node, index));
        let partials = Value::scratch(node, heads * SPLITS * (value_dim + 2));

        if keeper.id == node.id {
            let fused = self.fused(true);
            fused.needs(&around, Some(cached));
            let code = call("store", &[&fused.at(keys), &fused.at(values)]);
            fused.add(node, code, false, Some(kv_heads * words));
        }
        let source = file("attention")
            .joined(&shape)
            .with("SCALE", settings.scale)
            .with("SCORE_CAP", settings.score_cap.unwrap_or(0.0));
        let bundles = kv_heads * (heads / kv_heads).div_ceil(BUNDLE);
        self.push(Dispatch {
            nodes: vec![node.id],
            finishes: vec![Vec::new()],
            variants: vec![Variant::new(source, SPLITS, Height::ROWS, bundles)],
            arguments: Arguments::of([queries, partials]),
            cached: Some(cached),
            turns_per_page: key_dim + value_dim + 4 * PAGE_TOKENS,
            ..Dispatch::default()
        });
        let fused = self.fused(true);
        fused.needs(&around, Some(cached));
        let code = call("merge", &[&fused.at(partials), &fused.at(Value::of(node))]);
        fused.add(node, code, true, Some(node.width));
    }

    /// A kernel that goes through each sequence's tokens in order. Its values are the node's inputs
    /// and its output, and each of `tensors` gets a constant that says where it is.
    fn recurrent(&mut self, node: &Node, kernel: Recurrent<'_>) {
        let Recurrent { mut source, tensors, grid: [width, depth], state, turns_per_token } =
            kernel;
        let mut arguments =
            Arguments::of(self.target.graph.inputs(node).chain([node]).map(Value::of));
        for (name, floats) in tensors {
            source = source.with(name, arguments.add_floats(floats));
        }
        self.push(Dispatch {
            nodes: vec![node.id],
            finishes: vec![vec![node.id]],
            variants: vec![Variant::new(source, width, Height::Sequences, depth)],
            arguments,
            cached: Some(Cached { keeper: node.id, table: None, floats: state }),
            turns_per_token,
            ..Dispatch::default()
        });
    }

    pub(super) fn convolution(&mut self, node: &Node, function: Function) {
        let (width, taps) = (node.width, node.weights[0].columns());
        let kernel = Recurrent {
            source: file("conv")
                .with("WIDTH", width)
                .with("TAPS", taps)
                .with("ACTIVATION", function),
            tensors: &[("FILTERS", node.weights[0].to_vec()), ("BIAS", bias_of(node))],
            grid: [width.div_ceil(THREADS), 1],
            state: (taps - 1) * width,
            turns_per_token: 2 * taps,
        };
        self.recurrent(node, kernel);
    }

    pub(super) fn scan(&mut self, node: &Node) {
        let (width, size) = (node.width, node.weights[0].columns());
        let kernel = Recurrent {
            source: file("scan").with("WIDTH", width).with("SIZE", size),
            tensors: &[("RATES", node.weights[0].to_vec()), ("SKIP", bias_of(node))],
            grid: [width.div_ceil(THREADS), 1],
            state: size * width,
            turns_per_token: size,
        };
        self.recurrent(node, kernel);
    }

    pub(super) fn linear_attention(&mut self, node: &Node, sizes: Matrices, rule: Rule) {
        let Matrices { heads, key_heads, key_dim, value_dim, .. } = sizes;
        let [least, most] = match rule {
            Rule::Mamba2 { step_limits } => step_limits,
            _ => [0.0, f32::INFINITY],
        };
        let of_heads = |name| parameter_or(node, name, 0.0, heads);
        let kernel = Recurrent {
            source: matrices("linear_attention", sizes)
                .with("KEY_HEADS", key_heads)
                .with("OUTPUT", node.inputs.len())
                .with("IS_DELTA_RULE", rule == Rule::GatedDelta)
                .with("LENGTH_EPSILON", LENGTH_EPSILON)
                .with("LEAST_STEP", least)
                .with("MOST_STEP", most),
            tensors: &[
                ("STEP_BIAS", of_heads("dt_bias")),
                ("RATES", of_heads("a")),
                ("SKIP", of_heads("d")),
            ],
            grid: [value_dim.div_ceil(THREADS), heads],
            state: heads * key_dim * value_dim,
            turns_per_token: 2 * key_dim,
        };
        self.recurrent(node, kernel);
    }

    pub(super) fn mamba3(&mut self, node: &Node, sizes: Matrices, settings: Mamba3) {
        let Matrices { heads, key_dim, value_dim, rank, angles, .. } = sizes;
        let zeros = |name, len| parameter_or(node, name, 0.0, heads * len);
        let ones = |name| parameter_or(node, name, 1.0, heads * rank * value_dim);
        let kernel = Recurrent {
            source: matrices("mamba3", sizes)
                .with("RANK", rank)
                .with("ANGLES", angles)
                .with("GROUPS", settings.groups)
                .with("IS_MIMO", settings.is_mimo)
                .with("DECAY_FLOOR", settings.decay_floor)
                .with("HAS_NORM", settings.norm_epsilon.is_some())
                .with("NORM_EPSILON", settings.norm_epsilon.unwrap_or(0.0)),
            tensors: &[
                ("STEP_BIAS", zeros("dt_bias", 1)),
                ("SKIP", zeros("d", 1)),
                ("B_BIAS", zeros("b_bias", rank * key_dim)),
                ("C_BIAS", zeros("c_bias", rank * key_dim)),
                ("MIMO_X", ones("mimo_x")),
                ("MIMO_Z", ones("mimo_z")),
                ("MIMO_O", ones("mimo_o")),
                ("NORM", ones("norm")),
            ],
            grid: [1, heads],
            state: heads * (key_dim * value_dim + rank * (key_dim + value_dim) + angles),
            turns_per_token: (value_dim.div_ceil(THREADS) + 1) * (3 * key_dim + value_dim) * rank,
        };
        self.recurrent(node, kernel);
    }
}

struct Recurrent<'a> {
    source: Source,
    tensors: &'a [(&'a str, Vec<f32>)],
    /// The workgroups of one sequence.
    grid: [usize; 2],
    /// The floats that a sequence keeps.
    state: usize,
    turns_per_token: usize,
}

fn matrices(name: &'static str, Matrices { heads, key_dim, value_dim, .. }: Matrices) -> Source {
    file(name).with("HEADS", heads).with("KEY_DIM", key_dim).with("VALUE_DIM", value_dim)
}
