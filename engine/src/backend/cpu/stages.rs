//! Runs a model a few nodes at a time over many sequences, so that only those nodes' weights are
//! in memory, and the caller may choose the next nodes' weights from what it has seen.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokscope_base::Result;

use super::ops::{self, Pass, Scratch};
use super::panel_store::with_panels_on_heap;
use super::plan::{Compiled, jobs, last_readers};
use crate::backend::cache::KvCache;
use crate::backend::feed::Feed;
use crate::format::tensor::Tensor;
use crate::graph::{Graph, Node, NodeId};
use crate::kernels::buffer::Buffer;
use crate::kernels::kv::KvType;
use crate::kernels::page_counter::PageCounter;
use crate::kernels::thread_pool::ThreadPool;
use crate::kernels::{Compute, Kernels};

/// A sequence part of the way through a model, with the hooks that later nodes read. Clones share
/// those.
#[derive(Clone)]
pub struct Activations {
    tokens: Arc<[u32]>,
    hooks: BTreeMap<NodeId, Arc<Buffer>>,
}

impl Activations {
    /// Before the first node. The tokens are in the model's vocabulary and fit its context.
    pub fn new(tokens: &[u32]) -> Self {
        Self { tokens: tokens.into(), hooks: BTreeMap::new() }
    }

    /// The sequence.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// A node's output, with a row for each token. It has run, and its last reader has not.
    pub fn hook(&self, node: NodeId) -> &[f32] {
        &self.hooks[&node]
    }
}

/// The threads that run the stages.
pub struct StageRunner {
    last_readers: Vec<NodeId>,
    exact: bool,
    thread_pool: ThreadPool,
}

impl StageRunner {
    /// With `exact`, neither activations nor keys and values are rounded.
    pub fn new(graph: &Graph, threads: usize, exact: bool) -> Result<Self> {
        let thread_pool = ThreadPool::new(threads)?;
        Ok(Self { last_readers: last_readers(graph), exact, thread_pool })
    }

    /// Takes each sequence through `nodes`, which are the graph's next, perhaps with other weights.
    pub fn run(&self, nodes: &[Node], sequences: &mut [Activations]) {
        let mut prepared = nodes.to_vec();
        for node in prepared.iter_mut().filter(|node| node.op.is_matmul() && !self.exact) {
            let with_panels = |matrix| with_panels_on_heap(matrix, &self.thread_pool);
            node.weights = node.weights.iter().map(with_panels).collect();
        }
        let compiled = Compiled::new(&prepared);
        // It caches tables by their place in `compiled`, so it cannot outlive that.
        let mut scratch = Scratch::default();
        let kv_type = if self.exact { KvType::F32 } else { KvType::F16 };
        let empty = KvCache::new(nodes, kv_type, usize::MAX, &PageCounter::default());
        self.thread_pool.scope(|workers| {
            let compute = Compute::new(Kernels::default(), workers, self.exact);
            for Activations { tokens, hooks } in sequences {
                let mut cache = empty.clone();
                cache.is_long = compiled.ropes.iter().any(|it| it.rope.is_long(tokens.len()));
                cache.append(tokens, None);
                let feeds = &mut [Feed::new(&mut cache, tokens)];
                scratch.begin_pass(&compiled.ropes, feeds);
                let mut pass = Pass { compute, feeds, scratch: &mut scratch };
                for (job, kernel) in jobs(nodes).zip(&compiled.kernels) {
                    let inputs = job[0].inputs.iter().map(|input| &hooks[input][..]).collect();
                    let outputs = ops::run_apart(kernel, job, &mut pass, inputs);
                    let done = job[job.len() - 1].id;
                    hooks.retain(|node, _| self.last_readers[node.index()] > done);
                    hooks.extend(job.iter().zip(outputs).map(|(node, out)| (node.id, out.into())));
                }
            }
        });
        nodes.iter().flat_map(Node::tensors).for_each(Tensor::release);
    }
}
