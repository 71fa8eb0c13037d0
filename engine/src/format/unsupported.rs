//! Recognizes adapters and the quantized checkpoints that do not run, and says what to use instead.

use std::path::Path;

use tokscope_base::{Error, Result};

use super::adapter_config::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterConfig, MERGE};
use super::json::Fields;
use super::scaled::Method;

/// The last parts of the names of tensors that only such a checkpoint has, and whose they are.
const QUANTIZED_TENSORS: [(&[&str], &str); 5] = [
    (&["absmax", "quant_map", "SCB"], "bitsandbytes"),
    (&["trellis", "q_weight"], "ExLlama"),
    (&["biases"], "MLX"),
    (&["weight_scale_2", "weight_global_scale"], "NVFP4"),
    (&["W_q"], "HQQ"),
];

/// Refuses a folder that has only an adapter, or one that is not implemented.
pub(crate) fn check_for_adapter(folder: &Path) -> Result<()> {
    let config = folder.join(ADAPTER_CONFIG).exists().then(|| AdapterConfig::read(folder));
    let (config, has_model) = (config.transpose()?, folder.join("config.json").exists());
    let has_weights =
        [ADAPTER_WEIGHTS, "adapter_model.bin"].iter().any(|it| folder.join(it).exists());
    if has_model || (config.is_none() && !has_weights) {
        return Ok(());
    }
    let base = config.and_then(|it| it.base).map(|base| format!(" for {base:.200?}"));
    let problem = format!(
        "found a LoRA adapter{}, and no model; open its base model, and add this folder to that",
        base.unwrap_or_default()
    );
    Err(Error::file(folder, problem))
}

/// How `config.json` says the checkpoint is quantized. A way that is not implemented is an error.
pub(crate) fn check_settings(fields: &Fields) -> std::result::Result<Option<Method>, String> {
    for (key, method) in
        [("quantization", "MLX"), ("compression_config", "early compressed-tensors")]
    {
        if fields.get(key).is_some_and(|it| it.as_object().is_none_or(|it| !it.is_empty())) {
            return Err(quantized(&format!("{method}, as `{key}` says")));
        }
    }
    let method = Method::of_config(fields)?;
    for key in ["dtype", "torch_dtype"].into_iter().filter(|_| method.is_none()) {
        if fields.text(key).is_ok_and(|it| it.is_some_and(|name| name.starts_with("float8"))) {
            return Err(quantized(&format!("FP8 without scales, as `{key}` says")));
        }
    }
    Ok(method)
}

/// Refuses a tensor whose name shows an adapter or a quantization that `config.json` is silent about.
pub fn check_tensor_name(name: &str) -> std::result::Result<(), String> {
    if name.contains(".lora_") {
        return Err(format!(
            "found a LoRA adapter among the weights, with tensor {name:.200?}; {MERGE}"
        ));
    }
    let last = name.rsplit('.').next().unwrap_or(name);
    match QUANTIZED_TENSORS.iter().find(|(parts, _)| parts.contains(&last)) {
        Some((_, method)) => Err(quantized(&format!("{method}, with tensor {name:.200?}"))),
        None => Ok(()),
    }
}

pub(crate) fn quantized(how: &str) -> String {
    format!(
        "found a quantized checkpoint ({how}), which is not implemented; use a GGUF file of this \
         model, or the unquantized original (BF16, F16 or F32), which can then be quantized to GGUF"
    )
}
