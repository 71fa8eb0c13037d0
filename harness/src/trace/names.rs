//! Maps another engine's tensor names to hooks.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};
use tokscope_engine::Hook;
use tokscope_engine::internal::Bytes;

use super::Precision;

pub(super) const LAYER: &str = "{N}";
const MAX_BYTES: usize = 4 << 20;
const PRESETS: [(&str, &str); 3] = [
    ("transformers", include_str!("presets/transformers.json")),
    ("llama.cpp", include_str!("presets/llama.cpp.json")),
    ("tokscope", "{}"),
];

/// Gemma 2 and 3 have four norms in a layer, and use one of Llama's names for another of them.
const SANDWICH_NORMS: &str = include_str!("presets/transformers-sandwich.json");
/// Where transformers keeps the text model inside one that also sees images, and its usual place.
const WRAPPERS: [(&str, &str); 2] = [("model.language_model.", "model."), ("language_model.", "")];

/// The default leaves names as they are.
#[derive(Clone, Debug, Default)]
pub(crate) struct NameMap {
    /// Their name and ours. Where several of theirs are present for one hook, the first wins.
    names: Vec<(String, String)>,
    /// Hooks, without their layer, in whose heads the two halves alternate.
    interleaved: Vec<String>,
    pub head_dim: Option<usize>,
    pub precision: Option<Precision>,
    /// `None` for a map of the user's own.
    preset: Option<&'static str>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct MapFile {
    names: Map<String, Value>,
    #[serde(default)]
    interleaved: Vec<String>,
    head_dim: Option<usize>,
    precision: Option<String>,
}

impl NameMap {
    pub fn load(preset_or_file: &str) -> Result<Self> {
        if let Some((name, text)) = PRESETS.iter().find(|(name, _)| *name == preset_or_file) {
            return Ok(Self { preset: Some(name), ..Self::parse(text.as_bytes())? });
        }
        let path = Path::new(preset_or_file);
        ensure!(
            path.exists(),
            "{preset_or_file}: no such name map; expected a JSON file or one of {:?}",
            PRESETS.map(|(name, _)| name)
        );
        Self::parse(&Bytes::map(path)?).with_context(|| preset_or_file.to_owned())
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        ensure!(
            bytes.len() <= MAX_BYTES,
            "found {} bytes, expected a name map of at most {MAX_BYTES}",
            bytes.len()
        );
        let example = r#"expected UTF-8 JSON such as {"blk.{N}.query": "layers.{N}.q"}"#;
        let fields: Map<String, Value> =
            serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
                .context(example)?;
        let file = match fields.get("names").is_some_and(Value::is_object) {
            true => serde_json::from_value(fields.into())?,
            false => {
                MapFile { names: fields, interleaved: Vec::new(), head_dim: None, precision: None }
            }
        };
        let mut names = Vec::new();
        for (theirs, ours) in file.names {
            let Value::String(ours) = ours else {
                bail!("{theirs:?} maps to something that is not text; {example}")
            };
            if !["tokens", "positions"].contains(&ours.as_str()) {
                ours.replace(LAYER, "0").parse::<Hook>().with_context(|| format!("{theirs:?}"))?;
            }
            ensure!(
                theirs.matches(LAYER).count() == ours.matches(LAYER).count(),
                "{theirs:?} maps to {ours:?}; put {LAYER} in both or in neither"
            );
            names.push((theirs, ours));
        }
        for point in &file.interleaved {
            let known = ["q", "k", "q_norm", "k_norm", "q_rope", "k_rope"];
            ensure!(
                known.contains(&point.as_str()),
                "`interleaved` lists {point:?}, expected some of {known:?}"
            );
        }
        let precision = file
            .precision
            .map(|name| name.parse())
            .transpose()
            .map_err(|problem: String| anyhow!(problem))?;
        Ok(Self {
            names,
            interleaved: file.interleaved,
            head_dim: file.head_dim,
            precision,
            preset: None,
        })
    }

