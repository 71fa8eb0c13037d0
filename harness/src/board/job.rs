//! What a worker can be asked to do, here or on a board.
//!
//! The request is one line of JSON on the worker's standard input, which then stays open: its end
//! means that the asker is gone. The answer is a line that starts with [`REPLY`].

use std::time::Duration;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::deadline::{Deadlines, LONGEST_QUESTION};

/// Sets the answer apart from what a login shell prints.
pub const REPLY: &str = "tokscope-reply ";
/// Change it with any request or answer.
pub const PROTOCOL: u64 = 7;

/// A request with its answer. `worker::serve` lists them all.
pub trait Job: Serialize + DeserializeOwned {
    const NAME: &str;
    /// On a board, it waits until no other such job is running.
    const RUNS_ALONE: bool = true;
    /// More bytes follow the request.
    const READS_INPUT: bool = false;
    /// It takes a healthy machine only a moment, so nobody waits long for it.
    const IS_QUESTION: bool = false;
    type Reply: Serialize + DeserializeOwned;

    /// The worker's part.
    fn run(self) -> Result<Self::Reply>;

    /// When the worker gives up.
    fn time_limit(&self) -> Duration {
        if Self::IS_QUESTION { LONGEST_QUESTION } else { Duration::from_secs(24 * 3600) }
    }

    /// When the asker gives up on the worker.
    fn deadline(&self, deadlines: Deadlines) -> Duration {
        if Self::IS_QUESTION { deadlines.question() } else { self.time_limit() }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub protocol: u64,
    /// `{"name": fields}`, or just `"name"` for a job without any.
    request: Value,
    /// Wait until no other such job is running in this folder.
    pub alone: bool,
}

impl Order {
    pub fn new<J: Job>(job: &J, is_remote: bool) -> Result<Self> {
        let request = match serde_json::to_value(job)? {
            Value::Null => json!(J::NAME),
            fields => json!({J::NAME: fields}),
        };
        Ok(Self { protocol: PROTOCOL, request, alone: J::RUNS_ALONE && is_remote })
    }

    pub fn job_name(&self) -> Option<&str> {
        self.request.as_str().or_else(|| Some(self.request.as_object()?.keys().next()?))
    }

    pub fn job<J: Job>(&self) -> Result<J> {
        Ok(J::deserialize(&self.request[J::NAME])?)
    }
}
