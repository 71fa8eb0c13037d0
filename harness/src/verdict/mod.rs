//! The outcome of `diff` and `verify`.

pub(crate) mod coverage;
pub(crate) mod error_map;
pub(crate) mod score;
pub(crate) mod text;

use serde::Serialize;

use score::Score;

/// Which comparison found a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Check {
    /// Exact mode against the trace.
    Reference,
    /// The fast path against exact arithmetic on its own rounded inputs.
    Kernel,
}

/// One hook to blame.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Failure {
    /// The hook's name, or `tokens` or `positions` if the inputs already differ. Against a base it
    /// may also be `tokenizer`, `chat_template` or `end_tokens`.
    pub hook: String,
    /// The first token whose row is over its limit.
    pub token: usize,
    /// That row's relative error; `f64::MAX` if a value is not finite.
    pub error: f64,
    /// That row's limit.
    pub limit: f64,
    /// An explanation that accounts for the error, if one was found.
    pub cause: Option<String>,
    /// Which of verify's comparisons failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check: Option<Check>,
    /// Where the error lies.
    pub detail: String,
    #[serde(skip)]
    pub(crate) map: Option<error_map::ErrorMap>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Status {
    Pass,
    Fail,
    /// Its input was already broken, or nothing could have failed there.
    Unjudged,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct HookResult {
    pub hook: String,
    pub status: Status,
    #[serde(flatten)]
    pub reference: Option<Score>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel: Option<Score>,
    /// The worst row's distance from the trace when exact mode runs freely from the tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exact_drift: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fast_drift: Option<f64>,
}

/// What conversion cost, which is no fault of the engine.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Quantization {
    pub tensors: Vec<TensorLoss>,
    pub layers: Vec<LayerLoss>,
}

/// A matrix's relative distance from the base's.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct TensorLoss {
    pub hook: String,
    pub tensor: String,
    pub dtype: String,
    pub error: f64,
}

/// The worst row's distance between the two models' activations, both in exact mode.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct LayerLoss {
    pub hook: String,
    pub error: f64,
}

/// What [`diff`](crate::diff) or a [`Verifier`](crate::Verifier) found. It displays as the
/// command's table and serializes as its JSON.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    verdict: Status,
    partial: bool,
    unchecked: Vec<String>,
    first_failure: Option<Failure>,
    failures: Vec<String>,
    failure_details: Vec<Failure>,
    pub(crate) title: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) kernels: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) kv_type: Option<tokscope_engine::KvType>,
    pub(crate) precision: String,
    pub(crate) token_count: usize,
    pub(crate) notes: Vec<String>,
    pub(crate) hooks: Vec<HookResult>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) quantization: Option<Quantization>,
}

impl Report {
    pub(crate) fn new(title: String, precision: String, token_count: usize) -> Self {
        Self {
            verdict: Status::Pass,
            partial: false,
            unchecked: Vec::new(),
            first_failure: None,
            failures: Vec::new(),
            failure_details: Vec::new(),
            title,
            kernels: None,
            kv_type: None,
            precision,
            token_count,
            notes: Vec::new(),
            hooks: Vec::new(),
            quantization: None,
        }
    }

    /// Failures are added in the order of the pass.
    pub(crate) fn blame(&mut self, failure: Failure) {
        self.verdict = Status::Fail;
        self.first_failure.get_or_insert_with(|| failure.clone());
        if !self.failures.contains(&failure.hook) {
            self.failures.push(failure.hook.clone());
        }
        self.failure_details.push(failure);
    }

    /// Each sentence is a class of faults that could not have shown.
    pub(crate) fn leave_unchecked(&mut self, sentences: impl IntoIterator<Item = String>) {
        self.unchecked.extend(sentences);
        self.partial = !self.unchecked.is_empty();
    }

    /// Whether a whole class of faults could not have shown, so that a pass proves less than it might.
    pub fn is_partial(&self) -> bool {
        self.partial
    }

    /// A sentence for each such class.
    pub fn unchecked(&self) -> &[String] {
        &self.unchecked
    }

    /// Whether nothing is to blame. A pass may be [partial](Self::is_partial).
    pub fn passed(&self) -> bool {
        self.failure_details.is_empty()
    }

    /// What is to blame, in the order of the pass.
    pub fn failures(&self) -> &[Failure] {
        &self.failure_details
    }
}

impl Failure {
    /// A difference in the inputs or the files, which needs no activations to be seen.
    pub(crate) fn evident(hook: impl ToString, error: f64, limit: f64, cause: String) -> Self {
        let (hook, cause, check) = (hook.to_string(), Some(cause), Some(Check::Reference));
        Self { hook, token: 0, error, limit, cause, check, detail: String::new(), map: None }
    }

    /// The first place where two lists of tokens, or of positions, differ.
    pub(crate) fn in_inputs(what: &str, sides: [(&str, &[u32]); 2]) -> Option<Self> {
        let [(left_name, left), (right_name, right)] = sides;
        let token = (0..left.len().max(right.len())).find(|&i| left.get(i) != right.get(i))?;
        let shown = |values: &[u32]| values.get(token).map_or("nothing".into(), u32::to_string);
        let cause = format!(
            "the {what} differ at index {token}: {left_name} has {} there ({} in all) and {right_name} has {} ({} in all)",
            shown(left),
            left.len(),
            shown(right),
            right.len()
        );
        Some(Self { token, check: None, ..Self::evident(what, 1.0, 0.0, cause) })
    }
}
