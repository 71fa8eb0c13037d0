//! The outcome of `diff` and `verify`.

mod amendments;
pub mod attention_map;
pub(crate) mod coverage;
pub mod error_map;
pub mod faults;
pub mod kinds;
pub mod names;
pub(crate) mod score;
#[cfg(test)]
mod tests;
pub mod text;
pub mod view;

use serde::Serialize;
use tokscope_engine::{Adapter, Device, KvType};
use tokscope_trace::Precision;

use score::Score;

/// Failures beyond these get no search for a cause: they nearly always repeat an earlier one.
pub(crate) const MOST_DIAGNOSED: usize = 12;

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
    /// What the blamed array is called in the trace or dump. `None` if no array of it is to blame.
    pub tensor: Option<String>,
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
    /// For a gradient, the node whose backward operation is to blame, or `loss`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operation: Option<String>,
    /// In a run on several ranks, those whose own part of the hook is wrong.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<usize>,
    /// Whether it is of a parameter's gradient, which has no row for each token.
    #[serde(skip)]
    pub(crate) is_whole: bool,
    #[serde(skip)]
    pub(crate) map: Option<error_map::ErrorMap>,
}

/// The verdict on one hook, or on them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// Within its limits.
    Pass,
    /// To blame.
    Fail,
    /// Its input was already broken, or nothing could have failed there.
    Unjudged,
}

/// What was measured at one hook.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct HookResult {
    /// The hook's name.
    pub hook: String,
    /// The verdict on it.
    pub status: Status,
    /// The error against the trace, if that was judged. The JSON has its fields beside the others.
    #[serde(flatten)]
    pub reference: Option<Score>,
    /// The fast path's error against exact arithmetic on its own rounded inputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel: Option<Score>,
    /// The worst row's distance from the trace when exact mode runs freely from the tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exact_drift: Option<f64>,
    /// The worst row's distance from the trace when the fast path does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fast_drift: Option<f64>,
}

/// What conversion cost, which is no fault of the engine.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Quantization {
    /// The loss in the weights.
    pub tensors: Vec<TensorLoss>,
    /// The loss in the activations: at the embedding, after each layer, and in the logits.
    pub layers: Vec<LayerLoss>,
}

/// A matrix's relative distance from the base's.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorLoss {
    /// The hook whose operation uses the matrix.
    pub hook: String,
    /// The matrix's name in the model's file.
    pub tensor: String,
    /// The type that it is stored in, such as `Q4_K`.
    pub dtype: String,
    /// The relative distance.
    pub error: f64,
}

/// The worst row's distance between the two models' activations, both in exact mode.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerLoss {
    /// The hook's name.
    pub hook: String,
    /// The relative distance.
    pub error: f64,
}

/// What `diff` or a `Verifier` found. It displays as the command's table and serializes as its
/// JSON, and has a method for each of that JSON's fields.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    #[serde(skip)]
    pub(crate) view: view::View,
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
    pub(crate) kv_type: Option<KvType>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) device: Option<Device>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) adapter: Option<Adapter>,
    #[serde(serialize_with = "by_name")]
    precision: Precision,
    pub(crate) token_count: usize,
    pub(crate) notes: Vec<String>,
    pub(crate) hooks: Vec<HookResult>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) names: Vec<names::Match>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) quantization: Option<Quantization>,
}

fn by_name<S: serde::Serializer>(precision: &Precision, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(precision)
}

impl Report {
    pub(crate) fn new(title: String, precision: Precision, token_count: usize) -> Self {
        Self {
            view: view::View::default(),
            verdict: Status::Pass,
            partial: false,
            unchecked: Vec::new(),
            first_failure: None,
            failures: Vec::new(),
            failure_details: Vec::new(),
            title,
            kernels: None,
            kv_type: None,
            device: None,
            adapter: None,
            precision,
            token_count,
            notes: Vec::new(),
            hooks: Vec::new(),
            names: Vec::new(),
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

    /// [`Status::Pass`] or [`Status::Fail`], as [`passed`](Self::passed) says.
    pub fn verdict(&self) -> Status {
        self.verdict
    }

    /// What is to blame, in the order of the pass. It is `failure_details` in the JSON.
    pub fn failures(&self) -> &[Failure] {
        &self.failure_details
    }

    /// The earliest of them.
    pub fn first_failure(&self) -> Option<&Failure> {
        self.first_failure.as_ref()
    }

    /// The names of their hooks, each once. It is `failures` in the JSON.
    pub fn failed_hooks(&self) -> &[String] {
        &self.failures
    }

    /// What was judged.
    pub fn title(&self) -> &str {
        &self.title
    }

    /// Replaces the title.
    pub fn with_title(self, title: &str) -> Self {
        Self { title: title.to_owned(), ..self }
    }

    /// The kernel set that ran. A diff runs none.
    pub fn kernels(&self) -> Option<&str> {
        self.kernels
    }

    /// Where the engine ran. A diff runs none.
    pub fn device(&self) -> Option<Device> {
        self.device
    }

    /// The GPU, if it ran on one.
    pub fn adapter(&self) -> Option<&Adapter> {
        self.adapter.as_ref()
    }

    /// The type of the fast path's KV cache, if the fast path ran.
    pub fn kv_type(&self) -> Option<KvType> {
        self.kv_type
    }

    /// The rounding that the limits allow for.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// How many tokens the trace has.
    pub fn token_count(&self) -> usize {
        self.token_count
    }

    /// Remarks that change neither the verdict nor what it proves.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The result at each hook, in the order of the pass.
    pub fn hooks(&self) -> &[HookResult] {
        &self.hooks
    }

    /// What conversion cost, if the model was compared with a base.
    pub fn quantization(&self) -> Option<&Quantization> {
        self.quantization.as_ref()
    }

    /// Replaces one of the phrases in `wording` wherever the report gives advice.
    #[doc(hidden)]
    pub fn reword(&mut self, phrase: &str, replacement: &str) {
        let failures = self.first_failure.iter_mut().chain(&mut self.failure_details);
        let causes = failures.filter_map(|failure| failure.cause.as_mut());
        for text in causes.chain(&mut self.notes).chain(&mut self.unchecked) {
            *text = text.replace(phrase, replacement);
        }
    }
}

impl HookResult {
    /// One with no kernel check and no drift.
    pub(crate) fn new(hook: &str, status: Status, reference: Option<Score>) -> Self {
        let hook = hook.to_owned();
        Self { hook, status, reference, kernel: None, exact_drift: None, fast_drift: None }
    }
}

impl Failure {
    /// One that is not yet explained.
    pub(crate) fn new(hook: &str, token: usize, error: f64, limit: f64) -> Self {
        Self {
            hook: hook.to_owned(),
            tensor: None,
            token,
            error,
            limit,
            cause: None,
            check: None,
            detail: String::new(),
            operation: None,
            ranks: Vec::new(),
            is_whole: false,
            map: None,
        }
    }

    /// A difference in the inputs or the files, which needs no activations to be seen.
    pub(crate) fn evident(hook: impl ToString, error: f64, limit: f64, cause: String) -> Self {
        let (cause, check) = (Some(cause), Some(Check::Reference));
        Self { cause, check, ..Self::new(&hook.to_string(), 0, error, limit) }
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
