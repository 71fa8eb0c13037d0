//! What a [`Hub`](crate::Hub) tells its caller while it works.

use std::fmt::Display;
use std::sync::Arc;

use tokscope_base::text::printable;
use tokscope_engine::Quant;

/// Progress, or something that the user should know. The text of a warning or a file's name has no
/// control characters.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Says why there is a wait.
    Note(&'a str),
    /// The model opens, but may not be what was meant.
    Warning(&'a str),
    /// A download starts. [`Progress`](Self::Progress) and [`Finished`](Self::Finished) follow.
    Downloading {
        /// The file's name in its repository.
        file: &'a str,
        /// The bytes that an earlier try left.
        resumed: u64,
        /// Its size, or 0 if the server does not say.
        total: u64,
    },
    /// A model is being quantized. [`Progress`](Self::Progress) and [`Finished`](Self::Finished) follow.
    Quantizing(Quant),
    /// How far the download or quantization has come.
    Progress {
        /// Bytes so far.
        done: u64,
        /// Bytes in all, or 0 if that is unknown.
        total: u64,
    },
    /// The download or quantization has ended, well or not.
    Finished,
}

/// A callback for [`Event`]s. It runs on the thread that asked for the model.
pub type OnEvent = Arc<dyn Fn(Event<'_>) + Send + Sync>;

#[derive(Clone)]
pub struct Events(pub Option<OnEvent>);

impl Events {
    fn send(&self, event: Event<'_>) {
        if let Some(callback) = &self.0 {
            callback(event);
        }
    }

    pub fn note(&self, text: impl Display) {
        self.send(Event::Note(&text.to_string()));
    }

    pub fn warn(&self, text: impl Display) {
        self.send(Event::Warning(&printable(&text.to_string())));
    }

    pub fn start(&self, event: Event<'_>) -> Progress<'_> {
        self.send(event);
        Progress(self)
    }
}

/// A job that has started. Dropping it says that the job has ended.
pub struct Progress<'a>(&'a Events);

impl Progress<'_> {
    pub fn set(&self, done: u64, total: u64) {
        self.0.send(Event::Progress { done, total });
    }
}

impl Drop for Progress<'_> {
    fn drop(&mut self) {
        self.0.send(Event::Finished);
    }
}
