//! One entry for each request, given to the server's owner when the request is over.

use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Takes each request's entry. It is called on the thread that serves all connections, so it must
/// not wait.
pub type Logger = Arc<dyn Fn(&LogEntry) + Send + Sync>;

/// What became of a request. It holds none of the request's text, and displays as one line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogEntry {
    /// The other end of the connection.
    pub client: SocketAddr,
    /// The method and the path, without any query.
    pub route: String,
    /// `None` if the client left before there was one.
    pub status: Option<u16>,
    /// The latest finish reason or error code, or `cancelled` if the client left first.
    pub outcome: Option<&'static str>,
    /// The size of its body, if all of that was read.
    pub body_bytes: usize,
    /// Tokens in its prompts.
    pub prompt_tokens: usize,
    /// Those of them that were cached.
    pub cached_tokens: usize,
    /// Tokens generated for it.
    pub generated_tokens: usize,
    /// From its headers to its first token.
    pub first_token: Option<Duration>,
    /// From its headers to its end.
    pub duration: Duration,
}

impl fmt::Display for LogEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = self.status.map_or("-".into(), |status| status.to_string());
        write!(f, "{} {} {status} {:.3}s", self.client, self.route, self.duration.as_secs_f64())?;
        if self.prompt_tokens > 0 {
            let Self { prompt_tokens, cached_tokens, generated_tokens, .. } = self;
            write!(
                f,
                " prompt={prompt_tokens} cached={cached_tokens} generated={generated_tokens}"
            )?;
        }
        if let Some(time) = self.first_token {
            write!(f, " first_token={:.3}s", time.as_secs_f64())?;
        }
        self.outcome.map_or(Ok(()), |outcome| write!(f, " outcome={outcome}"))
    }
}

/// An entry in the making. It is logged when the last clone is dropped, which for a stream is long
/// after its status was sent.
#[derive(Clone)]
pub struct Record(Arc<Open>);

struct Open {
    entry: Mutex<LogEntry>,
    started: Instant,
    logger: Option<Logger>,
}

impl Record {
    pub fn new(client: SocketAddr, route: String, logger: Option<Logger>) -> Self {
        let entry = LogEntry {
            client,
            route,
            status: None,
            outcome: None,
            body_bytes: 0,
            prompt_tokens: 0,
            cached_tokens: 0,
            generated_tokens: 0,
            first_token: None,
            duration: Duration::ZERO,
        };
        Self(Arc::new(Open { entry: entry.into(), started: Instant::now(), logger }))
    }

    pub fn update(&self, change: impl FnOnce(&mut LogEntry)) {
        let mut entry = self.0.entry.lock().unwrap_or_else(PoisonError::into_inner);
        entry.duration = self.0.started.elapsed();
        change(&mut entry);
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let entry = self.entry.get_mut().unwrap_or_else(PoisonError::into_inner);
        entry.duration = self.started.elapsed();
        self.logger.iter().for_each(|logger| logger(entry));
    }
}
