//! The matmuls. Matrices of one input and type are stacked, and cut where a buffer is full.

use std::ops::Range;

use itertools::Itertools;

use super::{Compiler, file};
use crate::backend::gpu::dispatch::{Arguments, Dispatch, Height, Value, Variant, Weights};
use crate::format::tensor::Tensor;
use crate::graph::{Lora, Node, NodeId, Op};
use crate::kernels::gpu::panels::{PANEL_ROWS, RowFormat};
use crate::kernels::gpu::source::MOST_WORKGROUPS;

/// Those of `matmul.wgsl`.
const TILE_PANELS: usize = 4;
const TILE_TOKENS: usize = 64;
/// The tokens that share a read of the weights in `matvec.wgsl`.
const FEW_TOKENS: usize = 4;
/// From so many tokens for each matrix, tiles are used.
const TILED_TOKENS: usize = 17;
/// Experts have no kernel for a few tokens, so they take to tiles sooner.
const TILED_EXPERT_TOKENS: usize = 8;

/// One output of a stack.
struct Member {
    node: NodeId,
    /// One, or one for each expert or head.
    matrices: Vec<Tensor>,
    output: Value,
    bias: Option<Vec<f32>>,
}

/// Matrices that one dispatch multiplies, unless they outgrow a buffer.
struct Stack {
    input: Value,
    format: RowFormat,
    members: Vec<Member>,
    /// The experts that each token chose, and the lists that are made of them.
    routes: Option<[Value; 2]>,
    /// It adds to what the outputs hold.
    accumulates: bool,
    soft_cap: Option<f32>,
    /// It leaves the members' nodes whole.
    finishes: bool,
}

fn soft_cap(node: &Node) -> Option<f32> {
    if let Op::Matmul { soft_cap } = node.op { soft_cap } else { None }
}

fn cut(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..len).step_by(most).map(move |start| start..len.min(start + most))
}

impl Member {
    fn rows(&self) -> usize {
        self.matrices[0].rows()
    }

    fn panels(&self) -> usize {
        self.rows().div_ceil(PANEL_ROWS)
    }
}

impl Stack {
    fn matrices(&self) -> usize {
        self.members[0].matrices.len()
    }

    /// The matrices that a token uses.
    fn used(&self) -> usize {
        self.members[0].output.width / self.members[0].rows()
    }

    fn has_bias(&self) -> bool {
        self.members.iter().any(|member| member.bias.is_some())
    }

    fn tiled_from(&self) -> usize {
        let tokens = if self.routes.is_some() { TILED_EXPERT_TOKENS } else { TILED_TOKENS };
        (tokens * self.matrices()).div_ceil(self.used())
    }

    /// Each member's share of these panels of the stack.
    fn shares(&self, panels: &Range<usize>) -> impl Iterator<Item = (&Member, Range<usize>)> {
        let mut start = 0;
        self.members.iter().map(move |member| {
            let own = |at: usize| at.saturating_sub(start).min(member.panels());
            let share = own(panels.start)..own(panels.end);
            start += member.panels();
            (member, share)
        })
    }

    fn arguments(&self, matrices: &Range<usize>, panels: &Range<usize>) -> Arguments {
        let [choices, lists] = self.routes.unwrap_or([self.input; 2]);
        let mut arguments = Arguments::of([self.input, choices, lists]);
        arguments.add_counts([panels.len(), matrices.start, matrices.len(), 0]);
        for (member, share) in self.shares(panels) {
            let output = arguments.add_value(member.output);
            let entry = |panel| [output, member.rows(), panel * PANEL_ROWS, 0];
            arguments.add_counts(share.flat_map(entry));
        }
        for (member, share) in self.shares(panels).filter(|_| self.has_bias()) {
            let mut bias = member.bias.clone().unwrap_or_default();
            bias.resize(member.panels() * PANEL_ROWS, 0.0);
            arguments.add_floats(&bias[share.start * PANEL_ROWS..share.end * PANEL_ROWS]);
        }
        arguments
    }

    fn variants(&self, matrices: usize, panels: usize) -> Vec<Variant> {
        let used = self.used();
        let shared = (self.format.source())
            .with("MATRICES", self.matrices())
            .with("USED", used)
            .with("SHARING", used * self.format.columns / self.input.width)
            .with("IS_ROUTED", self.routes.is_some())
            .with("ACCUMULATES", self.accumulates)
            .with("HAS_BIAS", self.has_bias())
            .with("SOFT_CAP", self.soft_cap.unwrap_or(0.0));
        let matvec = |from_rows, taken: usize| {
            let source = file("matvec").joined(&shared).with("TOKENS", taken);
            Variant {
                from_rows,
                ..Variant::new(source, panels, Height::Rows { items: used, taken }, 1)
            }
        };
        // A hook may give all of a token's choices to one expert.
        let items = if self.routes.is_some() { used } else { 1 };
        let height = Height::Rows { items, taken: TILE_TOKENS };
        let source = file("matmul").joined(&shared);
        let tiled = Variant::new(source, panels.div_ceil(TILE_PANELS), height, matrices);
        let few = (self.matrices() == 1 && used == 1).then(|| matvec(2, FEW_TOKENS));
        let tiled = Variant { from_rows: self.tiled_from(), ..tiled };
        [Some(matvec(1, 1)), few, Some(tiled)].into_iter().flatten().collect()
    }

