//! A configuration's graph, and what it says in terms of [`Hook`] and [`Point`].

use std::cell::RefCell;

use tokscope_base::{Hook, Point};

use super::config::Config;
use crate::graph::{Builder, Graph, Op};

thread_local! {
    /// Callers ask for a width at every hook, and may change a configuration between two calls.
    static LAST_GRAPH: RefCell<Option<(Config, Graph)>> = const { RefCell::new(None) };
}

impl Config {
    /// The model's graph, without weights.
    pub(crate) fn graph(&self) -> Graph {
        let mut builder = Builder::default();
        (self.family.architecture().build)(&mut builder, self);
        builder.finish()
    }

    pub(crate) fn with_graph<T>(&self, read: impl FnOnce(&Graph) -> T) -> T {
        LAST_GRAPH.with_borrow_mut(|last| {
            last.take_if(|(config, _)| config != self);
            let (_, graph) = last.get_or_insert_with(|| (self.clone(), self.graph()));
            read(graph)
        })
    }

    /// Every hook that has a [`Point`], in the order of the pass. [`Model::graph`](crate::Model::graph)
    /// has the others too.
    pub fn hooks(&self) -> Vec<Hook> {
        self.with_graph(|graph| graph.nodes().iter().filter_map(|node| node.hook).collect())
    }

    /// Whether the model has the operation that produces a hook.
    pub fn has(&self, hook: Hook) -> bool {
        self.with_graph(|graph| graph.node(&hook.to_string()).is_some())
    }

    /// Multiplies a token's row of the embedding.
    pub fn embedding_scale(&self) -> f32 {
        self.with_graph(|graph| match graph.token_embedding().op {
            Op::Embedding { scale } => scale,
            _ => 1.0,
        })
    }

    /// Values in one token's row at a point, in the first layer that has it.
    pub fn width(&self, point: Point) -> usize {
        let found = self.with_graph(|graph| {
            let mut nodes = graph.nodes().iter();
            nodes.find(|node| node.hook.map(Hook::point) == Some(point)).map(|node| node.width)
        });
        found.unwrap_or_else(|| self.width_if_it_had(point))
    }

    /// Release 0.1.0 gives these widths for operations that the model lacks.
    fn width_if_it_had(&self, point: Point) -> usize {
        use Point::*;
        match point {
            Q | QNorm | QRope | Attn => self.heads * self.head_dim,
            K | KNorm | KRope | V => self.kv_heads * self.head_dim,
            FfnGate | FfnUp | FfnAct => self.ffn_size,
            SsmDtNorm => self.width(SsmDtLow),
            SsmBNorm | SsmCNorm => self.width(SsmB),
            AttnNorm | AttnOut | AttnOutNorm | SsmOut | ResidMid | FfnNorm | FfnOut
            | FfnOutNorm | ResidPost => self.hidden_size,
            _ => 0,
        }
    }
}
