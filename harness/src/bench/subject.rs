//! A model of a sweep, with all that its rows say about it.

use std::collections::HashMap;
use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use tokscope_engine::internal::Memo;
use tokscope_engine::{Engine, EngineOptions, KvType, default_cache_dir};

use crate::board::files::Parcel;
use crate::models::{self, Located, ModelSpec};
use crate::{console, eval, storage};

/// Tokens in a window of the sample text, as `eval` has by default.
const KL_CONTEXT: usize = 512;

pub struct Subject {
    pub spec: ModelSpec,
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
    pub fn locate(spec: &ModelSpec) -> Result<Self> {
        let located = spec.locate()?;
        Ok(Self {
            spec: spec.clone(),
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
    pub fn measure_divergences(&mut self, kv_types: &[KvType]) {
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
        let (tokens, first) = eval::tokenize(&tokenizer, eval::SAMPLE_TEXT, usize::MAX)?;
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
