//! What /metrics shows.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use axum::http::StatusCode;
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, Result,
    TextEncoder, exponential_buckets,
};
use tokscope_engine::{Generation, Usage};

type Reading = fn(&Usage) -> usize;

const GAUGES: [(&str, &str, Reading); 6] = [
    ("sequences_running", "Sequences in the batch", |it| it.running),
    ("sequences_waiting", "Sequences that wait for a place or for memory", |it| it.waiting),
    ("kv_pages_used", "Pages that requests hold; 0 when idle", |it| it.used_pages),
    ("kv_pages_cached", "Pages kept for later prompts that start alike", |it| it.cached_pages),
    ("kv_pages_limit", "Pages in the memory budget", |it| it.page_limit),
    ("kv_page_bytes", "The size of a page", |it| it.page_bytes),
];

/// Clones share everything: the session's thread writes to one, and the routes read another.
#[derive(Clone)]
pub struct Metrics {
    registry: Registry,
    gauges: Vec<IntGauge>,
    responses: IntCounterVec,
    finished: IntCounterVec,
    prompt_tokens: IntCounter,
    cached_tokens: IntCounter,
    generated_tokens: IntCounter,
    preemptions: IntCounter,
    first_token: Histogram,
    between_tokens: Histogram,
    /// Why no request can succeed any more, once a GPU or a rank is lost.
    pub failure: Arc<OnceLock<String>>,
}

fn registered<T: Collector + Clone + 'static>(registry: &Registry, metric: T) -> Result<T> {
    registry.register(Box::new(metric.clone())).map(|()| metric)
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let registry = Registry::new_custom(Some("tokscope".into()), None)?;
        let counter = |name: &str, help: &str| registered(&registry, IntCounter::new(name, help)?);
        let labelled = |name: &str, help: &str, label| {
            registered(&registry, IntCounterVec::new(Opts::new(name, help), &[label])?)
        };
        let seconds = |name: &str, help: &str| {
            let options =
                HistogramOpts::new(name, help).buckets(exponential_buckets(1e-3, 2.0, 19)?);
            registered(&registry, Histogram::with_opts(options)?)
        };
        let gauges =
            GAUGES.iter().map(|&(name, help, _)| registered(&registry, IntGauge::new(name, help)?));
        Ok(Self {
            gauges: gauges.collect::<Result<_>>()?,
            responses: labelled("requests_total", "Answers to requests under /v1", "status")?,
            finished: labelled("sequences_finished_total", "Sequences that are over", "reason")?,
            prompt_tokens: counter(
                "prompt_tokens_total",
                "Prompt tokens of sequences that are over",
            )?,
            cached_tokens: counter("cached_tokens_total", "Those that were found in a cache")?,
            generated_tokens: counter("generated_tokens_total", "Tokens generated")?,
            preemptions: counter("preemptions_total", "Sequences that gave up their pages")?,
            first_token: seconds(
                "time_to_first_token_seconds",
                "From the tokenized prompt, waiting included",
            )?,
            between_tokens: seconds(
                "inter_token_seconds",
                "From one token of a sequence to its next",
            )?,
            registry,
            failure: Arc::default(),
        })
    }

    pub fn text(&self) -> Result<String> {
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }

    pub fn note_response(&self, status: StatusCode) {
        self.responses.with_label_values(&[status.as_str()]).inc();
    }

    pub fn note_usage(&self, usage: Usage) {
        for (gauge, (.., read)) in self.gauges.iter().zip(GAUGES) {
            gauge.set(read(&usage) as i64);
        }
        self.preemptions.inc_by(usage.preemptions - self.preemptions.get());
    }

    pub fn note_token(&self, previous: Option<Instant>) {
        self.generated_tokens.inc();
        previous.inspect(|previous| self.between_tokens.observe(previous.elapsed().as_secs_f64()));
    }

    pub fn note_end(&self, generation: &Generation) {
        let reason = serde_json::json!(generation.finish);
        self.finished.with_label_values(&[reason.as_str().unwrap_or_default()]).inc();
        self.prompt_tokens.inc_by(generation.prompt_tokens.len() as u64);
        self.cached_tokens.inc_by(generation.cached_tokens as u64);
        if !generation.tokens.is_empty() {
            self.first_token
                .observe((generation.queue_time + generation.prefill_time).as_secs_f64());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_that_a_clone_notes_shows_in_the_original() {
        let metrics = Metrics::new().unwrap();
        let of_session = metrics.clone();
        of_session.failure.get_or_init(|| "lost".into());
        assert_eq!(metrics.failure.get().unwrap(), "lost");
    }
}
