//! Starts and drains the server. One thread runs the session, and another all the connections.

use std::sync::{Arc, mpsc};

use anyhow::{Result, bail};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, oneshot, watch};
use tokscope_engine::{ChatFormat, ChatTemplate, Session, Tokenizer};

use crate::body::BodyReader;
use crate::metrics::Metrics;
use crate::recent::RecentMessages;
use crate::settings::{DRAIN_TIMEOUT, Settings};
use crate::shared::{Shared, unix_seconds};
use crate::stop::Stopper;
use crate::{connections, routes, runner};

/// A large prompt takes tens of times its size to tokenize.
const TOKENIZING_THREADS: usize = 2;
const COMPILING_THREADS: usize = 4;
/// For answers that take long to write.
const WRITING_THREADS: usize = 2;

/// A session, ready to answer requests.
pub struct Server {
    shared: Arc<Shared>,
    /// Closes if the session's thread dies.
    session_alive: oneshot::Receiver<()>,
}

impl Server {
    /// Moves `session` to a thread of its own. Prompts are encoded with `tokenizer` and `template`.
    pub fn new(
        session: Session,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        settings: Settings,
    ) -> Result<Self> {
        let (jobs, inbox) = mpsc::channel();
        let (alive, session_alive) = oneshot::channel();
        let on_finish = settings.on_finish;
        let shared = Shared {
            context: session.context(),
            context_can_grow: session.context_can_grow(),
            vocab_size: session.engine().model().config().vocab_size,
            embedding_width: session.engine().model().config().hidden_size,
            format: match settings.separates_reasoning {
                true => ChatFormat::new(template, &tokenizer)?,
                false => ChatFormat::new(template, &tokenizer)?.with_reasoning_as_content(),
            },
            recent: RecentMessages::default(),
            tokenizing: Semaphore::new(TOKENIZING_THREADS).into(),
            compiling: Semaphore::new(COMPILING_THREADS).into(),
            created: unix_seconds(),
            bodies: BodyReader::new(&settings),
            slots: Semaphore::new(settings.max_requests.min(Semaphore::MAX_PERMITS)).into(),
            in_flight: watch::Sender::new(()),
            metrics: Metrics::new()?,
            stopper: Stopper::new(),
            settings,
            tokenizer,
            jobs,
        };
        let metrics = shared.metrics.clone();
        metrics.note_usage(session.usage());
        std::thread::Builder::new().name("session".into()).spawn(move || {
            runner::run(session, &inbox, &metrics, on_finish);
            drop(alive);
        })?;
        Ok(Self { shared: shared.into(), session_alive })
    }

    /// The handle that ends [`run`](Self::run).
    pub fn stopper(&self) -> Stopper {
        self.shared.stopper.clone()
    }

    /// Serves on the calling thread until it is stopped. It starts its own tokio runtime, so do not
    /// call it from inside one.
    pub fn run(self, listener: std::net::TcpListener) -> Result<()> {
        self.run_after(listener, || Ok(()))
    }

    /// The same, and calls `prepare` inside the runtime before the first connection is accepted.
    #[doc(hidden)]
    pub fn run_after(
        self,
        listener: std::net::TcpListener,
        prepare: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        listener.set_nonblocking(true)?;
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let threads = TOKENIZING_THREADS + COMPILING_THREADS + WRITING_THREADS;
        let runtime = runtime.max_blocking_threads(threads).enable_all().build()?;
        runtime.block_on(async {
            let listener = TcpListener::from_std(listener)?;
            prepare()?;
            self.serve(listener).await
        })
    }

    async fn serve(self, listener: TcpListener) -> Result<()> {
        let router = routes::router(self.shared.clone());
        let serving = connections::serve(listener, router, self.shared.stopper.clone());
        let drained = async {
            self.shared.stopper.stopped().await;
            loop {
                self.shared.in_flight.closed().await;
                tokio::time::sleep(DRAIN_TIMEOUT).await;
                if self.shared.in_flight.is_closed() {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            () = serving => Ok(()),
            _ = self.session_alive => bail!("the engine's thread has stopped"),
            () = drained => Ok(()),
        }
    }
}
