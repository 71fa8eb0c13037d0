//! What runs a graph: the sequences of a step, their caches, and the back ends.
#![forbid(unsafe_code)]

pub(crate) mod cache;
pub(crate) mod copies;
pub(crate) mod cpu;
pub(crate) mod feed;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;
pub(crate) mod taps;

use tokscope_base::Result;

use crate::graph::{Node, NodeId};
use crate::kernels::device::Adapter;
use cpu::{Cpu, Listener};
use feed::Feed;

/// The time that some neighbouring nodes took together.
#[derive(Clone, Debug)]
pub struct Timing {
    /// A node may have a share in several timings.
    pub nodes: Vec<NodeId>,
    /// By the device's timestamps, or for the CPU's share by the clock.
    pub seconds: f64,
}

/// A back end that runs most of a graph on another device, and has the CPU run the rest.
pub(crate) trait Accelerator: Send + Sync {
    fn adapter(&self) -> &Adapter;

    /// `None` for a node that it runs itself. It also keeps that node's pages or state.
    fn why_on_cpu(&self, node: &Node) -> Option<&str>;

    /// For the user: what it leaves to the CPU, and any shaders that were replaced.
    fn notes(&self) -> Vec<String>;

    fn prefill_chunk(&self) -> usize;

    /// An error once the device has failed for good.
    fn check(&self) -> Result<()>;

    /// Of the device's memory.
    fn used_bytes(&self) -> usize;

    /// As [`Cpu::run`], but the device can make it fail too.
    fn run(
        &mut self,
        cpu: &mut Cpu,
        feeds: &mut [Feed<'_>],
        listener: Option<Listener<'_>>,
    ) -> Result<()>;

    fn logits(&self) -> &[f32];

    fn start_timing(&mut self);

    /// For each step of its plan, the total since the start.
    fn stop_timing(&mut self) -> Vec<Timing>;
}
