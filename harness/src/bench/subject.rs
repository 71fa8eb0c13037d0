//! A model of a sweep, with all that its rows say about it.

use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use tokscope_engine::{AtomicFile, Engine, EngineOptions, default_cache_dir};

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
    /// The mean and its standard error.
    pub divergence: Option<(f64, f64)>,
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
            divergence: None,
            parcel: OnceLock::new(),
            located,
        })
    }

    pub fn parcel(&self) -> Result<&Parcel> {
        let parcel = self.parcel.get_or_init(|| Parcel::of_model(&self.located));
        parcel.as_ref().map_err(|cause| anyhow!("{cause:#}"))
    }

    /// From the model that it was quantized from. It stays unknown without one, or without a tokenizer.
    pub fn measure_divergence(&mut self) {
        let is_unquantized =
            self.located.model.tensors().all(|tensor| tensor.dtype().block_len() == 1);
        self.divergence = match &self.located.base {
            Some(base) => self.divergence_from(base).unwrap_or_else(|cause| {
                console::warn(format_args!(
                    "the KL divergence of {} is unknown: {cause:#}",
                    self.located.title()
                ));
                None
            }),
            None => is_unquantized.then_some((0.0, 0.0)),
        };
    }

    fn divergence_from(&self, base: &Located) -> Result<Option<(f64, f64)>> {
        let name =
            format!("divergences/{}-{}.json", self.source_id, models::source_id(&base.model));
        let path = storage::cached_path(&name)?;
        if let Some(known) =
            std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok())
        {
            return Ok(Some(known));
        }
        let Ok(tokenizer) = base.tokenizer(None) else { return Ok(None) };
        console::note(format_args!(
            "measuring the KL divergence of {}, once",
            self.located.title()
        ));
        let (tokens, first) = eval::tokenize(&tokenizer, eval::SAMPLE_TEXT, usize::MAX)?;
        let context = KL_CONTEXT
            .min(tokens.len())
            .min(base.model.config().context_length.max(eval::SHORTEST_CONTEXT));
        let engine = |located: &Located| Engine::new(&located.model, &EngineOptions::default());
        let found = eval::evaluate(
            [&mut engine(&self.located)?, &mut engine(base)?],
            &tokens,
            first,
            context,
        )?;
        let divergence = (found.kl_mean, found.kl_mean_error);
        AtomicFile::write(&path, serde_json::to_string(&divergence)?)?;
        Ok(Some(divergence))
    }
}
