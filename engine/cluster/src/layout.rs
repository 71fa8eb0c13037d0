//! Which rank does what.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tokscope_engine::internal::{PoolPlacement, Workers};

/// How ranks are arranged. A *worker* is one instance of the model: so many stages, of so many
/// ranks each. Ranks are numbered within a stage first, then by stage, and then by worker.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    /// Stages in a worker.
    pub pipeline: usize,
    /// Ranks in a stage.
    pub tensor: usize,
    /// The workers that decode. They come first.
    pub decode_workers: usize,
    /// Those that only read prompts.
    pub prefill_workers: usize,
    /// How a request gets its worker in each pool.
    pub placement: PoolPlacement,
    /// The layers of each stage. If it is empty, they follow from memory and speed.
    pub stage_layers: Vec<usize>,
}

impl Layout {
    /// One worker.
    pub fn new(pipeline: usize, tensor: usize) -> Self {
        Self {
            pipeline,
            tensor,
            decode_workers: 1,
            prefill_workers: 0,
            placement: PoolPlacement::Load,
            stage_layers: Vec::new(),
        }
    }

    /// How many it takes.
    pub fn ranks(&self) -> usize {
        self.worker_count() * self.pipeline * self.tensor
    }

    pub(crate) fn worker_count(&self) -> usize {
        self.decode_workers + self.prefill_workers
    }

    pub(crate) fn grid(&self) -> Grid {
        Grid { stages: self.pipeline, tensor: self.tensor }
    }

    pub(crate) fn workers(&self) -> Workers {
        Workers {
            decode: self.decode_workers,
            prefill: self.prefill_workers,
            stages: self.pipeline,
            placement: self.placement,
        }
    }
}

/// The shape of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Grid {
    pub stages: usize,
    pub tensor: usize,
}

impl Grid {
    pub fn ranks_of_worker(self, worker: usize) -> Range<usize> {
        let size = self.stages * self.tensor;
        worker * size..(worker + 1) * size
    }

    pub fn ranks_of_stage(self, worker: usize, stage: usize) -> Range<usize> {
        let first = (worker * self.stages + stage) * self.tensor;
        first..first + self.tensor
    }

    pub fn worker_of(self, rank: usize) -> usize {
        rank / (self.stages * self.tensor)
    }

    pub fn stage_of(self, rank: usize) -> usize {
        rank / self.tensor % self.stages
    }

    /// Its place among the ranks of its stage.
    pub fn position_of(self, rank: usize) -> usize {
        rank % self.tensor
    }
}
