//! A prompt's embedding: the final norm's output, pooled over its tokens.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokscope_base::{Point, Result};

use super::Session;
use super::request::{GenerateOptions, Prompt, RequestId};
use crate::backend::taps::Tap;

/// Which tokens make an embedding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// The mean of all.
    #[default]
    Mean,
    /// The last, as models that were tuned for embeddings mostly expect.
    Last,
}

/// A request's hook adds to it, and its sequence reads it.
#[derive(Clone)]
pub(super) struct Pool {
    pub pooling: Pooling,
    sum: Arc<Mutex<Sum>>,
}

#[derive(Default)]
struct Sum {
    values: Vec<f64>,
    /// Tokens before this index are in it, and come again after a preemption.
    next: usize,
}

impl Pool {
    fn sum(&self) -> MutexGuard<'_, Sum> {
        self.sum.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, tap: &Tap<'_>) {
        let (width, mut sum) = (tap.node().width, self.sum());
        sum.values.resize(width, 0.0);
        for (row, values) in tap.rows().iter().zip(tap.values().chunks(width)) {
            if row.index >= sum.next {
                sum.next = row.index + 1;
                sum.values
                    .iter_mut()
                    .zip(values)
                    .for_each(|(sum, &value)| *sum += f64::from(value));
            }
        }
    }

    pub fn normalized(&self) -> Vec<f32> {
        let values = &self.sum().values;
        let length = values.iter().map(|value| value * value).sum::<f64>().sqrt();
        values.iter().map(|value| (value / length.max(f64::MIN_POSITIVE)) as f32).collect()
    }
}

impl Session {
    /// [`submit`](Self::submit) for a request that generates nothing, and ends with an
    /// [`embedding`](crate::Generation::embedding).
    pub fn submit_embedding<'a>(
        &mut self,
        prompt: impl Into<Prompt<'a>>,
        pooling: Pooling,
    ) -> Result<RequestId> {
        let pool = Pool { pooling, sum: Arc::default() };
        let options = GenerateOptions { max_tokens: 0, ..GenerateOptions::default() };
        let theirs = pool.clone();
        let id =
            self.submit_with_taps(prompt, &options, &[Point::FinalNorm.name()], move |tap| {
                theirs.add(&tap);
                Ok(())
            })?;
        self.scheduler.waiting.back_mut().expect("it has just been queued").pool = Some(pool);
        Ok(id)
    }
}
