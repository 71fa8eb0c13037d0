//! Recognizes adapters and the quantized checkpoints that do not run, and says what to use instead.

use std::path::Path;

use tokscope_base::{Error, Result};

use super::json::{self, Fields};
use super::scaled::Method;

const ADAPTER_CONFIG: &str = "adapter_config.json";
const ADAPTER_FILES: [&str; 3] = [ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin"];
const MERGE: &str = "adapters are not implemented, so merge it into its base model with PEFT's \
    `merge_and_unload()` and save the result in a new folder";

/// The last parts of the names of tensors that only such a checkpoint has, and whose they are.
const QUANTIZED_TENSORS: [(&[&str], &str); 5] = [
    (&["absmax", "quant_map", "SCB"], "bitsandbytes"),
    (&["trellis", "q_weight"], "ExLlama"),
    (&["biases"], "MLX"),
    (&["weight_scale_2", "weight_global_scale"], "NVFP4"),
    (&["W_q"], "HQQ"),
];

/// Refuses a folder with a PEFT adapter, which transformers would apply.
pub(crate) fn check_for_adapter(folder: &Path) -> Result<()> {
    // Beside a model, transformers ignores an adapter's weights that lack their settings.
    let has_model = folder.join("config.json").exists();
    let names = if has_model { &[ADAPTER_CONFIG][..] } else { &ADAPTER_FILES };
    let Some(path) = names.iter().map(|name| folder.join(name)).find(|it| it.exists()) else {
        return Ok(());
    };
    // These only add detail to the refusal.
    let settings: Fields =
        json::read(&folder.join(ADAPTER_CONFIG), json::SETTINGS_BYTES).unwrap_or_default();
    let text = |key| settings.text(key).ok().flatten();
    let kind = text("peft_type").filter(|kind| *kind != "LORA");
    let kind = kind.map_or("LoRA".into(), |kind| format!("PEFT {:.40}", kind.escape_debug()));
    let base = text("base_model_name_or_path").map(|base| format!(" for {base:.200?}"));
    let without = match has_model {
        true => "; to run the weights beside it as they are, move the adapter_* files away",
        false => "",
    };
    let problem = format!("found a {kind} adapter{}; {MERGE}{without}", base.unwrap_or_default());
    Err(Error::file(&path, problem))
}

/// Refuses the `config.json` of a checkpoint that is quantized in a way that is not implemented.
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
        return Err(format!("found a LoRA adapter, with tensor {name:.200?}; {MERGE}"));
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
