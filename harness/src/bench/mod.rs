//! Sweeps models, quantizations and thread counts over boards.

pub mod axes;
pub mod cell;
mod contest;
pub mod export;
pub mod figures;
mod ids;
pub mod limit;
pub mod llama_bench;
mod load;
mod measure;
pub mod measurement;
pub mod merge;
pub mod peer;
pub mod plan;
pub mod preview;
pub mod profile;
pub mod results;
mod rivalry;
mod runner;
pub mod servers;
mod speculation;
pub mod store;
mod subject;
mod sweep;
mod texts;
pub mod variant;
