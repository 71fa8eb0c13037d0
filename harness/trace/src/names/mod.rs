//! Maps another engine's tensor names to hooks.

mod adapt;
mod families;

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};
use tokscope_base::Hook;
use tokscope_base::bytes::Bytes;

use crate::Precision;
use crate::format::INPUTS;
use crate::view::View;

pub const LAYER: &str = "{N}";
const MAX_BYTES: usize = 4 << 20;
const PRESETS: [(&str, &str); 3] = [
    ("transformers", include_str!("presets/transformers.json")),
    ("llama.cpp", include_str!("presets/llama.cpp.json")),
    ("tokscope", "{}"),
];

/// Where transformers keeps the text model inside one that also sees images, and its usual place.
const WRAPPERS: [(&str, &str); 2] = [("model.language_model.", "model."), ("language_model.", "")];

/// Either name may have `{N}` for the layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub theirs: String,
    pub ours: String,
    pub view: View,
}

/// The default leaves names as they are.
#[derive(Clone, Debug, Default)]
pub struct NameMap {
    /// Where several arrays are present for one hook, the first rule wins.
    names: Vec<Rule>,
    /// Hooks, without their layer, in whose heads the two halves alternate.
    interleaved: Vec<String>,
    pub(crate) head_dim: Option<usize>,
    pub(crate) precision: Option<Precision>,
    /// `None` for a map of the user's own.
    preset: Option<&'static str>,
    /// The file of a map of the user's own.
    file: String,
    /// Names that are ours, beside those that are a [`Hook`].
    own_names: BTreeSet<String>,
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
            "{preset_or_file}: no such name map; expected auto, a JSON file or one of {:?}",
            PRESETS.map(|(name, _)| name)
        );
        let map = Self::parse(&Bytes::map(path)?).with_context(|| preset_or_file.to_owned())?;
        Ok(Self { file: preset_or_file.to_owned(), ..map })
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
            let views = match ours {
                Value::String(ours) => Map::from_iter([(ours, "".into())]),
                Value::Object(views) => views,
                _ => bail!("{theirs:?} maps to something that is not text; {example}"),
            };
            for (ours, view) in views {
                ensure!(
                    theirs.matches(LAYER).count() == ours.matches(LAYER).count(),
                    "{theirs:?} maps to {ours:?}; put {LAYER} in both or in neither"
                );
                let view = view.as_str().ok_or(r#"expected text such as "[:, :576]""#.to_owned());
                let view = view.and_then(str::parse).map_err(|it| anyhow!("{theirs:?}: {it}"))?;
                names.push(Rule { theirs: theirs.clone(), ours, view });
            }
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
            ..Self::default()
        })
    }

    /// The text of a map that has these rules.
    pub fn json_of(rules: &[Rule], precision: Option<Precision>) -> String {
        let mut names = Map::new();
        for Rule { theirs, ours, view } in rules {
            names.entry(theirs).or_insert(Value::Null)[ours] = view.to_string().into();
        }
        for views in names.values_mut() {
            let all = Vec::from_iter(views.as_object().into_iter().flatten());
            if let [(ours, view)] = all[..]
                && view == ""
            {
                *views = ours.as_str().into();
            }
        }
        let mut file = serde_json::json!({ "names": names });
        if let Some(precision) = precision {
            file["precision"] = precision.to_string().into();
        }
        format!("{file:#}\n")
    }

    /// Takes `own_names` for hooks too, and refuses a user's rule that leads to no hook. If there
    /// are none, nothing is known of the model, and a rule may lead anywhere.
    pub(crate) fn for_hooks(self, own_names: BTreeSet<String>) -> Result<Self> {
        let is_checked = self.preset.is_none() && !own_names.is_empty();
        for Rule { theirs, ours, .. } in self.names.iter().filter(|_| is_checked) {
            let is_known = INPUTS.contains(&ours.as_str())
                || ours.replace(LAYER, "0").parse::<Hook>().is_ok()
                || own_names.iter().any(|name| rewrite(name, ours, "").is_some());
            ensure!(
                is_known,
                "{}: {theirs:?}: `{ours}` is not a hook of this model; expected a name such as embed, layers.{LAYER}.q_rope or logits",
                self.file
            );
        }
        Ok(Self { own_names, ..self })
    }

    pub(crate) fn is_transformers(&self) -> bool {
        self.preset == Some("transformers")
    }

    /// Whether it lists another program's names, of which a dump is expected to use only some.
    pub(crate) fn is_preset(&self) -> bool {
        self.preset.is_some() && !self.names.is_empty()
    }

    /// Whether a user's own rule says what this array holds.
    pub fn has_rule_for(&self, name: &str) -> bool {
        self.preset.is_none() && self.names.iter().any(|it| rewrite(name, &it.theirs, "").is_some())
    }

    /// The hooks that a tensor holds, each with its rule's rank and view. Without a rule, a hook's
    /// own name maps to itself.
    pub(crate) fn translate(&self, name: &str) -> Vec<(usize, String, View)> {
        let unwrapped = WRAPPERS
            .iter()
            .filter(|_| self.is_transformers())
            .find_map(|(wrapper, usual)| Some(format!("{usual}{}", name.strip_prefix(wrapper)?)));
        let name = unwrapped.as_deref().unwrap_or(name);
        let fitting = self.names.iter().find(|it| rewrite(name, &it.theirs, "").is_some());
        if let Some(first) = fitting {
            let rules = self.names.iter().enumerate().filter(|(_, it)| it.theirs == first.theirs);
            let applied = |(rank, Rule { theirs, ours, view }): (usize, &Rule)| {
                Some((rank, rewrite(name, theirs, ours)?, view.clone()))
            };
            return rules.filter_map(applied).collect();
        }
        let is_ours =
            name.parse::<Hook>().is_ok() || INPUTS.contains(&name) || self.own_names.contains(name);
        Vec::from_iter(is_ours.then(|| (usize::MAX, name.to_owned(), View::default())))
    }

    /// The names under which a dump could hold a hook.
    pub(crate) fn spellings(&self, hook: &str) -> Vec<String> {
        let by_rule = self.names.iter().filter_map(|rule| rewrite(hook, &rule.ours, &rule.theirs));
        by_rule.chain([hook.to_owned()]).collect()
    }

    /// The user's rules that none of a dump's names fits, as their name and ours.
    pub(crate) fn idle_rules(&self, found: &[&str]) -> Vec<(String, String)> {
        let used: HashSet<_> =
            found.iter().flat_map(|name| self.translate(name)).map(|(rank, ..)| rank).collect();
        let rules = self.names.iter().enumerate().filter(|_| self.preset.is_none());
        let idle = rules.filter(|(rank, _)| !used.contains(rank));
        idle.map(|(_, rule)| (rule.theirs.clone(), rule.ours.clone())).collect()
    }

    pub(crate) fn is_interleaved(&self, name: &str) -> bool {
        let kind = name.rsplit('.').next();
        self.interleaved.iter().any(|point| Some(point.as_str()) == kind)
    }
}

/// `to`, with the layer that `name` has in place of `{N}`, if `name` fits `from`.
pub fn rewrite(name: &str, from: &str, to: &str) -> Option<String> {
    let Some((before, after)) = from.split_once(LAYER) else {
        return (from == name).then(|| to.to_owned());
    };
    let digits = name
        .strip_prefix(before)?
        .strip_suffix(after)
        .filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))?;
    Some(to.replace(LAYER, &digits.parse::<u32>().ok()?.to_string()))
}
