//! The operations on each row alone. Neighbours are fused into one kernel, since on a GPU they take
//! less time than a dispatch does.

use itertools::Itertools;

use super::{Compiler, bias_of, file, parameter_or};
use crate::backend::cpu::Angles;
use crate::backend::gpu::dispatch::{
    Arguments, Cached, Dispatch, Height, RowTable, Value, Variant,
};
use crate::graph::{Node, Placement, Routing, Sinkhorn, Stretch};
use crate::kernels::gpu::context::MOST_FUSED;
use crate::kernels::gpu::source::{Literal, MOST_VALUES, Source};

/// Those of a workgroup in `rows.wgsl`.
const THREADS: usize = 256;
/// More than any one operation names.
const MOST_OWN_VALUES: usize = 24;

/// Calls of the functions in `rows.wgsl` and its companions.
#[derive(Default)]
pub(super) struct Fused {
    dispatch: Dispatch,
    source: Source,
    operations: Vec<String>,
    /// The channels of the last operation, if each is computed alone.
    independent_channels: Option<usize>,
}

pub(super) fn call(function: &str, arguments: &[&dyn Literal]) -> String {
    format!("{function}({})", arguments.iter().map(|it| it.wgsl()).join(", "))
}

impl Fused {
    pub fn has_room(&self, uses_cache: bool) -> bool {
        self.operations.len() < MOST_FUSED
            && self.dispatch.arguments.values.len() + MOST_OWN_VALUES <= MOST_VALUES
            && !(uses_cache && self.dispatch.cached.is_some())
    }

    fn arguments(&mut self) -> &mut Arguments {
        &mut self.dispatch.arguments
    }

    /// An expression for where the row starts in a value.
    pub fn at(&mut self, value: Value) -> String {
        call("at", &[&self.arguments().add_value(value), &value.width])
    }

    pub fn needs(&mut self, source: &Source, cached: Option<Cached>) {
        self.source = std::mem::take(&mut self.source).joined(source);
        self.dispatch.cached = cached.or(self.dispatch.cached);
    }

    /// Adds work for a node, which leaves its output whole if it `finishes`.
    pub fn add(&mut self, node: &Node, code: String, finishes: bool, channels: Option<usize>) {
        self.dispatch.nodes.push(node.id);
        self.dispatch.finishes.push(Vec::from_iter(finishes.then_some(node.id)));
        self.operations.push(code);
        self.independent_channels = channels;
    }

    pub fn finish(self) -> Option<Dispatch> {
        let Self { mut dispatch, source, operations, independent_channels } = self;
        let workgroups = match (operations.len(), independent_channels) {
            (0, _) => return None,
            (1, Some(channels)) => channels.div_ceil(4 * THREADS),
            _ => 1,
        };
        let guarded =
            (1..).zip(&operations).map(|(n, code)| format!("if runs({n}u) {{ {code}; }}"));
        let body = guarded.format("\nstorageBarrier();\nworkgroupBarrier();\n");
        let source =
            file("rows").joined(&source).with_code(&format!("fn operations() {{\n{body}\n}}\n"));
        dispatch.variants.push(Variant::new(source, workgroups, Height::ROWS, 1));
        Some(dispatch)
    }
}

