//! The kernels for GPUs, which are in `shaders/`, and the device that runs them, through wgpu.

pub(crate) mod adapters;
pub(crate) mod context;
pub(crate) mod lease;
pub(crate) mod panels;
pub(crate) mod queue;
pub(crate) mod shaders;
pub(crate) mod source;
