//! Reads stored results, ours or llama-bench's, and joins them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::results::{Results, Row, VERSION};
use super::{llama_bench, store};
use crate::{console, distinct, storage};

const LARGEST_FILE: usize = 1 << 30;

pub fn read_results(path: &Path) -> Result<Results> {
    parse_results(&storage::read_text(path, LARGEST_FILE)?)
        .with_context(|| path.display().to_string())
}

fn parse_results(text: &str) -> Result<Results> {
    let version = &serde_json::from_str::<Value>(text)?["version"];
    ensure!(
        *version == VERSION,
        "found results of version {version}, expected {VERSION}; a newer tokscope may read them"
    );
    let mut results: Results = serde_json::from_str(text)?;
    for row in results.rows.iter_mut().filter(|row| row.board == crate::board::LOCAL) {
        row.origin.machine.get_or_insert_with(|| results.machine.clone());
    }
    Ok(results)
}

/// A folder stands for its `results.json` or, without one, for llama-bench's files in it.
pub fn files_in(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    if path.join(store::FILE).exists() {
        return Ok(vec![path.join(store::FILE)]);
    }
    let entries = path
        .read_dir()
        .with_context(|| path.display().to_string())?
        .flatten()
        .map(|entry| entry.path());
    let is_data = |file: &PathBuf| {
        file.extension().is_some_and(|end| end == "json" || end == "jsonl" || end == "csv")
    };
    let mut files: Vec<_> = entries.filter(is_data).collect();
    ensure!(
        !files.is_empty(),
        "{}: found no {}; name a folder that `bench` wrote, or llama-bench's JSON or CSV",
        path.display(),
        store::FILE
    );
    files.sort();
    Ok(files)
}

/// `board` names the machine of llama-bench's rows.
pub fn read(path: &Path, board: Option<&str>) -> Result<Results> {
    let (text, name) = (storage::read_text(path, LARGEST_FILE)?, path.display());
    let advice = || {
        format!(
            "{name}: expected a results.json from `bench`, or the output of `llama-bench -o json` or `-o csv`"
        )
    };
    if text.trim_start().starts_with('{')
        && (text.contains("\"rows\"") || !text.contains("\"avg_ts\""))
    {
        return parse_results(&text).with_context(advice);
    }
    let tests = llama_bench::parse(&text).with_context(advice)?;
    let rows: Vec<Row> = tests.iter().filter_map(|test| test.row(board)).collect();
    if rows.len() < tests.len() {
        let count = tests.len() - rows.len();
        console::warn(format_args!(
            "{name}: {count} tests time a prompt and generation together, and are left out"
        ));
    }
    Ok(Results { command: "llama-bench".into(), rows, ..Results::new() })
}

/// A cell that was run twice keeps its later result, unless that is a failure. Different machines,
/// binaries or models that went by one name get numbers, so that no table mixes them.
pub fn join(parts: Vec<Results>) -> Results {
    let listed = |read: fn(&Results) -> &String, between| {
        distinct(parts.iter().map(read).filter(|text| !text.is_empty()).cloned()).join(between)
    };
    let mut all = Results {
        tokscope_version: listed(|part| &part.tokscope_version, ", "),
        command: listed(|part| &part.command, "; "),
        machine: listed(|part| &part.machine, "; "),
        ..Results::new()
    };
    let (mut boards, mut models) = (Names::default(), Names::default());
    for mut part in parts {
        let mut renamed = Vec::new();
        for mut row in part.rows {
            let Row { board, model, quant, origin, .. } = &mut row;
            let unique = boards.unique(
                board,
                "",
                origin.binary_hash.as_ref().map(|hash| format!("{hash} {:?}", origin.machine)),
            );
            renamed.push((std::mem::replace(board, unique.clone()), unique));
            *model = models.unique(model, quant, origin.model_hash.clone());
            match all.rows.iter_mut().find(|other| is_same_cell(other, &row)) {
                Some(other) if row.is_ok() || !other.is_ok() => *other = row,
                Some(_) => {}
                None => all.rows.push(row),
            }
        }
        for mut found in part.ceilings.drain(..) {
            found.board = renamed
                .iter()
                .find(|(old, _)| *old == found.board)
                .map_or(found.board.clone(), |(_, new)| new.clone());
            all.ceilings
                .retain(|other| (&other.board, other.threads) != (&found.board, found.threads));
            all.ceilings.push(found);
        }
    }
    all
}

fn is_same_cell(a: &Row, b: &Row) -> bool {
    match a.origin.cell_id.as_ref().zip(b.origin.cell_id.as_ref()) {
        Some((first, second)) => (first, &a.engine, &a.board) == (second, &b.engine, &b.board),
        None => serde_json::to_string(a).ok() == serde_json::to_string(b).ok(),
    }
}

/// Each name with its qualifier and the thing that it stood for.
#[derive(Default)]
struct Names(Vec<[String; 3]>);

impl Names {
    fn unique(&mut self, name: &str, qualifier: &str, thing: Option<String>) -> String {
        let Some(thing) = thing else { return name.into() };
        let entry = [name.into(), qualifier.into(), thing];
        if !self.0.contains(&entry) {
            self.0.push(entry.clone());
        }
        match self
            .0
            .iter()
            .filter(|other| other[..2] == entry[..2])
            .position(|other| *other == entry)
        {
            Some(index @ 1..) => format!("{name} ({})", index + 1),
            _ => name.into(),
        }
    }
}
