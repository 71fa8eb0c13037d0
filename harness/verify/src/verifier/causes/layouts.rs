//! The wrong orders in which the rows of Q and K end up.

use tokscope_engine::internal::{Operand, operand_of};
use tokscope_engine::{Graph, Node};

/// For each output channel, the right channel that it really holds.
pub type Order = Vec<usize>;

/// Channel `2i` of each head holds `i`, and `2i + 1` holds `i + half`.
pub fn interleaved(width: usize, head: usize) -> Order {
    (0..width).map(|at| at - at % head + at % head / 2 + at % 2 * (head / 2)).collect()
}

fn inverse(order: &Order) -> Order {
    let mut inverse: Order = (0..order.len()).collect();
    inverse.sort_by_key(|&at| order[at]);
    inverse
}

fn then(first: &Order, second: &Order) -> Order {
    second.iter().map(|&at| first[at]).collect()
}

pub fn wrong_orders(graph: &Graph, node: &Node) -> Vec<(String, Order)> {
    let Some((attention, Operand::Queries | Operand::Keys)) = operand_of(graph, node) else {
        return Vec::new();
    };
    if !node.op.is_matmul() || !attention.key_dim.is_multiple_of(2) {
        return Vec::new();
    }
    let width = node.width;
    let right = interleaved(width, attention.key_dim);
    let heads = width / attention.key_dim;
    let mut orders = vec![
        ("its rows are left in the other layout, with the halves of each head interleaved as in GGUF".to_owned(), right.clone()),
        ("its rows are taken out of GGUF's interleaved layout though they were never in it".to_owned(), inverse(&right)),
    ];
    let mut counts =
        vec![1, attention.kv_heads, attention.heads / attention.kv_heads, attention.heads];
    counts.sort_unstable();
    counts.dedup();
    for count in
        counts.into_iter().filter(|&count| count != heads && width.is_multiple_of(2 * count))
    {
        let wrong = interleaved(width, width / count);
        let text =
            format!("its rows are permuted with the wrong head count, {count} instead of {heads}");
        orders.extend(
            [
                then(&wrong, &inverse(&right)),
                then(&right, &inverse(&wrong)),
                inverse(&wrong),
                wrong,
            ]
            .map(|order| (text.clone(), order)),
        );
    }
    orders
}
