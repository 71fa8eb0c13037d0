//! An OpenAI-compatible server. One thread runs the session, and another all the connections.

mod body;
mod budget;
mod connections;
mod encoding;
mod fields;
mod guard;
mod metrics;
mod odds;
pub mod origin;
mod refusal;
mod reply;
mod request;
mod routes;
mod runner;
pub mod signals;

use std::sync::{Arc, mpsc};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, bail};
use axum::http::HeaderValue;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, oneshot, watch};
use tokscope_engine::{ChatTemplate, Session, Tokenizer};

use body::BodyReader;
use metrics::Metrics;
use runner::Job;

pub const KEY_VARIABLE: &str = "TOKSCOPE_API_KEY";
pub const USUAL_BODY_BYTES: usize = 2 << 20;
/// How long a client may take to send its body, or leave its answer unread.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
/// When draining, what readers get after the last token.
const LAST_CALL: Duration = Duration::from_secs(5);

pub struct Settings {
    pub name: String,
    /// Refuse requests for a model of another name.
    pub insists_on_name: bool,
    pub api_key: Option<String>,
    pub origins: Vec<HeaderValue>,
    /// Running and waiting.
    pub most_requests: usize,
    pub body_bytes: usize,
}

/// What every connection needs.
struct Shared {
    settings: Settings,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    context: usize,
    vocab_size: usize,
    created: u64,
    jobs: mpsc::Sender<Job>,
    bodies: BodyReader,
    places: Arc<Semaphore>,
    /// Has a receiver for each request whose answer is not yet computed.
    duties: watch::Sender<()>,
    metrics: Metrics,
}

pub struct Server {
    shared: Arc<Shared>,
    /// Closes if the session's thread dies.
    lifeline: oneshot::Receiver<()>,
}

/// Turns true when the server should finish what it has accepted, and stop.
pub type Stop = watch::Receiver<bool>;

async fn stopped(mut stop: Stop) {
    drop(stop.wait_for(|&stop| stop).await);
}

fn unix_seconds() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

impl Server {
    pub fn new(
        session: Session,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        settings: Settings,
    ) -> Result<Self> {
        let ((jobs, inbox), (alive, lifeline)) = (mpsc::channel(), oneshot::channel());
        let shared = Shared {
            context: session.context(),
            vocab_size: session.engine().model().config().vocab_size,
            created: unix_seconds(),
            bodies: BodyReader::new(settings.body_bytes),
            places: Semaphore::new(settings.most_requests).into(),
            duties: watch::Sender::new(()),
            metrics: Metrics::new()?,
            settings,
            tokenizer,
            template,
            jobs,
        };
        let metrics = shared.metrics.clone();
        metrics.note_usage(session.usage());
        std::thread::Builder::new().name("session".into()).spawn(move || {
            runner::run(session, &inbox, &metrics);
            drop(alive);
        })?;
        Ok(Self { shared: shared.into(), lifeline })
    }

    /// `prepare` is called inside the runtime, before the first connection is accepted.
    pub fn run(
        self,
        listener: std::net::TcpListener,
        prepare: impl FnOnce() -> Result<Stop>,
    ) -> Result<()> {
        listener.set_nonblocking(true)?;
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        // They tokenize, and a large prompt takes tens of times its size.
        let runtime = runtime.max_blocking_threads(2).enable_all().build()?;
        runtime.block_on(async { self.serve(TcpListener::from_std(listener)?, prepare()?).await })
    }

    async fn serve(self, listener: TcpListener, stop: Stop) -> Result<()> {
        let serving =
            connections::serve(listener, routes::router(self.shared.clone()), stop.clone());
        let drained = async {
            stopped(stop).await;
            loop {
                self.shared.duties.closed().await;
                tokio::time::sleep(LAST_CALL).await;
                if self.shared.duties.is_closed() {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            () = serving => Ok(()),
            _ = self.lifeline => bail!("the engine's thread has stopped"),
            () = drained => Ok(()),
        }
    }
}
