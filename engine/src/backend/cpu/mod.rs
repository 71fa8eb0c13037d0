//! The CPU back end. It compiles a graph into a plan, and runs that on a pool of threads.
//!
//! Traced or timed, exact or fast, prefill or decode: the kernels and their order are the same.

mod ops;
mod panel_store;
#[cfg(feature = "gpu")]
pub(crate) mod partial;
mod plan;
#[cfg(feature = "planted-faults")]
mod planted_faults;
pub(crate) mod stages;

use std::path::Path;

use tokscope_base::Result;

use super::feed::Feed;
use super::taps::Taps;
use crate::format::tensor::Tensor;
use crate::graph::{Node, Op};
use crate::kernels::buffer::Buffer;
use crate::kernels::int16::Int16Kernels;
use crate::kernels::thread_pool::ThreadPool;
use crate::kernels::{Compute, Kernels};
use crate::model::Model;
use ops::{Pass, Scratch};
use plan::{Compiled, MOST_INPUTS, MOST_OUTPUTS, Plan, Step};
#[cfg(feature = "gpu")]
pub(super) use {ops::Angles, plan::first_for_logits_only, plan::jobs};

/// The taps of a pass, and what is called with each one's rows.
pub(crate) type Listener<'a> = (&'a Taps, &'a mut dyn FnMut(&Node, &mut [f32]) -> Result<()>);

pub(crate) struct Cpu {
    model: Model,
    kernels: Kernels,
    exact: bool,
    pub int16: Option<&'static dyn Int16Kernels>,
    pub thread_pool: ThreadPool,
    compiled: Compiled,
    plain: Plan,
    #[cfg(feature = "gpu")]
    last_readers: Vec<crate::graph::NodeId>,
    /// For the taps that were last asked for.
    tapped: Option<(Taps, Plan)>,
    /// Activations, allocated once. A plan says which node's output each holds when.
    buffers: Vec<Buffer>,
    logits: Buffer,
    scratch: Scratch,
}

impl Cpu {
    pub fn new(
        model: &Model,
        kernels: Kernels,
        threads: usize,
        exact: bool,
        may_use_int16: bool,
    ) -> Result<Self> {
        #[cfg(feature = "planted-faults")]
        let kernels = planted_faults::wrap(kernels)?;
        let graph = model.graph();
        Ok(Self {
            model: model.clone(),
            kernels,
            exact,
            int16: kernels.0.int16().filter(|_| may_use_int16),
            thread_pool: ThreadPool::new(threads)?,
            compiled: Compiled::new(graph.nodes()),
            plain: Plan::new(graph, &Taps::of(graph, |_| false)),
            #[cfg(feature = "gpu")]
            last_readers: plan::last_readers(graph),
            tapped: None,
            buffers: Vec::new(),
            logits: Buffer::default(),
            scratch: Scratch::default(),
        })
    }

    /// Lays the quantized matrices out for the kernels. Returns warnings where it cannot.
    pub fn prepare_weights(&self, cache_dir: Option<&Path>) -> Vec<String> {
        if self.exact {
            return Vec::new();
        }
        let warnings = panel_store::prepare(&self.model, cache_dir, &self.thread_pool);
        // Experts are left out: a model that outgrows memory would read unused ones from disk.
        let nodes = self.model.graph().nodes().iter();
        let matmuls = nodes.filter(|node| matches!(node.op, Op::Matmul { .. } | Op::HeadMatmul));
        matmuls.flat_map(|node| &node.weights).for_each(Tensor::prefer_huge_pages);
        warnings
    }

    /// The rows of logits that the last pass was asked for.
    pub fn logits(&self) -> &[f32] {
        &self.logits
    }

