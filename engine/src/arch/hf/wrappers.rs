//! Finds the text model's settings in those of a model that also sees or hears.

use crate::format::json::Fields;

/// Each wrapper's `model_type`, that of its text model if it names none, and whether it ties the
/// embedding by default. Text passes through these unchanged, which is not so of every wrapper.
const WRAPPERS: [(&str, &str, bool); 7] = [
    ("gemma3", "gemma3_text", true),
    ("gemma4", "gemma4_text", true),
    ("gemma4_unified", "gemma4_unified_text", true),
    ("lfm2_vl", "lfm2", true),
    ("mistral3", "mistral", true),
    ("qwen3_5", "qwen3_5_text", false),
    ("qwen3_5_moe", "qwen3_5_moe_text", false),
];

pub(super) fn model_types() -> impl Iterator<Item = &'static str> {
    WRAPPERS.iter().map(|(name, ..)| *name)
}

/// The text model's type and settings.
pub(super) fn text_model(mut given: Fields) -> Result<(String, Fields), String> {
    if given.get("model_type").is_none() && is_mamba3(&given) {
        return Ok(("mamba3".into(), given));
    }
    let model_type = given.need("model_type", Fields::text)?;
    let Some(&(wrapper, usual, ties)) = WRAPPERS.iter().find(|(name, ..)| *name == model_type)
    else {
        return Ok((model_type.into(), given));
    };
    let Some(mut text) = given.object("text_config")? else { return Ok((usual.into(), given)) };
    let stated = given.flag("tie_word_embeddings")?;
    let tied = stated.unwrap_or(ties || text.flag("tie_word_embeddings")? == Some(true));
    text.0.insert("tie_word_embeddings".into(), tied.into());
    if let Some(ids) = given.0.remove("eos_token_id") {
        text.0.entry("eos_token_id").or_insert(ids);
    }
    Ok((text.text("model_type")?.filter(|&it| it != wrapper).unwrap_or(usual).into(), text))
}

/// Its authors' checkpoints name no `model_type`.
fn is_mamba3(given: &Fields) -> bool {
    given.get("ssm_cfg").and_then(|mixer| mixer.get("layer")).is_some_and(|kind| kind == "Mamba3")
}
