//! What a cell on several ranks has besides its speed.

use anyhow::Result;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tokscope_cluster::{Layout, LinkSpeed, RankTimes, Workload, predict};
use tokscope_engine::Engine;

use crate::cluster;

/// The measured layout is predicted too, which shows how far the others can be trusted.
const GROWTHS: [usize; 4] = [1, 2, 4, 8];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterFigures {
    /// Over all samples.
    pub ranks: Vec<RankTimes>,
    pub link: LinkSpeed,
    pub predicted: Vec<Predicted>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Predicted {
    pub pipeline_parallel: usize,
    pub tensor_parallel: usize,
    pub predicted_tok_s: f64,
}

/// Adds up the ranks' times. For one process it does nothing.
pub struct RankClock {
    layout: Layout,
    ranks: Vec<RankTimes>,
    /// Of the engine, if each was for one sequence and equally long.
    pub calls: usize,
}

impl RankClock {
    pub fn new(layout: Layout) -> Self {
        Self { layout, ranks: Vec::new(), calls: 0 }
    }

    pub fn time<T>(&mut self, run: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(leader) = cluster::leader().filter(|_| self.layout.ranks() > 1) else {
            return run();
        };
        let (outcome, mut ranks) = leader.timed(&self.layout, run)?;
        for (now, before) in ranks.iter_mut().zip(&self.ranks) {
            now.computing_seconds += before.computing_seconds;
            now.communicating_seconds += before.communicating_seconds;
            now.waiting_seconds += before.waiting_seconds;
        }
        self.ranks = ranks;
        outcome
    }

    /// The largest of any rank.
    pub fn peak_rss_bytes(&self) -> Option<usize> {
        self.ranks.iter().filter_map(|it| it.peak_rss_bytes).max().map(|bytes| bytes as usize)
    }

    /// `tokens` are those of one call.
    pub fn figures(self, engine: &Engine, tokens: usize) -> Result<Option<ClusterFigures>> {
        let Some(leader) = cluster::leader().filter(|_| !self.ranks.is_empty()) else {
            return Ok(None);
        };
        let link = leader.measure_link(&self.layout)?;
        let Layout { pipeline, tensor, .. } = self.layout;
        let computing: f64 = self.ranks.iter().map(|it| it.computing_seconds).sum();
        let measured = Workload {
            tokens,
            prefill_chunk: engine.prefill_chunk(),
            computing_seconds: computing / self.calls as f64,
            tensor,
        };
        let deeper = GROWTHS.map(|growth| (pipeline * growth, tensor));
        let wider = GROWTHS.map(|growth| (pipeline, tensor * growth));
        let layouts = [(pipeline > 1, deeper), (tensor > 1, wider)].into_iter();
        let layouts = layouts.filter(|(is_used, _)| *is_used && self.calls > 0).flat_map(|it| it.1);
        let predicted = layouts.unique().filter_map(|(pipeline_parallel, tensor_parallel)| {
            let layout = Layout::new(pipeline_parallel, tensor_parallel);
            let predicted_tok_s = predict(engine.model(), measured, link, &layout)?;
            Some(Predicted { pipeline_parallel, tensor_parallel, predicted_tok_s })
        });
        Ok(Some(ClusterFigures { predicted: predicted.collect(), ranks: self.ranks, link }))
    }
}
