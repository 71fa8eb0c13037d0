//! The state that every connection needs.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, mpsc};
use std::time::UNIX_EPOCH;

use tokio::sync::{Semaphore, watch};
use tokscope_engine::{ChatFormat, Tokenizer};

use crate::body::BodyReader;
use crate::metrics::Metrics;
use crate::recent::RecentMessages;
use crate::runner::Job;
use crate::settings::Settings;
use crate::stop::Stopper;

pub struct Shared {
    pub settings: Settings,
    pub tokenizer: Tokenizer,
    pub format: ChatFormat,
    pub context: usize,
    pub vocab_size: usize,
    pub embedding_width: usize,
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
    pub stopper: Stopper,
    pub recent: RecentMessages,
    /// A permit for each thread that may tokenize, and for each that may compile a grammar. They are
    /// apart so that slow grammars hold up no plain request.
    pub tokenizing: Arc<Semaphore>,
    pub compiling: Arc<Semaphore>,
}

pub fn random() -> u64 {
    RandomState::new().hash_one(0)
}

/// Nobody can guess it from the others.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}{:016x}", random(), random())
}

pub fn unix_seconds() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