impl Compiler<'_> {
    /// `function(inputs…, output, rest…)`.
    fn row_operation(
        &mut self,
        node: &Node,
        function: &str,
        channels: Option<usize>,
        rest: impl FnOnce(&mut Fused) -> Vec<String>,
    ) {
        let values = self.target.graph.inputs(node).chain([node]).map(Value::of);
        let fused = self.fused(false);
        let mut arguments = values.map(|value| fused.at(value)).collect_vec();
        arguments.extend(rest(fused));
        fused.add(node, format!("{function}({})", arguments.join(", ")), true, channels);
    }

    /// `function(inputs…, output, width, settings…)`, which computes each channel alone.
    pub(super) fn elementwise(&mut self, node: &Node, function: &str, settings: &[&dyn Literal]) {
        let rest = [&node.width as _].into_iter().chain(settings.iter().copied());
        self.row_operation(node, function, Some(node.width), |_| rest.map(Literal::wgsl).collect());
    }

    pub(super) fn rms_norm(&mut self, node: &Node, span: usize, epsilon: f32) {
        let weight = node.weights.first().map_or_else(|| vec![1.0], |it| it.to_vec());
        self.row_operation(node, "rms_norm", None, |fused| {
            let start = fused.arguments().add_floats(&weight);
            literals(&[&node.width, &span, &start, &weight.len(), &epsilon])
        });
    }

    pub(super) fn layer_norm(&mut self, node: &Node, epsilon: f32) {
        self.row_operation(node, "layer_norm", None, |fused| {
            let weight = fused.arguments().add_floats(&node.weights[0].to_vec());
            let bias = fused.arguments().add_floats(&bias_of(node));
            literals(&[&node.width, &weight, &bias, &epsilon])
        });
    }

    pub(super) fn rope(&mut self, node: &Node, angles: Angles, head_dim: usize, how: Placement) {
        let pairs = angles.rope.channels / 2;
        let table = self.row_table(RowTable::Angles(angles));
        let direction = if how.is_inverse { -1.0 } else { 1.0 };
        let fields: [&dyn Literal; _] =
            [&head_dim, &how.first, &pairs, &how.pairs_neighbours, &direction, &table];
        self.elementwise(node, "rope", &[&call("Rotation", &fields)]);
    }

    /// A thread adds further terms to the channels that it wrote itself.
    pub(super) fn add(&mut self, node: &Node) {
        let terms = self.target.graph.inputs(node).map(Value::of);
        let fused = self.fused(false);
        let output = fused.at(Value::of(node));
        let terms = terms.map(|term| fused.at(term)).collect_vec();
        let sums = [&terms[0]].into_iter().chain(std::iter::repeat(&output)).zip(&terms[1..]);
        let code = sums.map(|(sum, term)| call("add", &[sum, term, &output, &node.width]));
        fused.add(node, code.collect_vec().join("; "), true, Some(node.width));
    }

    pub(super) fn gather(&mut self, node: &Node, stretches: &[Stretch]) {
        let inputs = self.target.graph.inputs(node).map(Value::of);
        let fused = self.fused(false);
        let inputs = inputs.map(|it| (fused.arguments().add_value(it), it.width)).collect_vec();
        let sources = stretches.iter().flat_map(|&Stretch { input, start, len }| {
            let (number, width) = inputs[input];
            (start..start + len).flat_map(move |channel| [number, width, channel])
        });
        let sources = fused.arguments().add_counts(sources);
        let code = call("gather", &[&fused.at(Value::of(node)), &node.width, &sources]);
        fused.add(node, code, true, Some(node.width));
    }

    pub(super) fn top_k(&mut self, node: &Node, routing: Routing) {
        let Routing { scoring, groups, groups_used, .. } = routing;
        let experts = self.input(node, 0).width;
        self.row_operation(node, "top_k", None, |fused| {
            fused.needs(&file("routing"), None);
            let bias = fused.arguments().add_floats(&parameter_or(node, "bias", 0.0, experts));
            literals(&[&experts, &node.width, &scoring, &bias, &groups, &groups_used])
        });
    }

    pub(super) fn expert_weights(&mut self, node: &Node, routing: Routing, normalises: bool) {
        let Routing { scoring, epsilon, scale, .. } = routing;
        let experts = self.input(node, 0).width;
        self.row_operation(node, "expert_weights", None, |fused| {
            fused.needs(&file("routing"), None);
            let scales = fused.arguments().add_floats(&parameter_or(node, "scale", 1.0, experts));
            let fields: [&dyn Literal; _] =
                [&experts, &node.width, &scoring, &normalises, &epsilon, &scale, &scales];
            vec![call("Weighing", &fields)]
        });
    }

    pub(super) fn stream_weights(&mut self, node: &Node, settings: Sinkhorn) {
        let Sinkhorn { streams, iterations, epsilon } = settings;
        self.row_operation(node, "stream_weights", None, |fused| {
            fused.needs(&file("streams"), None);
            let base = fused.arguments().add_floats(&parameter_or(node, "base", 0.0, node.width));
            let scales = fused.arguments().add_floats(&parameter_or(node, "scale", 1.0, 3));
            literals(&[&node.width, &streams, &base, &scales, &iterations.max(1), &epsilon])
        });
    }

    pub(super) fn write_streams(&mut self, node: &Node) {
        let width = self.input(node, 2).width;
        self.row_operation(node, "write_streams", Some(node.width), |fused| {
            fused.needs(&file("streams"), None);
            literals(&[&width, &(node.width / width)])
        });
    }
}

fn literals(values: &[&dyn Literal]) -> Vec<String> {
    values.iter().map(|value| value.wgsl()).collect()
}
