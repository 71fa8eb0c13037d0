//! A model of a sweep, with all that its rows say about it.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use indexmap::IndexMap;
use tokscope_engine::internal::Memo;
use tokscope_engine::{Engine, EngineOptions, KvType, Quant, default_cache_dir};

use crate::board::files::Parcel;
use crate::models::{self, Located, ModelSpec};
use crate::{console, eval, storage};

/// Tokens in a window of the sample text, as `eval` has by default.
const KL_CONTEXT: usize = 512;

/// A model as the sweep names it. There may be no such model.
#[derive(Clone)]
pub struct Named {
    pub name: String,
    pub quant: Option<String>,
    spec: Result<ModelSpec, String>,
}

impl Named {
    pub fn parse(text: &str) -> Self {
        match ModelSpec::parse(Some(text)) {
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
        Self(crate::distinct(models).into_iter().map(|model| (model, locate(model))).collect())
    }

    pub fn get(&self, model: &Named) -> Result<&Subject> {
        self.0[model].as_ref().map_err(|reason| anyhow!("{reason}"))
    }

    pub fn has_failed(&self, model: &Named) -> bool {
        self.0.get(model).is_some_and(Result::is_err)
    }

    pub fn failures(&self) -> Vec<&String> {
        crate::distinct(self.0.values().filter_map(|found| found.as_ref().err()))
    }

    pub fn measure_divergences(&mut self, model: &Named, kv_types: &[KvType]) {
        if let Ok(subject) = &mut self.0[model] {
            subject.measure_divergences(kv_types);
        }
    }
}

pub struct Subject {
    pub located: Located,
    pub quant: String,
    pub hash: String,
    /// Covers its settings as well as its weights.
    pub source_id: String,
    /// For each type of cache, the mean and its standard error.
    pub divergences: HashMap<KvType, (f64, f64)>,
    parcel: OnceLock<Result<Parcel>>,
}

impl Subject {
    fn locate(spec: &ModelSpec) -> Result<Self> {
        let located = spec.locate()?;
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

    /// From the model that it was quantized from. It stays unknown without one, or without a tokenizer.
    fn measure_divergences(&mut self, kv_types: &[KvType]) {
        let is_unquantized =
            self.located.model.tensors().all(|tensor| tensor.dtype().block_len() == 1);
        for &kv_type in kv_types {
            let found = match &self.located.base {
                Some(base) => self.divergence_from(base, kv_type),
                None if is_unquantized && kv_type.is_compressed() => {
                    self.divergence_from(&self.located, kv_type)
                }
                None => Ok(is_unquantized.then_some((0.0, 0.0))),
            };
            match found {
                Ok(found) => self.divergences.extend(found.map(|found| (kv_type, found))),
                Err(cause) => console::warn(format_args!(
                    "the KL divergence of {} is unknown: {cause:#}",
                    self.located.title()
                )),
            }
        }
    }

    fn divergence_from(&self, base: &Located, kv_type: KvType) -> Result<Option<(f64, f64)>> {
        let name = format!(
            "divergences/{}-{}-{kv_type}.bin",
            self.source_id,
            models::source_id(&base.model)
        );
        let memo = Memo(storage::cached_path(&name)?);
        if let Some(known) = memo.read().and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            return Ok(Some(known));
        }
        let Ok(tokenizer) = base.tokenizer(None) else { return Ok(None) };
        console::note(format_args!(
            "measuring the KL divergence of {} with its cache in {kv_type}, once",
            self.located.title()
        ));
        let tokens = eval::read_tokens(&tokenizer, eval::SAMPLE_TEXT.as_bytes(), usize::MAX)?;
        let first = tokenizer.first_token();
        let context = KL_CONTEXT
            .min(tokens.len())
            .min(base.model.config().context_length.max(eval::SHORTEST_CONTEXT));
        let engine = |located: &Located, kv_type| {
            let mut options = EngineOptions::default();
            options.kv_type = kv_type;
            Engine::new(&located.model, &options)
        };
        let found = eval::evaluate(
            [&mut engine(&self.located, kv_type)?, &mut engine(base, KvType::default())?],
            &tokens,
            first,
            context,
        )?;
        let divergence = (found.kl_mean, found.kl_mean_error);
        memo.write(&serde_json::to_vec(&divergence)?)?;
        Ok(Some(divergence))
    }
}
