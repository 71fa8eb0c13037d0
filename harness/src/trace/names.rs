//! Maps another engine's tensor names to hooks.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};
use tokscope_engine::Hook;
use tokscope_engine::internal::Bytes;

use super::Precision;

const LAYER: &str = "{N}";
const MAX_BYTES: usize = 4 << 20;
const PRESETS: [(&str, &str); 3] = [
    ("transformers", include_str!("presets/transformers.json")),
    ("llama.cpp", include_str!("presets/llama.cpp.json")),
    ("tokscope", "{}"),
];

/// The default leaves names as they are.
#[derive(Clone, Debug, Default)]
pub(crate) struct NameMap {
    /// Their name and ours. Where several of theirs are present for one hook, the first wins.
    names: Vec<(String, String)>,
    /// Hooks, without their layer, in whose heads the two halves alternate.
    interleaved: Vec<String>,
    pub head_dim: Option<usize>,
    pub precision: Option<Precision>,
    is_llama_cpp: bool,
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
        if let Some((_, text)) = PRESETS.iter().find(|(name, _)| *name == preset_or_file) {
            return Ok(Self {
                is_llama_cpp: preset_or_file == "llama.cpp",
                ..Self::parse(text.as_bytes())?
            });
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
            is_llama_cpp: false,
        })
    }

    /// llama.cpp's preset is written for Llama, and other families' graphs differ.
    pub fn for_family(mut self, family: Option<&str>) -> Self {
        let Some(family) = family.filter(|&family| self.is_llama_cpp && family != "llama") else {
            return self;
        };
        self.interleaved.clear();
        // Its node of that name holds the gate too.
        self.names.retain(|(_, ours)| family != "phi3" || !ours.ends_with("ffn_up"));
        // Its node of that name is the mixer's output, before the residual stream is added.
        self.names.retain(|(_, ours)| family != "jamba" || !ours.ends_with("resid_mid"));
        self
    }

    /// Our name for a tensor, after its rank among the rules. A hook's own name always maps to itself.
    pub fn translate(&self, name: &str) -> Option<(usize, String)> {
        let by_rule = self.names.iter().enumerate().find_map(|(rank, (theirs, ours))| {
            let Some((before, after)) = theirs.split_once(LAYER) else {
                return (theirs == name).then(|| (rank, ours.clone()));
            };
            let digits = name
                .strip_prefix(before)?
                .strip_suffix(after)
                .filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))?;
            Some((rank, ours.replace(LAYER, &digits.parse::<u32>().ok()?.to_string())))
        });
        let is_ours = name.parse::<Hook>().is_ok() || ["tokens", "positions"].contains(&name);
        by_rule.or_else(|| is_ours.then(|| (usize::MAX, name.to_owned())))
    }

    pub fn is_interleaved(&self, hook: Hook) -> bool {
        self.interleaved.iter().any(|point| point == hook.point().name())
    }
}
