//! The state that every connection needs.

use std::sync::{Arc, mpsc};
use std::time::UNIX_EPOCH;

use tokio::sync::{Semaphore, watch};
use tokscope_engine::{ChatTemplate, Tokenizer};

use crate::body::BodyReader;
use crate::metrics::Metrics;
use crate::runner::Job;
use crate::settings::Settings;

pub struct Shared {
    pub settings: Settings,
    pub tokenizer: Tokenizer,
    pub template: ChatTemplate,
    pub context: usize,
    pub vocab_size: usize,
    /// Whether the model would take a longer context than the server has.
    pub context_can_grow: bool,
    pub created: u64,
    pub jobs: mpsc::Sender<Job>,
    pub bodies: BodyReader,
    /// A permit for each request that may run or wait.
    pub slots: Arc<Semaphore>,
    /// Has a receiver for each request whose answer is not yet computed.
    pub in_flight: watch::Sender<()>,
    pub metrics: Metrics,
}

pub fn unix_seconds() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
