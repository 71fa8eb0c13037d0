//! Tells a running server to drain.

use tokio::sync::watch;

/// Stops a [`Server`](crate::Server) from any thread.
#[derive(Clone, Debug)]
pub struct Stopper(watch::Sender<bool>);

impl Stopper {
    pub(crate) fn new() -> Self {
        Self(watch::Sender::new(false))
    }

    /// The server accepts no more connections, finishes the requests that it has, and returns.
    pub fn stop(&self) {
        self.0.send_replace(true);
    }

    /// Whether [`stop`](Self::stop) has been called.
    pub fn is_stopping(&self) -> bool {
        *self.0.borrow()
    }

    pub(crate) async fn stopped(&self) {
        drop(self.0.subscribe().wait_for(|&stop| stop).await);
    }
}
