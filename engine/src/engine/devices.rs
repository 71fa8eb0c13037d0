//! Opens the device that the options name, and says what runs where.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tokscope_base::{Error, Result};

use super::{Engine, EngineOptions};
use crate::backend::{Accelerator, Timing};
use crate::graph::Node;
use crate::kernels::device::{Adapter, Device};
use crate::model::Model;

pub(super) fn open(model: &Model, options: &EngineOptions) -> Result<Option<Box<dyn Accelerator>>> {
    match options.device.adapter()? {
        Some(adapter) => open_gpu(model, options, adapter).map(Some),
        None if options.gpu_memory.is_none() => Ok(None),
        None => Err(Error::Argument("a limit on GPU memory needs the device `gpu`".into())),
    }
}

#[cfg(feature = "gpu")]
fn open_gpu(
    model: &Model,
    options: &EngineOptions,
    adapter: Adapter,
) -> Result<Box<dyn Accelerator>> {
    let context = crate::kernels::gpu::context::Context::open(adapter, options.gpu_memory)?;
    let kv_type = super::rounding::kv_type(options);
    Ok(Box::new(crate::backend::gpu::Gpu::new(model, context, kv_type, options.exact)?))
}

#[cfg(not(feature = "gpu"))]
fn open_gpu(_: &Model, _: &EngineOptions, _: Adapter) -> Result<Box<dyn Accelerator>> {
    unreachable!("this build finds no adapter")
}

/// Marks the caches of one engine.
pub(super) fn new_holder() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}

impl Engine {
    /// The GPU in use, if there is one.
    pub fn adapter(&self) -> Option<&Adapter> {
        let of_ranks = self.spread().and_then(|spread| spread.adapter.as_ref());
        self.gpu.as_ref().map(|gpu| gpu.adapter()).or(of_ranks)
    }

    /// An error if the GPU or a rank has been lost, after which every step fails.
    pub fn check_device(&self) -> Result<()> {
        self.ranks.iter().try_for_each(|it| it.ranks.check())?;
        self.gpu.iter().try_for_each(|gpu| gpu.check())
    }

    /// Where a node of the model's graph runs.
    pub fn device_at(&self, node: &Node) -> Device {
        match self.seats(node).first() {
            Some(seat) => seat.device,
            None if self.why_on_cpu(node).is_some() => Device::Cpu,
            None => self.options.device,
        }
    }

    /// In an engine with a GPU, why a node does not run there.
    pub fn why_on_cpu(&self, node: &Node) -> Option<&str> {
        self.gpu.as_ref()?.why_on_cpu(node)
    }

    /// Those of its [warnings](Self::warnings) that say what a GPU runs, and what it does not.
    #[doc(hidden)]
    pub fn device_notes(&self) -> Vec<String> {
        self.gpu.as_ref().map(|gpu| gpu.notes()).unwrap_or_default()
    }

    /// The GPU's memory that it holds now: weights, activations, and the pool that caches draw on.
    pub fn gpu_bytes(&self) -> usize {
        self.gpu.as_ref().map_or(0, |gpu| gpu.used_bytes())
    }

    /// Times each of a GPU's dispatches in the steps that `run` makes. On the CPU there are none.
    #[doc(hidden)]
    pub fn timed(&mut self, run: impl FnOnce(&mut Self) -> Result<()>) -> Result<Vec<Timing>> {
        self.gpu.iter_mut().for_each(|gpu| gpu.start_timing());
        let outcome = run(self);
        let timings = self.gpu.as_mut().map(|gpu| gpu.stop_timing());
        outcome.map(|()| timings.unwrap_or_default())
    }
}
