//! Turns a request's events into OpenAI's objects, whole or streamed.

mod completions;
mod embeddings;
mod logprobs;
mod progress;
mod responses;

use axum::response::sse;
use futures_util::{Stream, StreamExt, stream};

use crate::refusal::{Refusal, Result};
use crate::request::{Request, Shape};
use crate::shared::Shared;
pub use progress::Progress;
use progress::{News, Usage};

/// One route's objects.
trait Writer: Send {
    /// The events that open a stream.
    fn start(&mut self) -> Vec<sse::Event>;
    /// Takes news of a choice, and gives its events if this is a stream.
    fn push(&mut self, choice: usize, news: News) -> Vec<sse::Event>;
    /// The events that end a stream.
    fn end(&mut self, usage: Result<&Usage>) -> Vec<sse::Event>;
    /// The body of an answer that is not streamed.
    fn whole(&mut self, usage: &Usage) -> String;
}

pub struct Reply {
    progress: Progress,
    writer: Box<dyn Writer>,
}

impl Reply {
    pub fn new(
        shared: &Shared,
        request: &Request,
        prompts: &[Vec<u32>],
        progress: Progress,
    ) -> Self {
        let writer: Box<dyn Writer> = match request.shape {
            Shape::Completions { .. } | Shape::Chat { .. } => {
                Box::new(completions::Completion::new(shared, request, prompts))
            }
            Shape::Responses { ref settings, is_stored } => {
                Box::new(responses::Response::new(shared, settings, request.streams, is_stored))
            }
            Shape::Embeddings { is_base64, dimensions } => {
                Box::new(embeddings::Embeddings::new(shared, prompts.len(), is_base64, dimensions))
            }
        };
        Self { progress, writer }
    }

    pub async fn whole(mut self) -> Result<String> {
        while let Some((choice, news)) = self.progress.next().await? {
            self.writer.push(choice, news);
        }
        // With log-probabilities this can take seconds.
        let writing = tokio::task::spawn_blocking(move || self.writer.whole(&self.progress.usage));
        writing.await.map_err(Refusal::internal)
    }

    pub fn events(mut self) -> impl Stream<Item = sse::Event> {
        let opening = stream::iter(self.writer.start());
        let rest = stream::unfold(Some(self), async |reply| {
            let mut reply = reply?;
            Some(match reply.progress.next().await {
                Ok(Some((choice, news))) => (reply.writer.push(choice, news), Some(reply)),
                Ok(None) => (reply.writer.end(Ok(&reply.progress.usage)), None),
                Err(refusal) => (reply.writer.end(Err(refusal)), None),
            })
        });
        opening.chain(rest.flat_map(stream::iter))
    }
}
