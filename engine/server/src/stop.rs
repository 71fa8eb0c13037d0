//! Tells a running server to drain.

use tokio::sync::watch;

/// Stops a [`Server`](crate::Server) from any thread.
#[derive(Clone, Debug)]
pub struct Stopper {
    is_stopping: watch::Sender<bool>,
    failure: watch::Sender<Option<String>>,
}

impl Stopper {
    pub(crate) fn new() -> Self {
        Self { is_stopping: watch::Sender::new(false), failure: watch::Sender::new(None) }
    }

    /// The server accepts no more connections, finishes the requests that it has, and returns.
    pub fn stop(&self) {
        self.is_stopping.send_replace(true);
    }

    /// The same, but those requests get this error at once, whatever the engine is doing.
    pub fn fail(&self, reason: &str) {
        self.failure.send_replace(Some(reason.into()));
        self.stop();
    }

    /// Whether [`stop`](Self::stop) has been called.
    pub fn is_stopping(&self) -> bool {
        *self.is_stopping.borrow()
    }

    pub(crate) async fn failed(&self) -> String {
        let mut failure = self.failure.subscribe();
        let reason = failure.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        reason.unwrap_or_default()
    }

    pub(crate) async fn stopped(&self) {
        drop(self.is_stopping.subscribe().wait_for(|&stop| stop).await);
    }
}
