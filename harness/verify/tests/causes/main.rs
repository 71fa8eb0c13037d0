//! Plants engines' bugs in a healthy trace of `llama-biased`, and reads the causes that are given.

mod attention;
mod families;
mod gpu;
mod operations;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use tokscope_verify::engine::Model;
use tokscope_verify::trace::{Precision, Trace, TraceBuilder};
use tokscope_verify::{Failure, Report, Verifier, oracle_trace};

const HEAD: usize = 24;

/// The planted engine runs two chunks of prefill, and then decodes.
const CHUNKS: [usize; 7] = [0, 7, 16, 17, 18, 19, 20];

fn chunk_of(token: usize) -> std::ops::Range<usize> {
    let index = CHUNKS.partition_point(|&start| start <= token);
    CHUNKS[index - 1]..CHUNKS[index]
}

fn is_decoded(token: usize) -> bool {
    chunk_of(token).len() == 1
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(name)
}

/// A trace whose rows can be replaced.
#[derive(Clone)]
struct Recording {
    file: Trace,
    hooks: BTreeMap<String, Vec<Vec<f32>>>,
}

impl Recording {
    fn healthy() -> Self {
        let tokens: Vec<_> = (0..20).map(|index| (index * 37 + 5) % 131).collect();
        Self::of(
            oracle_trace(&Model::open(fixture("llama-biased")).unwrap(), &tokens, None).unwrap(),
        )
    }

    fn of(file: Trace) -> Self {
        let rows = |name: &str| {
            (0..file.tokens().len()).map(|it| file.row_named(name, it).unwrap()).collect()
        };
        let hooks = file.names().map(|name| (name.to_owned(), rows(name))).collect();
        Self { file, hooks }
    }

    fn row(&self, hook: &str, token: usize) -> Vec<f32> {
        self.hooks[hook][token].clone()
    }

    /// `change` gets each token and its row.
    fn with(&self, hook: &str, change: impl Fn(usize, Vec<f32>) -> Vec<f32>) -> Self {
        let mut changed = self.clone();
        for (token, row) in changed.hooks.get_mut(hook).unwrap().iter_mut().enumerate() {
            *row = change(token, row.clone());
        }
        changed
    }

    fn trace(&self, precision: Precision) -> Trace {
        let mut builder = TraceBuilder::new(self.file.tokens(), precision).unwrap();
        builder.set_positions(self.file.positions()).unwrap();
        for (name, rows) in &self.hooks {
            builder.insert(name, &[rows.len(), rows[0].len()], &rows.concat()).unwrap();
        }
        builder.build()
    }

    fn verify(&self, precision: Precision) -> Report {
        let model = Model::open(fixture("llama-biased")).unwrap();
        Verifier::new(&model).check(&self.trace(precision)).unwrap()
    }

    fn failure(&self, hook: &str) -> Failure {
        let report = self.verify(Precision::F32);
        let failure = report.failures().iter().find(|failure| failure.hook == hook);
        failure.unwrap_or_else(|| panic!("{hook} passed: {report}")).clone()
    }

    /// Replaces a hook's rows, and requires these words in the cause.
    #[track_caller]
    fn explains(&self, hook: &str, words: &[&str], change: impl Fn(usize, Vec<f32>) -> Vec<f32>) {
        let Failure { cause, detail, .. } = self.with(hook, change).failure(hook);
        let cause = cause.unwrap_or_else(|| panic!("no cause for {words:?}: {detail}"));
        assert!(words.iter().all(|it| cause.contains(it)), "{words:?} are not all in {cause:?}");
    }
}

fn sum(left: &[f32], right: &[f32]) -> Vec<f32> {
    left.iter().zip(right).map(|(left, right)| left + right).collect()
}

fn scaled(row: &[f32], factor: f32) -> Vec<f32> {
    row.iter().map(|value| value * factor).collect()
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

/// Between -1 and 1, with no pattern that a cause could name.
fn noise(token: usize, channel: usize) -> f32 {
    ((token * 1009 + channel * channel + 1) as f64 * 12.9898).sin() as f32
}

/// As the model rotates: halves of each head, with a base of 500.
fn rotated(row: &[f32], position: u32) -> Vec<f32> {
    let value = |at: usize| {
        let (pair, head) = (at % (HEAD / 2), at - at % HEAD);
        let angle = f64::from(position) * 500f64.powf(-2.0 * pair as f64 / HEAD as f64);
        let (x, y) = (f64::from(row[head + pair]), f64::from(row[head + pair + HEAD / 2]));
        let (sin, cos) = angle.sin_cos();
        (if at % HEAD < HEAD / 2 { x * cos - y * sin } else { y * cos + x * sin }) as f32
    };
    (0..row.len()).map(value).collect()
}
