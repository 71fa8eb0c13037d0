//! Reads a request's body, within limits on its size, its time, and the memory of all together.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::Notify;

use crate::budget::Budget;
use crate::refusal::{Refusal, Result};
use crate::settings::{CLIENT_TIMEOUT, DRAIN_TIMEOUT, Settings};

/// For all unfinished bodies.
const BUDGET_BYTES: usize = 64 << 20;
/// A body this small never waits for the budget. The limit on connections bounds these.
const SMALL_BYTES: usize = 32 << 10;
const GRACE: Duration = Duration::from_secs(2);

pub struct BodyReader {
    longest: usize,
    setting_name: &'static str,
    budget: Arc<Budget>,
}

impl BodyReader {
    pub fn new(settings: &Settings) -> Self {
        let longest = settings.max_body_bytes;
        let budget = Budget::new(BUDGET_BYTES.max(longest.saturating_mul(2)), GRACE);
        Self { longest, setting_name: settings.names.max_body, budget }
    }

    pub async fn read(&self, body: Body) -> Result<Vec<u8>> {
        let mut chunks = body.into_data_stream();
        let eviction = Arc::new(Notify::new());
        let too_slow = |message| Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "timeout", message));
        let outcome = tokio::select! {
            biased;
            () = eviction.notified() => {
                too_slow("the body was slow, and others needed its memory; send it again".into())
            }
            outcome = self.collect(&mut chunks, eviction.clone()) => outcome,
            () = tokio::time::sleep(CLIENT_TIMEOUT) => {
                too_slow(format!("the body did not arrive within {CLIENT_TIMEOUT:?}"))
            }
        };
        outcome.inspect_err(|_| discard(Body::from_stream(chunks)))
    }

    async fn collect(&self, chunks: &mut BodyDataStream, eviction: Arc<Notify>) -> Result<Vec<u8>> {
        let declared = HttpBody::size_hint(chunks);
        self.check_size(declared.lower() as usize)?;
        let most = declared.upper().map_or(self.longest, |size| size as usize);
        let mut bytes = Vec::new();
        let mut share = None;
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|cause| {
                let message = format!("the body broke off: {cause}");
                Refusal::new(StatusCode::BAD_REQUEST, "invalid_json", message)
            })?;
            let needed = bytes.len() + chunk.len();
            self.check_size(needed)?;
            if needed > bytes.capacity() {
                let capacity = (2 * bytes.capacity()).min(most).max(needed);
                if capacity > SMALL_BYTES {
                    let join = || self.budget.share(0, Instant::now(), eviction.clone());
                    let more = capacity - bytes.capacity().max(SMALL_BYTES);
                    share.get_or_insert_with(join).grow(more).await;
                }
                bytes.reserve_exact(capacity - bytes.len());
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    fn check_size(&self, size: usize) -> Result<()> {
        if size <= self.longest {
            return Ok(());
        }
        let message = format!(
            "the body is over {} bytes; shorten it, or raise the server's {}",
            self.longest, self.setting_name
        );
        Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message))
    }
}

/// Closing on a client that is still sending would reset the connection, and lose the answer.
pub fn discard(body: Body) {
    let reading = body.into_data_stream().any(async |chunk| chunk.is_err());
    tokio::spawn(tokio::time::timeout(DRAIN_TIMEOUT, reading));
}
