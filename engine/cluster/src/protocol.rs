//! What rank 0 orders, and what the ranks reply. Both travel as JSON; rows and caches travel raw.

use serde::{Deserialize, Serialize};
use tokscope_engine::internal::{Batch, Move};
use tokscope_engine::{Adapter, Device};

use crate::layout::Grid;

/// Change it with any message, and with the rules that divide a graph.
const PROTOCOL: u32 = 1;

/// What a rank says first.
pub(crate) fn version() -> String {
    format!("tokscope {} (cluster protocol {PROTOCOL})", env!("CARGO_PKG_VERSION"))
}

/// Rank 0 does as it orders too, wherever it is among the receivers.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    /// Open the model, which the next two orders are about. The reply is a [`Description`].
    Describe(Setup),
    /// Time these layers. The reply is in seconds.
    Probe {
        layers: [usize; 2],
    },
    /// The reply is an [`Opened`].
    Open {
        engine: u64,
        layers: [usize; 2],
    },
    /// The last stage answers with its logits. `shown` are places in the whole graph.
    Step {
        engine: u64,
        batches: Vec<Batch>,
        shown: Vec<usize>,
    },
    /// Send part of a cache to the rank in the same place of another worker.
    Send {
        engine: u64,
        to: usize,
        what: Move,
    },
    Receive {
        engine: u64,
        from: usize,
        what: Move,
    },
    Free {
        engine: u64,
        caches: Vec<u64>,
    },
    Close {
        engine: u64,
    },
    /// The reply is the [`Tally`] since the last such order.
    Report,
    /// Send so many messages back.
    Echo {
        count: usize,
    },
    End,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub grid: Grid,
    pub exact: bool,
    pub kv_type: String,
    pub assignment: Option<Assignment>,
}

/// What every rank uses in place of its own settings, as in a sweep.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    /// For [`Machine::open_model`](crate::Machine::open_model).
    pub model: String,
    /// On each rank.
    pub threads: usize,
    /// `None` leaves each rank its own.
    pub kernels: Option<String>,
    /// On each rank.
    pub device: Device,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Description {
    pub host: String,
    pub model_file: String,
    pub model_id: String,
    /// What the user allows this rank.
    pub own_bytes: Option<u64>,
    /// What all ranks on its host share.
    pub host_bytes: Option<u64>,
    pub has_gpu: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Opened {
    /// The nodes of the whole graph that it computes some of, by place.
    pub devices: Vec<(usize, Device)>,
    pub has_int16: bool,
    pub adapter: Option<Adapter>,
    pub prefill_chunk: usize,
    pub weight_bytes: usize,
    /// Of the whole model's cache.
    pub cache_share: f64,
    /// Its GPU, or else its kernel set.
    pub arithmetic: String,
    pub threads: usize,
    pub warnings: Vec<String>,
}

/// Seconds.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub computing: f64,
    pub transferring: f64,
    /// Each one's, which include the wait for the slowest rank.
    pub reductions: Vec<f32>,
    pub peak_rss_bytes: Option<u64>,
}

/// What one rank did during a measurement. The three times add up to its length.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankTimes {
    /// Its number.
    pub rank: usize,
    /// In the model's kernels.
    pub computing_seconds: f64,
    /// In sending and receiving, and in each reduction but for the wait for a slower rank.
    pub communicating_seconds: f64,
    /// For other ranks, and on rank 0 also between steps.
    pub waiting_seconds: f64,
    /// Since its engine was opened.
    pub peak_rss_bytes: Option<u64>,
}
