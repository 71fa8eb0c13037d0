//! Which nodes' rows are made of attention's heads.

use super::{Attention, Graph, Node, Op};

/// An input of attention.
#[derive(Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum Operand {
    Queries,
    Keys,
    Values,
}

/// The attention that reads a node, at once or after norms, rotations and scaling, and as what.
pub fn operand_of(graph: &Graph, node: &Node) -> Option<(Attention, Operand)> {
    let leads_to = |end: &Node| {
        let mut step = end;
        while step.id != node.id
            && (step.op.is_norm() || matches!(step.op, Op::Rope { .. } | Op::Scale(_)))
        {
            step = &graph[step.inputs[0]];
        }
        step.id == node.id
    };
    let mut later = graph.nodes()[node.id.index()..].iter().take_while(|it| it.layer == node.layer);
    later.find_map(|reader| {
        let Op::Attention(attention) = reader.op else { return None };
        let operands = [Operand::Queries, Operand::Keys, Operand::Values];
        Some((attention, operands[graph.inputs(reader).position(leads_to)?]))
    })
}

/// Channels in a head, for a node that has heads.
pub fn head_size(graph: &Graph, node: &Node) -> Option<usize> {
    match node.op {
        Op::Attention(attention) => return Some(attention.value_dim),
        Op::LinearAttention(sizes, _) => return Some(sizes.value_dim),
        Op::SparseAttention(attention) => return Some(attention.dim),
        Op::Rope { head_dim, .. } => return Some(head_dim),
        Op::HeadMatmul => return Some(node.width / node.shape?.count()),
        _ => {}
    }
    let (attention, operand) = operand_of(graph, node)?;
    Some(if operand == Operand::Values { attention.value_dim } else { attention.key_dim })
}
