//! How good each model of a sweep is. It is measured once, on this machine, and cached.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokscope_engine::internal::Memo;
use tokscope_engine::{Engine, EngineOptions, Kernels, default_cache_dir};

use super::ids;
use super::results::Origin;
use super::variant::Variant;
use crate::eval::{self, Compression, Text};
use crate::models::{self, Located};
use crate::{console, storage};

/// Tokens in a window of the sample text, as `eval` has by default.
const CONTEXT: usize = 512;
/// Part of the name of a stored figure. Raise it when the fast path rounds differently.
const ARITHMETIC_VERSION: u32 = 2;

pub struct Quality {
    /// The original's name, and the hash of its weights.
    pub base: Option<(String, String)>,
    /// The mean KL divergence from it, and its standard error.
    pub divergence: Option<(f64, f64)>,
    pub compression: Option<Compression>,
}

impl Quality {
    /// A row keeps what it knows where this knows less.
    pub fn write_to(&self, origin: &mut Origin) {
        if let Some((name, hash)) = self.base.clone() {
            (origin.base, origin.base_hash) = (Some(name), Some(hash));
        }
        if self.divergence.is_some() {
            (origin.kl_mean, origin.kl_mean_error) = self.divergence.unzip();
        }
        if let Some(found) = &self.compression {
            origin.bits_per_byte = Some(found.bits_per_byte);
            origin.bits_per_byte_error = Some(found.bits_per_byte_error);
            origin.passage_bits_per_byte.clone_from(&found.passage_bits_per_byte);
        }
    }
}

/// What every engine is scored on. `None` without a tokenizer.
pub fn sample_text(model: &Located) -> Result<Option<Text>> {
    let Ok(tokenizer) = model.tokenizer() else { return Ok(None) };
    let tokens = eval::read_tokens(&tokenizer, eval::SAMPLE_TEXT.as_bytes(), usize::MAX)?;
    let longest = model.model.config().context_length.max(eval::SHORTEST_CONTEXT);
    Ok(Some(Text { context: CONTEXT.min(tokens.len()).min(longest), tokenizer, tokens }))
}

/// What KL divergences are measured from. Our own rounding in it would count against the peers.
pub fn exact_engine(original: &Located) -> Result<Engine> {
    let mut options = EngineOptions::default();
    options.exact = true;
    Ok(Engine::new(&original.model, &options)?)
}

pub fn is_unquantized(located: &Located) -> bool {
    located.model.tensors().all(|tensor| tensor.dtype().is_float())
}

/// What a model was quantized from, or itself if it is not quantized. Of several `bases` that it
/// could have come from, it is the nearest.
pub fn original(model: &Located, bases: &[Located]) -> Option<Located> {
    let own = model.base.as_deref().or(is_unquantized(model).then_some(model));
    if own.is_some_and(is_unquantized) {
        return own.cloned();
    }
    let fitting = Vec::from_iter(bases.iter().filter(|base| could_come_from(model, base)));
    let distance = |base| divergence(model, base, None).ok().flatten().map_or(f64::MAX, |it| it.0);
    let nearest = match fitting[..] {
        [only] => Some(only),
        _ => fitting.into_iter().min_by(|a, b| distance(a).total_cmp(&distance(b))),
    };
    nearest.or(own).cloned()
}

/// Models of one series share their tokens, and a divergence between two sizes is no loss.
fn could_come_from(model: &Located, base: &Located) -> bool {
    let [ours, theirs] = [model, base].map(|it| it.model.config());
    let tokenizers = [model, base].map(|it| it.tokenizer().ok());
    let sizes = [ours.vocab_size, theirs.vocab_size];
    models::weight_bytes(&model.model) < models::weight_bytes(&base.model)
        && (ours.layers, ours.hidden_size) == (theirs.layers, theirs.hidden_size)
        && eval::check_vocabularies(sizes, [tokenizers[0].as_ref(), tokenizers[1].as_ref()]).is_ok()
}

/// What cannot be measured stays unknown, with a warning.
pub fn measure(
    model: &Located,
    original: Option<&Located>,
    variant: &Variant,
    wants_kl: bool,
) -> Quality {
    let is_lossless = is_unquantized(model) && model.base.is_none() && !variant.is_lossy();
    let found = match original.filter(|_| wants_kl) {
        Some(_) if is_lossless => Ok(Some((0.0, 0.0))),
        Some(base) => divergence(model, base, Some(variant)),
        None => Ok(None),
    };
    let warn = |what: &str, cause: &anyhow::Error| {
        console::warn(format_args!("no {what} for {}: {cause:#}", model.title()));
    };
    let identify =
        |it: &Located| (it.name.clone(), it.model.content_id(Some(&default_cache_dir())));
    Quality {
        base: original.map(identify),
        divergence: found.inspect_err(|cause| warn("KL divergence", cause)).unwrap_or_default(),
        compression: compression(model, original, variant)
            .inspect_err(|cause| warn("bits per byte", cause))
            .unwrap_or_default(),
    }
}

fn divergence(
    model: &Located,
    base: &Located,
    variant: Option<&Variant>,
) -> Result<Option<(f64, f64)>> {
    let usual = Variant::all(&Default::default(), false).next().unwrap_or_default();
    let variant = variant.unwrap_or(&usual);
    let [ours, theirs] = [model, base].map(|it| models::source_id(&it.model));
    cached(&format!("divergences/{ours}-{theirs}"), variant, || {
        let Some(text) = text_for([base, model])? else { return Ok(None) };
        announce("KL divergence", model, variant);
        let found =
            eval::evaluate(&mut engine(model, variant)?, Some(&mut exact_engine(base)?), &text)?;
        Ok(found.against_base.map(|it| (it.kl_mean, it.kl_mean_error)))
    })
}

fn compression(
    model: &Located,
    original: Option<&Located>,
    variant: &Variant,
) -> Result<Option<Compression>> {
    cached(&format!("bits/{}", models::source_id(&model.model)), variant, || {
        let Some(text) = text_for([model, original.unwrap_or(model)])? else { return Ok(None) };
        announce("bits per byte", model, variant);
        Ok(Some(eval::evaluate(&mut engine(model, variant)?, None, &text)?.compression))
    })
}

/// By the first that has a tokenizer.
fn text_for([first, second]: [&Located; 2]) -> Result<Option<Text>> {
    sample_text(first)?.map_or_else(|| sample_text(second), |text| Ok(Some(text)))
}

fn announce(what: &str, model: &Located, variant: &Variant) {
    console::note(format_args!(
        "measuring the {what} of {}{}, once",
        model.title(),
        variant.on_cpu().label(false)
    ));
}

/// On the CPU, since the GPU may be a board's.
fn engine(model: &Located, variant: &Variant) -> Result<Engine> {
    Ok(Engine::new(&model.model, &variant.on_cpu().applied_to(EngineOptions::default())?)?)
}

fn cached<T: Serialize + DeserializeOwned>(
    stem: &str,
    variant: &Variant,
    measure: impl FnOnce() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let memo = Memo(storage::cached_path(&format!(
        "{stem}-{}-{}-v{ARITHMETIC_VERSION}.bin",
        ids::of_variant(&variant.on_cpu()),
        Kernels::default().name()
    ))?);
    if let Some(known) = memo.read().and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
        return Ok(Some(known));
    }
    let Some(found) = measure()? else { return Ok(None) };
    memo.write(&serde_json::to_vec(&found)?)?;
    Ok(Some(found))
}
