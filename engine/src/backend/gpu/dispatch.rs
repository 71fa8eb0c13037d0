//! One call of a shader, as the operations describe it before anything is on the device.

use std::ops::Range;

use crate::backend::cpu::Angles;
use crate::format::tensor::Tensor;
use crate::graph::{Factor, Node, NodeId};
use crate::kernels::gpu::panels::RowFormat;
use crate::kernels::gpu::source::{MOST_VALUES, Source};

/// Rows in the arena: a node's output, or what its kernels hand to each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Value {
    pub node: NodeId,
    pub is_scratch: bool,
    pub width: usize,
}

impl Value {
    pub fn of(node: &Node) -> Self {
        Self { node: node.id, is_scratch: false, width: node.width }
    }

    pub fn scratch(node: &Node, width: usize) -> Self {
        Self { node: node.id, is_scratch: true, width }
    }
}

/// Numbers that the CPU works out for each row, so that they are the same as in its own kernels.
#[derive(Clone, PartialEq)]
pub(super) enum RowTable {
    Angles(Angles),
    Factor { factor: Factor, learned: f32 },
}

impl RowTable {
    pub fn words(&self) -> usize {
        match self {
            Self::Angles(angles) => angles.rope.channels,
            Self::Factor { .. } => 1,
        }
    }
}

/// What a kernel finds in `parameters`.
#[derive(Default)]
pub(super) struct Arguments {
    pub values: Vec<Value>,
    pub constants: Vec<u32>,
}

impl Arguments {
    pub fn of(values: impl IntoIterator<Item = Value>) -> Self {
        Self { values: values.into_iter().collect(), constants: Vec::new() }
    }

    /// Returns its number.
    pub fn add_value(&mut self, value: Value) -> usize {
        assert!(self.values.len() < MOST_VALUES);
        self.values.push(value);
        self.values.len() - 1
    }

    /// Returns the place of the first.
    pub fn add_counts(&mut self, counts: impl IntoIterator<Item = usize>) -> usize {
        let start = self.constants.len();
        self.constants.extend(counts.into_iter().map(|count| count as u32));
        start
    }

    pub fn add_floats(&mut self, floats: &[f32]) -> usize {
        self.add_counts(floats.iter().map(|float| float.to_bits() as usize))
    }
}

/// How many workgroups there are in the second dimension, which is the one that grows with a step.
#[derive(Clone, Copy)]
pub(super) enum Height {
    One,
    /// A row has `items`, of which a workgroup takes `taken`.
    Rows {
        items: usize,
        taken: usize,
    },
    Sequences,
}

impl Height {
    pub const ROWS: Self = Self::Rows { items: 1, taken: 1 };

    pub fn items(self) -> usize {
        if let Self::Rows { items, .. } = self { items } else { 1 }
    }

    pub fn of(self, rows: usize, sequences: usize) -> usize {
        match self {
            Self::One => 1,
            Self::Rows { items, taken } => (rows * items).div_ceil(taken),
            Self::Sequences => sequences,
        }
    }
}

/// The shader for steps of at least so many rows.
pub(super) struct Variant {
    pub from_rows: usize,
    pub source: Source,
    pub width: usize,
    pub height: Height,
    pub depth: usize,
}

impl Variant {
    pub fn new(source: Source, width: usize, height: Height, depth: usize) -> Self {
        Self { from_rows: 1, source, width, height, depth }
    }
}

/// Panels of some matrices, which go into one buffer.
pub(super) struct Weights {
    pub format: RowFormat,
    pub parts: Vec<(Tensor, Range<usize>)>,
}

impl Weights {
    pub fn bytes(&self) -> usize {
        self.parts.iter().map(|(_, panels)| panels.len()).sum::<usize>() * self.format.panel_bytes()
    }
}

/// What a sequence keeps on the device for one node.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Cached {
    /// The first node that uses it.
    pub keeper: NodeId,
    /// The page table that its pages are in. A state has none.
    pub table: Option<usize>,
    /// In one page or state.
    pub floats: usize,
}

#[derive(Default)]
pub(super) struct Dispatch {
    /// Those that it works on.
    pub nodes: Vec<NodeId>,
    /// For each of its operations, the nodes that are then whole. Only row operations are several.
    pub finishes: Vec<Vec<NodeId>>,
    /// By rising `from_rows`. A step too small for all of them needs none.
    pub variants: Vec<Variant>,
    pub arguments: Arguments,
    pub weights: Option<Weights>,
    pub cached: Option<Cached>,
    /// The turns of loops that a thread makes for each token, if it goes through them in order.
    pub turns_per_token: usize,
    /// The same for each page that it attends to.
    pub turns_per_page: usize,
}
