//! What is inside a trace, or another engine's dump.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use globset::Glob;
use itertools::Itertools;
use serde::Serialize;
use tokscope_trace::dump::Dump;
use tokscope_trace::order::in_pass_order;
use tokscope_verify::verdict::view::Token;

use super::array::Array;
use super::statistics::Statistics;
use super::values::Values;
use super::{Arguments, text};
use crate::console;
use crate::models;

#[derive(Serialize)]
pub struct Contents<'a> {
    pub trace: &'a str,
    pub metadata: &'a BTreeMap<String, String>,
    pub tokens: Option<Vec<i64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_texts: Option<Vec<String>>,
    pub positions: Option<Vec<i64>>,
    pub tensors: Vec<Tensor<'a>>,
}

#[derive(Serialize)]
pub struct Tensor<'a> {
    pub name: &'a str,
    #[serde(rename = "type")]
    pub dtype: Option<String>,
    pub shape: Option<&'a [usize]>,
    pub token_axis: Option<usize>,
    /// Why it cannot be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<&'a str>,
    #[serde(flatten)]
    pub statistics: Option<Statistics>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub values: Option<Values>,
}

/// The name that they are under, and the ids.
pub fn token_ids(dump: &Dump) -> Option<(&'static str, Vec<i64>)> {
    let name = dump.tokens_name()?;
    Some((name, dump.integers(name)?))
}

pub fn show(dump: &Dump, arguments: &Arguments) -> Result<()> {
    let (ids_name, ids) = token_ids(dump).unzip();
    let positions = dump.positions_name().and_then(|name| dump.integers(name));
    let is_input = |name: &str| {
        Some(name) == ids_name || (Some(name) == dump.positions_name() && positions.is_some())
    };
    let names = match &arguments.hooks[..] {
        [] => in_order(dump).into_iter().filter(|name| !is_input(name)).collect(),
        patterns => matching(dump, patterns)?,
    };
    let tokenizer = arguments
        .tokenizer
        .tokenizer
        .as_deref()
        .map(|name| models::HUB.tokenizer(name))
        .transpose()?;
    let token = |&id: &i64| Token::new(id.try_into().unwrap_or(u32::MAX), tokenizer.as_ref());
    let tokens: Vec<_> = ids.iter().flatten().map(token).collect();

    let mut tensors = Vec::new();
    let mut taken = 0;
    for name in names {
        let array = Array::read(dump, name, ids.as_ref().map(Vec::len));
        let values = match &array {
            Some(array) if arguments.wants_values() => {
                Values::choose(array, arguments, &mut taken)?
            }
            _ => None,
        };
        tensors.push(Tensor {
            name,
            dtype: dump.dtype(name),
            shape: dump.shape(name),
            token_axis: array.as_ref().and_then(|array| array.token_axis),
            problem: dump.problem(name),
            statistics: array.as_ref().map(Statistics::of),
            values,
        });
    }
    ensure!(
        taken > 0 || !arguments.wants_values(),
        "{}: no chosen tensor has those tokens and channels, which count from 0{}",
        dump.name,
        tensors
            .iter()
            .find_map(|it| Some(format!("; {} has the shape {:?}", it.name, it.shape?)))
            .unwrap_or_default()
    );
    let texts = tokens.iter().map(|token| token.text.clone().unwrap_or_default());
    let token_texts = tokenizer.is_some().then(|| texts.collect());
    let contents = Contents {
        trace: &dump.name,
        metadata: dump.metadata(),
        tokens: ids,
        token_texts,
        positions,
        tensors,
    };
    if arguments.json {
        return console::print_json(&contents);
    }
    console::print_line(text::of(&contents, &tokens, arguments))
}

/// As the file records it, or else as far as the names tell it.
fn in_order(dump: &Dump) -> Vec<&str> {
    if dump.metadata().contains_key("order") || dump.name.ends_with(".npz") {
        return dump.names().collect();
    }
    in_pass_order(dump.names()).into_iter().map(|(name, _)| name).collect()
}

fn matching<'a>(dump: &'a Dump, patterns: &[String]) -> Result<Vec<&'a str>> {
    let names = in_order(dump);
    let mut chosen = BTreeSet::new();
    for pattern in patterns {
        if names.contains(&pattern.as_str()) {
            chosen.insert(pattern.as_str());
            continue;
        }
        // In braces, a list with commas is one glob.
        let glob =
            Glob::new(&format!("{{{pattern}}}")).with_context(|| format!("--hooks {pattern:?}"))?;
        let glob = glob.compile_matcher();
        let found: Vec<_> = names.iter().copied().filter(|name| glob.is_match(name)).collect();
        ensure!(
            !found.is_empty(),
            "{}: --hooks {pattern:?} matches no tensor; its names are such as {}, and --all lists them",
            dump.name,
            names.iter().take(4).join(", ")
        );
        chosen.extend(found);
    }
    Ok(names.into_iter().filter(|name| chosen.contains(name)).collect())
}
