//! A model of a sweep, with all that its rows say about it.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use indexmap::IndexMap;
use itertools::Itertools;
use tokscope_engine::internal::Memo;
use tokscope_engine::{Engine, EngineOptions, Kernels, Quant, default_cache_dir};

use super::ids;
use super::variant::Variant;
use crate::board::files::Parcel;
use crate::models::{self, Located, ModelSpec};
use crate::{console, eval, storage};

/// Tokens in a window of the sample text, as `eval` has by default.
const KL_CONTEXT: usize = 512;

/// What every engine's KL divergence is measured on.
pub struct SampleText {
    pub tokens: Vec<u32>,
    /// What each window starts with.
    pub first: Option<u32>,
    pub context: usize,
}

impl SampleText {
    /// `None` without a tokenizer.
    pub fn of(base: &Located) -> Result<Option<Self>> {
        let Ok(tokenizer) = base.tokenizer() else { return Ok(None) };
        let tokens = eval::read_tokens(&tokenizer, eval::SAMPLE_TEXT.as_bytes(), usize::MAX)?;
        let context = KL_CONTEXT
            .min(tokens.len())
            .min(base.model.config().context_length.max(eval::SHORTEST_CONTEXT));
        Ok(Some(Self { tokens, first: tokenizer.first_token(), context }))
    }
}

/// Part of the name of a stored KL divergence. Raise it when the fast path rounds differently.
const ARITHMETIC_VERSION: u32 = 2;

/// What KL divergences are measured from. Our own rounding in it would count against the peers.
pub fn exact_engine(original: &Located) -> Result<Engine> {
    let mut options = EngineOptions::default();
    options.exact = true;
    Ok(Engine::new(&original.model, &options)?)
}

/// A model as the sweep names it. There may be no such model.
#[derive(Clone)]
pub struct Named {
    pub name: String,
    pub quant: Option<String>,
    spec: Result<ModelSpec, String>,
}

impl Named {
    pub fn parse(text: &str) -> Self {
        match text.parse::<ModelSpec>() {
            Ok(spec) => {
                Self { name: spec.name(), quant: spec.quant().map(Into::into), spec: Ok(spec) }
            }
            Err(cause) => {
                let parts =
                    text.rsplit_once(':').filter(|(_, quant)| quant.parse::<Quant>().is_ok());
                let (name, quant) = parts.map_or((text, None), |(name, quant)| (name, Some(quant)));
                Self {
                    name: name.into(),
                    quant: quant.map(str::to_ascii_uppercase),
                    spec: Err(format!("{cause:#}")),
                }
            }
        }
    }

    pub fn with_quant(&self, quant: &str) -> Self {
        let spec = self.spec.clone().map(|spec| spec.with_quant(quant));
        Self { name: self.name.clone(), quant: Some(quant.to_ascii_uppercase()), spec }
    }
}

impl PartialEq for Named {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.quant) == (&other.name, &other.quant)
    }
}

impl Eq for Named {}

impl Hash for Named {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.name, &self.quant).hash(state);
    }
}

/// Each model of a sweep, or why it cannot be had.
pub struct Subjects<'a>(IndexMap<&'a Named, Result<Subject, String>>);

impl<'a> Subjects<'a> {
    /// Downloads and quantizes as needed.
    pub fn locate(models: impl Iterator<Item = &'a Named>) -> Self {
        let locate = |model: &Named| {
            Subject::locate(model.spec.as_ref()?).map_err(|cause| format!("{cause:#}"))
        };
        Self(models.unique().map(|model| (model, locate(model))).collect())
    }

    pub fn get(&self, model: &Named) -> Result<&Subject> {
        self.0[model].as_ref().map_err(|reason| anyhow!("{reason}"))
    }

    pub fn has_failed(&self, model: &Named) -> bool {
        self.0.get(model).is_some_and(Result::is_err)
    }

    pub fn failures(&self) -> Vec<&String> {
        self.0.values().filter_map(|found| found.as_ref().err()).unique().collect_vec()
    }

    pub fn measure_divergences<'v>(
        &mut self,
        model: &Named,
        variants: impl Iterator<Item = &'v Variant>,
    ) {
        if let Ok(subject) = &mut self.0[model] {
            subject.measure_divergences(variants);
        }
    }
}

pub struct Subject {
    pub located: Located,
    pub quant: String,
    pub hash: String,
    /// Covers its settings as well as its weights.
    pub source_id: String,
    /// For each variant, the mean KL divergence and its standard error.
    pub divergences: HashMap<Variant, (f64, f64)>,
    parcel: OnceLock<Result<Parcel>>,
}

impl Subject {
    fn locate(spec: &ModelSpec) -> Result<Self> {
        let located = models::locate(spec)?;
        Ok(Self {
            quant: spec.quant().map_or_else(|| located.model.quant_label(), str::to_owned),
            hash: located.model.content_id(Some(&default_cache_dir())),
            source_id: models::source_id(&located.model),
            divergences: HashMap::new(),
            parcel: OnceLock::new(),
            located,
        })
    }

    pub fn parcel(&self) -> Result<&Parcel> {
        let parcel = self.parcel.get_or_init(|| Parcel::of_model(&self.located));
        parcel.as_ref().map_err(|cause| anyhow!("{cause:#}"))
    }

    fn is_unquantized(&self) -> bool {
        self.located.model.tensors().all(|tensor| tensor.dtype().is_float())
    }

    /// What it was quantized from, or itself if it is not quantized.
    pub fn original(&self) -> Option<&Located> {
        self.located.base.as_deref().or(self.is_unquantized().then_some(&self.located))
    }

    /// Measures against the model that it was quantized from. It stays unknown without one, or without a tokenizer.
    fn measure_divergences<'v>(&mut self, variants: impl Iterator<Item = &'v Variant>) {
        let is_unquantized = self.is_unquantized();
        for variant in variants {
            let found = match &self.located.base {
                Some(base) => self.divergence_from(base, variant),
                None if is_unquantized && variant.is_lossy() => {
                    self.divergence_from(&self.located, variant)
                }
                None => Ok(is_unquantized.then_some((0.0, 0.0))),
            };
            match found {
                Ok(found) => self.divergences.extend(found.map(|found| (variant.clone(), found))),
                Err(cause) => console::warn(format_args!(
                    "the KL divergence of {} is unknown: {cause:#}",
                    self.located.title()
                )),
            }
        }
    }

    fn divergence_from(&self, base: &Located, variant: &Variant) -> Result<Option<(f64, f64)>> {
        let name = format!(
            "divergences/{}-{}-{}-{}-v{ARITHMETIC_VERSION}.bin",
            self.source_id,
            models::source_id(&base.model),
            ids::of_variant(variant),
            Kernels::default().name()
        );
        let memo = Memo(storage::cached_path(&name)?);
        if let Some(known) = memo.read().and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            return Ok(Some(known));
        }
        let Some(text) = SampleText::of(base)? else { return Ok(None) };
        console::note(format_args!(
            "measuring the KL divergence of {}{}, once",
            self.located.title(),
            variant.label(false)
        ));
        let options = EngineOptions::default();
        let mut ours = Engine::new(&self.located.model, &variant.applied_to(options)?)?;
        let mut original = exact_engine(base)?;
        let engines = [&mut ours, &mut original];
        let found = eval::evaluate(engines, &text.tokens, text.first, text.context)?;
        let divergence = (found.kl_mean, found.kl_mean_error);
        memo.write(&serde_json::to_vec(&divergence)?)?;
        Ok(Some(divergence))
    }
}