    fn piece(&self, matrices: Range<usize>, panels: Range<usize>) -> Dispatch {
        let parts = matrices.clone().flat_map(|index| {
            self.shares(&panels).map(move |(member, share)| (member.matrices[index].clone(), share))
        });
        Dispatch {
            nodes: self.members.iter().map(|member| member.node).collect(),
            finishes: vec![Vec::new()],
            variants: self.variants(matrices.len(), panels.len()),
            arguments: self.arguments(&matrices, &panels),
            weights: Some(Weights { format: self.format, parts: parts.collect() }),
            ..Dispatch::default()
        }
    }

    fn grouping(&self, routes: [Value; 2]) -> Dispatch {
        let source = file("route").with("EXPERTS", self.matrices()).with("USED", self.used());
        let variant = Variant::new(source, 1, Height::One, 1);
        Dispatch {
            nodes: vec![routes[0].node],
            finishes: vec![Vec::new()],
            variants: vec![Variant { from_rows: self.tiled_from(), ..variant }],
            arguments: Arguments::of(routes),
            ..Dispatch::default()
        }
    }
}

impl Compiler<'_> {
    pub(super) fn matmuls(&mut self, job: &[Node]) {
        let exact = self.target.exact;
        let format = |matrix: &Tensor| RowFormat::of(matrix, exact).expect("it was placed here");
        let kind = |node: &Node| (node.weights.len(), soft_cap(node), node.lora.is_some());
        let stacks = job
            .chunk_by(|a, b| kind(a) == kind(b) && format(&a.weights[0]) == format(&b.weights[0]));
        for nodes in stacks {
            let first = &nodes[0];
            let member = |node: &Node| Member {
                node: node.id,
                matrices: node.weights.clone(),
                output: Value::of(node),
                bias: node.bias.as_ref().map(Tensor::to_vec),
            };
            let routes = (first.op == Op::ExpertMatmul).then(|| {
                let chosen = self.input(first, 1);
                [chosen, Value::scratch(first, first.weights.len() * (1 + chosen.width))]
            });
            self.stack(Stack {
                input: self.input(first, 0),
                format: format(&first.weights[0]),
                members: nodes.iter().map(member).collect(),
                routes,
                accumulates: false,
                soft_cap: soft_cap(first).filter(|_| first.lora.is_none()),
                finishes: first.lora.is_none(),
            });
            for node in nodes {
                node.lora.iter().for_each(|lora| self.adapter(node, lora));
            }
        }
    }

    /// Two more matmuls, of which the second adds to the node's output.
    fn adapter(&mut self, node: &Node, Lora { a, b, scale }: &Lora) {
        let low = Value::scratch(node, a.rows());
        let sides = [
            (self.input(node, 0), a.clone(), low),
            (low, b.mapped(|weight| weight * scale), Value::of(node)),
        ];
        for (input, matrix, output) in sides {
            let is_last = output != low;
            self.stack(Stack {
                input,
                format: RowFormat { dtype: matrix.dtype(), columns: matrix.columns() },
                members: vec![Member { node: node.id, matrices: vec![matrix], output, bias: None }],
                routes: None,
                accumulates: is_last,
                soft_cap: soft_cap(node).filter(|_| is_last),
                finishes: is_last,
            });
        }
    }

    fn stack(&mut self, stack: Stack) {
        stack.routes.into_iter().for_each(|routes| self.push(stack.grouping(routes)));
        let room = (self.target.adapter.binding_bytes / stack.format.panel_bytes()).max(1);
        let panels: usize = stack.members.iter().map(Member::panels).sum();
        let matrices = cut(stack.matrices(), (room / panels).max(1));
        let pieces = matrices.cartesian_product(cut(panels, room.min(MOST_WORKGROUPS)));
        let mut pieces =
            pieces.map(|(matrices, panels)| stack.piece(matrices, panels)).collect_vec();
        if let Some(last) = pieces.last_mut().filter(|_| stack.finishes) {
            last.finishes = vec![last.nodes.clone()];
        }
        pieces.into_iter().for_each(|piece| self.push(piece));
    }
}
