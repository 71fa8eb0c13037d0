//! Gives each failing attention the map of its worst head.

use tokscope_engine::internal::Op;
use tokscope_engine::{Graph, Node};
use tokscope_trace::table::Table;

use super::finding::Findings;
use crate::verdict::attention_map::Heads;

/// `output_of` gives the values that the check took as each operation's inputs.
pub fn add<'a>(graph: &Graph, findings: &mut Findings, output_of: impl Fn(&Node) -> &'a Table) {
    for (&id, failure) in &mut findings.failures {
        let (Op::Attention(attention), Some(score)) = (&graph[id].op, findings.scores.get(&id))
        else {
            continue;
        };
        let heads = Heads {
            heads: attention.heads,
            kv_heads: attention.kv_heads,
            scale: attention.scale.into(),
            window: attention.window,
            score_cap: attention.score_cap.map(f64::from),
        };
        let queries_and_keys = [0, 1].map(|index| output_of(&graph[graph[id].inputs[index]]));
        failure.show_attention(queries_and_keys, score, heads);
    }
}
