//! The flags that spread a model over the ranks of an MPI job.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use tokscope_cluster::{Layout, PoolPlacement};

use super::options::{Compute, ModelChoice, within};
use crate::cluster::{self, MOST_RANKS, Needs, Own, Part};

#[derive(Args)]
pub struct Parallel {
    /// Divide the layers among this many stages
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1..=MOST_RANKS as u64))]
    pipeline_parallel: usize,
    /// Divide each layer's heads, feed-forward columns and experts among this many ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1..=MOST_RANKS as u64))]
    tensor_parallel: usize,
    /// The layers of each stage [default: by each rank's memory and measured speed]
    #[arg(long, value_name = "10,12", value_delimiter = ',', value_parser = within(1..=1 << 16))]
    stage_layers: Vec<usize>,
    #[command(flatten)]
    rank: RankLimits,
}

#[derive(Args)]
pub struct RankLimits {
    /// The most memory for this rank's weights and cache [default: its share of what is free]
    #[arg(long, value_name = "MIB", value_parser = within(1..=1 << 30))]
    rank_memory: Option<usize>,
    /// End the job when a rank has been silent for so long
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = within(1..=3600))]
    rank_timeout: usize,
}

#[derive(Args)]
pub struct Pools {
    /// Instances of the model that only read prompts, and hand the cache to one that decodes
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = within(0..=MOST_RANKS as u64))]
    prefill_workers: usize,
    /// Instances that decode. Each worker takes as many ranks as the two flags above make
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1..=MOST_RANKS as u64))]
    decode_workers: usize,
    /// How a request gets its worker in each pool: in turn, by load, or by its longest cached prefix
    #[arg(long, value_parser = ["turn", "load", "prefix"], default_value = "load")]
    placement: String,
}

impl Parallel {
    pub fn layout(&self) -> Layout {
        let stage_layers = self.stage_layers.clone();
        Layout { stage_layers, ..Layout::new(self.pipeline_parallel, self.tensor_parallel) }
    }

    pub fn refuse_with(&self, is_asked: bool, what: &str) -> Result<()> {
        ensure!(
            !is_asked || self.layout().ranks() == 1,
            "{what} runs in one process; leave out --pipeline-parallel and --tensor-parallel"
        );
        Ok(())
    }

    /// `None` if one process is all that the layout takes.
    pub fn part(
        &self,
        layout: Layout,
        model: &ModelChoice,
        compute: &Compute,
    ) -> Result<Option<Part>> {
        ensure!(
            self.stage_layers.is_empty() || self.stage_layers.len() == layout.pipeline,
            "--stage-layers has {} counts, expected one for each stage of --pipeline-parallel {}",
            self.stage_layers.len(),
            layout.pipeline
        );
        ensure!(
            layout.pipeline > 1 || self.stage_layers.is_empty(),
            "--stage-layers divides layers among stages; add --pipeline-parallel"
        );
        ensure!(
            layout.placement == PoolPlacement::Load
                || layout.decode_workers + layout.prefill_workers > 1,
            "--placement chooses among workers; add --decode-workers or --prefill-workers"
        );
        if layout.ranks() == 1 {
            cluster::warn_if_launched();
            return Ok(None);
        }
        cluster::take_part(compute.threads)?;
        // Rank 0 reports a mistake here, when it asks for the model.
        let own = model.spec().and_then(|spec| Ok((spec, compute.options()?)));
        let own = own.map_err(|error| format!("{error:#}"));
        Ok(Some(self.rank.part(Needs::Exactly(layout), Some(own))))
    }
}

impl RankLimits {
    pub fn part(&self, needs: Needs, own: Option<Own>) -> Part {
        Part {
            needs,
            own,
            memory_bytes: self.rank_memory.map(|mib| (mib as u64) << 20),
            timeout: Duration::from_secs(self.rank_timeout as u64),
        }
    }
}

impl Pools {
    pub fn applied_to(&self, layout: Layout) -> Layout {
        let placement = match &*self.placement {
            "turn" => PoolPlacement::Turn,
            "prefix" => PoolPlacement::Prefix,
            _ => PoolPlacement::Load,
        };
        let Self { prefill_workers, decode_workers, .. } = *self;
        Layout { prefill_workers, decode_workers, placement, ..layout }
    }
}
