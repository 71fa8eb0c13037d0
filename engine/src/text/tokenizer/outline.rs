//! A first reading of a `tokenizer.json`, which refuses what the tokenizers library would panic on.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tokenizers::normalizers::Precompiled;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Outline {
    model: Model,
    decoder: Value,
    normalizer: Value,
    post_processor: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    vocab: Option<Vocabulary>,
    merges: Vec<Merge>,
    continuing_subword_prefix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Vocabulary {
    Ids(HashMap<String, IgnoredAny>),
    Scored(IgnoredAny),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a merge of two tokens")]
enum Merge {
    Spaced(String),
    Pair(String, String),
}

pub(super) fn parse(text: &[u8]) -> Result<tokenizers::Tokenizer, String> {
    let outline: Outline = serde_json::from_slice(text).map_err(|cause| cause.to_string())?;
    outline.model.check()?;
    [outline.decoder, outline.normalizer, outline.post_processor]
        .iter()
        .try_for_each(check_step)?;
    serde_json::from_slice(text).map_err(|cause| cause.to_string())
}

impl Model {
    fn check(&self) -> Result<(), String> {
        let Some(Vocabulary::Ids(ids)) = &self.vocab else { return Ok(()) };
        let longest = ids.keys().map(String::len).max().unwrap_or(0);
        let prefix = self.continuing_subword_prefix.as_deref().unwrap_or_default();
        let mut pairs = self.merges.iter().filter_map(|merge| match merge {
            Merge::Spaced(both) => both.split_once(' ').filter(|_| !both.starts_with("#version")),
            Merge::Pair(left, right) => Some((left, right)),
        });
        let fits = |left: &str, right: &str| {
            right.get(prefix.len()..).is_some_and(|rest| left.len() + rest.len() <= longest)
        };
        match pairs.find(|(left, right)| !fits(left, right)) {
            Some((left, right)) => {
                Err(format!("the merge of {left:.60?} and {right:.60?} makes no token"))
            }
            None => Ok(()),
        }
    }
}

/// Looks into sequences of steps too.
fn check_step(step: &Value) -> Result<(), String> {
    let pieces = ["single", "pair"].into_iter().filter_map(|key| step[key].as_array()).flatten();
    let mut named = pieces.filter_map(|piece| piece["SpecialToken"]["id"].as_str());
    if let Some(name) = named.find(|name| step["special_tokens"][name].is_null()) {
        return Err(format!("the post-processor adds {name:.60?}, which it does not define"));
    }
    if step["type"] == "Precompiled" {
        serde_json::from_str::<Precompiled>(&step.to_string())
            .map_err(|cause| cause.to_string())?;
    }
    let inner = step.as_object().into_iter().flat_map(|fields| fields.values());
    inner.filter_map(Value::as_array).flatten().try_for_each(check_step)
}
