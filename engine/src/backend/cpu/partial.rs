//! Runs some of a graph's nodes, for a back end that runs the rest.

use std::collections::BTreeMap;
use std::ops::Range;

use tokscope_base::Result;

use super::ops::{Pass, run_apart};
use super::plan::jobs;
use super::{Cpu, Listener, drop_tokens_without_logits, keep_logit_rows};
use crate::backend::feed::Feed;
use crate::graph::{Graph, NodeId, Op};
use crate::kernels::Compute;
use crate::kernels::buffer::Buffer;

/// The outputs that are in the CPU's memory, and may still be read.
#[derive(Default)]
pub(crate) struct Outputs(BTreeMap<NodeId, Buffer>);

impl Outputs {
    pub fn has(&self, node: NodeId) -> bool {
        self.0.contains_key(&node)
    }

    pub fn get(&self, node: NodeId) -> &[f32] {
        &self.0[&node]
    }

    pub fn insert(&mut self, node: NodeId, rows: Buffer) {
        self.0.insert(node, rows);
    }

    /// Empty if it is not here.
    pub fn remove(&mut self, node: NodeId) -> Buffer {
        self.0.remove(&node).unwrap_or_default()
    }

    /// Drops the tokens that get no logits from the outputs, and from the feeds.
    pub fn keep_logit_rows(&mut self, graph: &Graph, feeds: &mut [Feed<'_>]) {
        self.0.iter_mut().for_each(|(&node, rows)| keep_logit_rows(feeds, rows, graph[node].width));
        drop_tokens_without_logits(feeds);
    }
}

impl Cpu {
    /// Runs these nodes, whose first job has this number. The caches have grown for the feeds.
    pub fn run_some(
        &mut self,
        (nodes, first_job): (Range<usize>, usize),
        feeds: &mut [Feed<'_>],
        outputs: &mut Outputs,
        mut listener: Option<&mut Listener<'_>>,
    ) -> Result<()> {
        let graph = self.model.graph();
        let nodes = &graph.nodes()[nodes];
        let rotates = nodes.iter().any(|node| matches!(node.op, Op::Rope { .. }));
        self.scratch.begin_pass(if rotates { &self.compiled.ropes } else { &[] }, feeds);
        self.thread_pool.scope(|workers| {
            let compute =
                Compute { isa: self.kernels.0, workers, exact: self.exact, int16: self.int16 };
            let mut pass = Pass { compute, feeds, scratch: &mut self.scratch };
            for (job, kernel) in jobs(nodes).zip(&self.compiled.kernels[first_job..]) {
                let inputs = job[0].inputs.iter().map(|&input| outputs.get(input)).collect();
                let made = run_apart(kernel, job, &mut pass, inputs);
                let done = job[job.len() - 1].id;
                outputs.0.retain(|node, _| self.last_readers[node.index()] > done);
                for (node, mut rows) in job.iter().zip(made) {
                    if let Some((_, listen)) = listener.as_mut().filter(|it| it.0.contains(node.id))
                    {
                        listen(node, &mut rows)?;
                    }
                    outputs.insert(node.id, rows);
                }
            }
            Ok(())
        })
    }
}