    /// The presets are written for Llama, and other families' graphs differ. `found` is a dump's names.
    pub fn adapted_to(mut self, family: Option<&str>, found: &[&str]) -> Result<Self> {
        let has_sandwich_norms = matches!(family, Some("gemma2" | "gemma3"))
            || found.iter().any(|name| name.contains("_feedforward_layernorm"));
        if self.is_transformers() && has_sandwich_norms {
            self.names.retain(|(theirs, _)| !theirs.contains("post_attention_layernorm"));
            // The model's own output has the soft cap, which its last module's lacks.
            self.names.retain(|(theirs, _)| theirs != "lm_head" || !found.contains(&"logits"));
            self.names.extend(Self::parse(SANDWICH_NORMS.as_bytes())?.names);
        }
        if let (Some("llama.cpp"), Some(family)) = (self.preset, family)
            && family != "llama"
        {
            self.interleaved.clear();
            // Its node of that name holds the gate too.
            self.names.retain(|(_, ours)| family != "phi3" || !ours.ends_with("ffn_up"));
            // Its node of that name is the mixer's output, before the residual stream is added.
            self.names.retain(|(_, ours)| family != "jamba" || !ours.ends_with("resid_mid"));
        }
        Ok(self)
    }

    pub fn is_transformers(&self) -> bool {
        self.preset == Some("transformers")
    }

    /// Whether it lists another program's names, of which a dump is expected to use only some.
    pub fn is_preset(&self) -> bool {
        self.preset.is_some() && !self.names.is_empty()
    }

    /// Our name for a tensor, after its rank among the rules. A hook's own name always maps to itself.
    pub fn translate(&self, name: &str) -> Option<(usize, String)> {
        let unwrapped = WRAPPERS
            .iter()
            .filter(|_| self.is_transformers())
            .find_map(|(wrapper, usual)| Some(format!("{usual}{}", name.strip_prefix(wrapper)?)));
        let name = unwrapped.as_deref().unwrap_or(name);
        let mut rules = self.names.iter().enumerate();
        let by_rule =
            rules.find_map(|(rank, (theirs, ours))| Some((rank, rewrite(name, theirs, ours)?)));
        let is_ours = name.parse::<Hook>().is_ok() || ["tokens", "positions"].contains(&name);
        by_rule.or_else(|| is_ours.then(|| (usize::MAX, name.to_owned())))
    }

    /// The names under which a dump could hold a hook.
    pub fn spellings(&self, hook: &str) -> Vec<String> {
        let by_rule = self.names.iter().filter_map(|(theirs, ours)| rewrite(hook, ours, theirs));
        by_rule.chain([hook.to_owned()]).collect()
    }

    /// The user's rules that none of a dump's names fits, as their name and ours.
    pub fn idle_rules(&self, found: &[&str]) -> Vec<(String, String)> {
        let used: HashSet<_> =
            found.iter().filter_map(|name| Some(self.translate(name)?.0)).collect();
        let rules = self.names.iter().enumerate().filter(|_| self.preset.is_none());
        rules.filter(|(rank, _)| !used.contains(rank)).map(|(_, rule)| rule.clone()).collect()
    }

    pub fn is_interleaved(&self, hook: Hook) -> bool {
        self.interleaved.iter().any(|point| point == hook.point().name())
    }
}

/// `to`, with the layer that `name` has in place of `{N}`, if `name` fits `from`.
pub(super) fn rewrite(name: &str, from: &str, to: &str) -> Option<String> {
    let Some((before, after)) = from.split_once(LAYER) else {
        return (from == name).then(|| to.to_owned());
    };
    let digits = name
        .strip_prefix(before)?
        .strip_suffix(after)
        .filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))?;
    Some(to.replace(LAYER, &digits.parse::<u32>().ok()?.to_string()))
}
