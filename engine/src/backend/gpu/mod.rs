//! The GPU back end. It compiles a graph into dispatches, and leaves to the CPU what it cannot run.
//!
//! A step of decode without taps is one submission, and only its logits are read back. A tap ends the
//! submission after its node. If that lies inside a fused kernel, the same kernel is dispatched
//! once for each of its operations, so the traced code is still the timed code.

mod dispatch;
mod loaded;
mod ops;
mod pass;
mod placement;
mod plan;
mod pools;
mod slabs;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use tokscope_base::{Error, Result};

use super::cpu::{Cpu, Listener};
use super::feed::Feed;
use super::{Accelerator, Timing};
use crate::graph::Node;
use crate::kernels::buffer::Buffer;
use crate::kernels::device::Adapter;
use crate::kernels::gpu::context::Context;
use crate::kernels::gpu::queue::Queue;
use crate::kernels::kv::KvType;
use crate::model::Model;
use loaded::Loaded;
use ops::Target;
use pass::Pass;
use placement::{DECODING_ROWS, Placement};
use plan::{Plan, Step};
use pools::Pools;
use slabs::Slabs;

/// The rows of logits that memory is held for from the start: a full batch, or a long draft.
const USUAL_LOGIT_ROWS: usize = 32;

pub(crate) struct Gpu {
    model: Model,
    context: Context,
    placement: Placement,
    plan: Arc<Plan>,
    /// One for each step that is a dispatch.
    loaded: Vec<Option<Loaded>>,
    pools: Pools,
    slabs: Slabs,
    queue: Queue,
    logits: Buffer,
}

impl Gpu {
    pub fn new(model: &Model, mut context: Context, kv_type: KvType, exact: bool) -> Result<Self> {
        let mut queue = Queue::new(&mut context)?;
        let target = Target { graph: model.graph(), adapter: &context.adapter, kv_type, exact };
        let (placement, plan) = Placement::choose(target, &context, model.config().context_length)?;
        let load = |step: &Step| match step {
            Step::Gpu(dispatch, _) => Loaded::new(&context, &plan, dispatch).map(Some),
            Step::Cpu(_) => Ok(None),
        };
        queue.reserve(&context, 4 * USUAL_LOGIT_ROWS * model.graph().logits().width)?;
        let rows = placement.prefill_chunk + DECODING_ROWS;
        Ok(Self {
            model: model.clone(),
            loaded: plan.steps.iter().map(load).collect::<Result<_>>()?,
            pools: Pools::new(&context, &plan)?,
            slabs: Slabs::new(&context, &plan, rows, USUAL_LOGIT_ROWS)?,
            queue,
            logits: Buffer::default(),
            plan: plan.into(),
            placement,
            context,
        })
    }
}

impl Accelerator for Gpu {
    fn adapter(&self) -> &Adapter {
        &self.context.adapter
    }

    fn why_on_cpu(&self, node: &Node) -> Option<&str> {
        self.placement.reason(node)
    }

    fn notes(&self) -> Vec<String> {
        let replaced = self.context.shaders.warning();
        replaced.into_iter().chain(self.placement.warnings(self.model.graph())).collect()
    }

    fn prefill_chunk(&self) -> usize {
        self.placement.prefill_chunk
    }

    fn check(&self) -> Result<()> {
        self.context.check()
    }

    fn used_bytes(&self) -> usize {
        self.context.used_bytes()
    }

    fn run(
        &mut self,
        cpu: &mut Cpu,
        feeds: &mut [Feed<'_>],
        listener: Option<Listener<'_>>,
    ) -> Result<()> {
        self.context.check()?;
        let longest = feeds.iter().map(|feed| feed.cache.len() + feed.tokens.len()).max();
        let most = self.context.adapter.emulated.then(|| self.plan.most_emulated_tokens());
        if let Some(most) = most.filter(|&most| longest > Some(most)) {
            return Err(Error::Device(format!(
                "an emulated GPU attends to at most {most} tokens of this model; use the CPU"
            )));
        }
        self.queue.clear();
        feeds.iter_mut().for_each(|feed| feed.cache.append(feed.tokens, feed.positions));
        let Self { context, plan, pools, slabs, .. } = self;
        let leased = feeds.iter_mut().try_for_each(|feed| pools.prepare(context, plan, feed));
        if let Err(error) = leased.and_then(|()| slabs.begin(context, plan, feeds)) {
            feeds.iter_mut().for_each(|feed| feed.cache.retract(feed.tokens.len()));
            return Err(error);
        }
        let fed = Vec::from_iter(feeds.iter().map(|feed| feed.tokens));
        let outcome = Pass::new(self, cpu, listener).run(feeds);
        feeds.iter_mut().zip(fed).for_each(|(feed, tokens)| feed.tokens = tokens);
        outcome
    }

    fn logits(&self) -> &[f32] {
        &self.logits
    }

    fn start_timing(&mut self) {
        self.queue.timings = Some(Vec::new());
    }

    fn stop_timing(&mut self) -> Vec<Timing> {
        let nodes_of = |step: &Step| match step {
            Step::Gpu(dispatch, _) => dispatch.nodes.clone(),
            Step::Cpu(step) => {
                self.model.graph().nodes()[step.nodes.clone()].iter().map(|it| it.id).collect()
            }
        };
        let steps = self.plan.steps.iter();
        let mut all = Vec::from_iter(steps.map(|it| Timing { nodes: nodes_of(it), seconds: 0.0 }));
        for (step, seconds) in self.queue.timings.take().unwrap_or_default() {
            all[step].seconds += seconds;
        }
        all
    }
}
