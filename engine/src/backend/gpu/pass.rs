//! One pass through a plan: dispatches, the CPU's share, and the taps between them.

use std::sync::Arc;
use std::time::Instant;

use tokscope_base::Result;

use super::Gpu;
use super::dispatch::{Dispatch, Value};
use super::plan::{CpuStep, Step};
use crate::backend::cpu::partial::Outputs;
use crate::backend::cpu::{Cpu, Listener, first_for_logits_only};
use crate::backend::feed::Feed;
use crate::graph::NodeId;
use crate::kernels::gpu::context::stage_offset;
use crate::kernels::gpu::queue::Launch;

/// A step with more rows is submitted so many dispatches at a time. A driver resets a GPU that takes
/// some seconds over one submission.
const FEW_ROWS: usize = 16;
const LONG_DISPATCHES: usize = 8;

pub(super) struct Pass<'a, 'listener> {
    gpu: &'a mut Gpu,
    cpu: &'a mut Cpu,
    listener: Option<Listener<'listener>>,
    /// What the CPU holds.
    outputs: Outputs,
    /// Whether the rows without logits have been dropped.
    is_cut: bool,
    /// Whether some of it has been submitted.
    is_in_parts: bool,
}

impl<'a, 'listener> Pass<'a, 'listener> {
    pub fn new(gpu: &'a mut Gpu, cpu: &'a mut Cpu, listener: Option<Listener<'listener>>) -> Self {
        Self { gpu, cpu, listener, outputs: Outputs::default(), is_cut: false, is_in_parts: false }
    }

    pub fn run(mut self, feeds: &mut [Feed<'_>]) -> Result<()> {
        let (model, plan) = (self.gpu.model.clone(), Arc::clone(&self.gpu.plan));
        let graph = model.graph();
        let cut = match &self.listener {
            Some((taps, _)) => first_for_logits_only(graph, taps),
            None => graph.first_for_logits_only(),
        };
        self.gpu.logits.sized(0);
        for (number, step) in plan.steps.iter().enumerate() {
            if !self.is_cut && step.place() >= cut {
                if self.gpu.slabs.rows(true) == 0 {
                    return self.download(&[], false);
                }
                self.is_cut = true;
                self.outputs.keep_logit_rows(graph, feeds);
            }
            match step {
                Step::Gpu(dispatch, _) => self.dispatch(number, dispatch)?,
                Step::Cpu(step) => self.run_on_cpu(number, step, feeds)?,
            }
        }
        let logits = graph.logits();
        if !self.outputs.has(logits.id) {
            // Its memory is used again.
            self.outputs.insert(logits.id, std::mem::take(&mut self.gpu.logits));
            self.download(&[Value::of(logits)], !self.is_in_parts)?;
        }
        self.gpu.logits = self.outputs.remove(logits.id);
        Ok(())
    }

    fn is_tapped(&self, node: NodeId) -> bool {
        self.listener.as_ref().is_some_and(|(taps, _)| taps.contains(node))
    }

    fn dispatch(&mut self, number: usize, dispatch: &Dispatch) -> Result<()> {
        let (last, inner) = dispatch.finishes.split_last().expect("it has an operation");
        if !inner.iter().flatten().any(|&node| self.is_tapped(node)) {
            self.launch(number, dispatch, 0)?;
            return self.show(last);
        }
        for (only, finished) in (1..).zip(&dispatch.finishes) {
            self.launch(number, dispatch, only)?;
            self.show(finished)?;
        }
        Ok(())
    }

    fn launch(&mut self, number: usize, dispatch: &Dispatch, only: usize) -> Result<()> {
        let Gpu { context, loaded, pools, slabs, queue, .. } = &mut *self.gpu;
        let loaded = loaded[number].as_mut().expect("every dispatch was loaded");
        for slab in &slabs.all {
            let rows = slab.rows(self.is_cut);
            let Some(index) = dispatch.variants.iter().rposition(|it| it.from_rows <= rows) else {
                continue;
            };
            let variant = &dispatch.variants[index];
            let pipeline = match &mut loaded.pipelines[index] {
                Some(pipeline) => pipeline,
                none => none.insert(context.pipeline(&variant.source)?),
            };
            let grid = [variant.width, variant.height.of(rows, slab.sequences), variant.depth];
            queue.push(Launch {
                pipeline: pipeline.clone(),
                groups: [slab.group(), &loaded.group, pools.group(dispatch.cached)]
                    .map(Clone::clone),
                stage_offset: stage_offset(only, self.is_cut),
                grid: grid.map(|count| count as u32),
                label: number,
            });
            if rows > FEW_ROWS && queue.pending() >= LONG_DISPATCHES {
                self.is_in_parts = true;
                queue.submit(context)?;
            }
        }
        Ok(())
    }

    /// Calls the listener with those of the nodes that it taps, and writes back what it changes.
    fn show(&mut self, nodes: &[NodeId]) -> Result<()> {
        let tapped = nodes.iter().filter(|&&node| self.is_tapped(node));
        let values = Vec::from_iter(tapped.map(|&node| Value::of(&self.gpu.model.graph()[node])));
        if values.is_empty() {
            return Ok(());
        }
        self.download(&values, false)?;
        let (_, listen) = self.listener.as_mut().expect("it has taps");
        for value in values {
            let Gpu { model, context, plan, slabs, .. } = &*self.gpu;
            let mut rows = self.outputs.remove(value.node);
            let before = bytemuck::cast_slice::<f32, u32>(&rows).to_vec();
            listen(&model.graph()[value.node], &mut rows)?;
            if bytemuck::cast_slice::<f32, u32>(&rows) != before {
                slabs.write(context, plan, value, self.is_cut, &rows)?;
            }
        }
        Ok(())
    }

    fn run_on_cpu(&mut self, number: usize, step: &CpuStep, feeds: &mut [Feed<'_>]) -> Result<()> {
        let missing = step.downloads.iter().filter(|value| !self.outputs.has(value.node));
        match &Vec::from_iter(missing.copied())[..] {
            // What is pending may still use the regions that the uploads will get.
            [] => self.gpu.queue.submit(&self.gpu.context)?,
            missing => self.download(missing, false)?,
        }
        let started = Instant::now();
        let jobs = (step.nodes.clone(), step.first_job);
        self.cpu.run_some(jobs, feeds, &mut self.outputs, self.listener.as_mut())?;
        let Gpu { context, plan, slabs, queue, .. } = &mut *self.gpu;
        queue
            .timings
            .iter_mut()
            .for_each(|all| all.push((number, started.elapsed().as_secs_f64())));
        for &value in &step.uploads {
            slabs.write(context, plan, value, self.is_cut, self.outputs.get(value.node))?;
        }
        Ok(())
    }

    /// Runs what is pending, and brings these values to the CPU.
    fn download(&mut self, values: &[Value], may_repeat: bool) -> Result<()> {
        let Gpu { context, plan, slabs, queue, .. } = &mut *self.gpu;
        let (is_cut, outputs) = (self.is_cut, &mut self.outputs);
        let reads = values.iter().flat_map(|&value| slabs.reads(plan, value, is_cut)).collect();
        self.is_in_parts = true;
        queue.finish(context, reads, may_repeat, |mut found| {
            for value in values {
                let len = slabs.rows(is_cut) * value.width;
                let own = found.split_off(..len).expect("each was read");
                let mut rows = outputs.remove(value.node);
                slabs.unscramble(value.width, is_cut, own, rows.sized(len));
                outputs.insert(value.node, rows);
            }
        })
    }
}
