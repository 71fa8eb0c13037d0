//! Compares the speed and the output of two builds' kernels.

pub mod binaries;
pub mod builds;
mod callgrind;
mod comparison;
mod evidence;
mod git;
mod instructions;
mod launch;
mod memory_file;
pub mod on_board;
pub mod options;
pub mod outcome;
mod pinning;
pub mod policy;
pub mod project;
pub mod sampler;
pub mod settings;
pub mod source;
mod suites;
mod timing;

pub use evidence::RISK;
