//! What runs a graph: the sequences of a step, their caches, and the back ends.
#![forbid(unsafe_code)]

pub(crate) mod cache;
pub(crate) mod cpu;
pub(crate) mod feed;
pub(crate) mod taps;