    /// Runs one pass over feeds that have been validated. Only a listener can make it fail, which
    /// leaves the caches half written.
    pub fn run(
        &mut self,
        feeds: &mut [Feed<'_>],
        mut listener: Option<Listener<'_>>,
    ) -> Result<()> {
        let graph = self.model.graph();
        let plan = match &listener {
            None => &self.plain,
            Some((taps, _)) => {
                self.tapped.take_if(|(compiled_for, _)| compiled_for != *taps);
                &self.tapped.get_or_insert_with(|| ((*taps).clone(), Plan::new(graph, taps))).1
            }
        };
        feeds.iter_mut().for_each(|feed| feed.cache.append(feed.tokens, feed.positions));
        self.scratch.begin_pass(&self.compiled.ropes, feeds);
        let buffers = &mut self.buffers;
        buffers.resize_with(buffers.len().max(plan.buffer_count), Buffer::default);
        // The logits' buffer is kept apart between passes, so that no plan uses it for less.
        std::mem::swap(&mut self.logits, &mut buffers[plan::LOGITS]);
        buffers[plan::LOGITS].sized(0);
        let fed: Vec<_> = feeds.iter().map(|feed| feed.tokens).collect();
        let outcome = self.thread_pool.scope(|workers| {
            let compute =
                Compute { isa: self.kernels.0, workers, exact: self.exact, int16: self.int16 };
            let mut rows: usize = feeds.iter().map(|feed| feed.tokens.len()).sum();
            let mut pass = Pass { compute, feeds, scratch: &mut self.scratch };
            for step in &plan.steps {
                match step {
                    Step::Run { kernel, inputs, outputs } => {
                        let mut written: [Buffer; MOST_OUTPUTS] = Default::default();
                        for (out, &(buffer, width)) in written.iter_mut().zip(outputs) {
                            std::mem::swap(out, &mut buffers[buffer]);
                            out.sized(rows * width);
                        }
                        let mut read = [&[][..]; MOST_INPUTS];
                        read.iter_mut()
                            .zip(inputs)
                            .for_each(|(read, &buffer)| *read = &buffers[buffer]);
                        let kernel = &self.compiled.kernels[*kernel];
                        kernel(&mut pass, &read[..inputs.len()], &mut written[..outputs.len()]);
                        for (out, &(buffer, _)) in written.iter_mut().zip(outputs) {
                            std::mem::swap(out, &mut buffers[buffer]);
                        }
                    }
                    &Step::Copy { from, to } => {
                        let [from, to] = buffers.get_disjoint_mut([from, to]).expect("they differ");
                        to.sized(from.len()).copy_from_slice(from);
                    }
                    Step::KeepLogitRows { live } => {
                        rows = pass.feeds.iter().map(Feed::rows_with_logits).sum();
                        if rows == 0 {
                            break;
                        }
                        for &(buffer, width) in live {
                            keep_logit_rows(pass.feeds, &mut buffers[buffer], width);
                        }
                        drop_tokens_without_logits(pass.feeds);
                        if plan.rotates_logit_rows {
                            pass.scratch.begin_pass(&self.compiled.ropes, pass.feeds);
                        }
                    }
                    &Step::Tap { node, buffer } => {
                        if let Some((_, listen)) = &mut listener {
                            listen(&graph[node], &mut buffers[buffer])?;
                        }
                    }
                }
            }
            Ok(())
        });
        feeds.iter_mut().zip(fed).for_each(|(feed, tokens)| feed.tokens = tokens);
        std::mem::swap(&mut self.logits, &mut self.buffers[plan::LOGITS]);
        outcome
    }
}

/// Layers that share another's keys still need each row's place.
fn drop_tokens_without_logits(feeds: &mut [Feed<'_>]) {
    for feed in feeds {
        feed.tokens = &feed.tokens[feed.tokens.len() - feed.rows_with_logits()..];
    }
}

fn keep_logit_rows(feeds: &[Feed<'_>], buffer: &mut Buffer, width: usize) {
    let mut end = 0;
    let mut kept = 0;
    for feed in feeds {
        let wanted = feed.rows_with_logits() * width;
        end += feed.tokens.len() * width;
        buffer.copy_within(end - wanted..end, kept);
        kept += wanted;
    }
    buffer.sized(kept);
}
