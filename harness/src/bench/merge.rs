//! Reads stored results, ours or llama-bench's, and joins them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::Value;
use tokscope_engine::internal::Bytes;

use super::results::{OURS, Results, Row, VERSION};
use super::{imports, llama_bench};
use crate::console;
use crate::outputs::folder::RESULTS_FILE;

const LARGEST_FILE: usize = 1 << 30;

pub fn read_results(path: &Path) -> Result<Results> {
    parse_results(&map(path)?).with_context(|| path.display().to_string())
}

fn map(path: &Path) -> Result<Bytes> {
    let bytes = Bytes::map(path)?;
    let [size, most] = [bytes.len(), LARGEST_FILE].map(console::size);
    ensure!(
        bytes.len() <= LARGEST_FILE,
        "{}: found {size}, expected at most {most}; is it the right file?",
        path.display()
    );
    Ok(bytes)
}

fn parse_results(bytes: &[u8]) -> Result<Results> {
    #[derive(Deserialize)]
    struct Versioned {
        #[serde(default)]
        version: Value,
    }
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let parsed = serde_json::from_slice::<Results>(bytes);
    let version = match &parsed {
        Ok(results) => results.version.into(),
        Err(_) => serde_json::from_slice::<Versioned>(bytes)?.version,
    };
    ensure!(
        version == VERSION,
        "found results of version {version}, expected {VERSION}; a newer tokscope may read them"
    );
    let mut results = parsed?;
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
    if path.join(RESULTS_FILE).exists() {
        return Ok(vec![path.join(RESULTS_FILE)]);
    }
    let entries = path
        .read_dir()
        .with_context(|| path.display().to_string())?
        .flatten()
        .map(|entry| entry.path());
    let is_data = |file: &PathBuf| {
        file.extension()
            .is_some_and(|end| ["json", "jsonl", "csv", "tsv"].iter().any(|it| end == *it))
    };
    let mut files: Vec<_> = entries.filter(is_data).collect();
    ensure!(
        !files.is_empty(),
        "{}: found no {}; name a folder that `bench` wrote, or llama-bench's JSON or CSV",
        path.display(),
        RESULTS_FILE
    );
    files.sort();
    Ok(files)
}

/// `board` names the machine of llama-bench's rows.
pub fn read(path: &Path, board: Option<&str>) -> Result<Results> {
    let bytes = map(path)?;
    let name = path.display();
    let advice = || {
        format!(
            "{name}: expected a results.json from `bench`, or the output of `llama-bench -o json` or `-o csv`"
        )
    };
    if is_ours(&bytes) {
        return parse_results(&bytes).with_context(advice);
    }
    // It follows a byte-order mark: PowerShell's `>` and Excel's "Unicode text" write UTF-16.
    let (text, encoding, has_bad_bytes) = encoding_rs::UTF_8.decode(&bytes);
    let output = llama_bench::parse(&text).with_context(advice)?;
    let bad_bytes = format!(
        "some bytes are not {}, and show as \u{fffd}; save the file as UTF-8",
        encoding.name()
    );
    for warning in output.warnings(&text).into_iter().chain(has_bad_bytes.then_some(bad_bytes)) {
        console::warn(format_args!("{name}: {warning}"));
    }
    drop(text);
    drop(bytes);
    let tests = output.tests;
    let rows: Vec<Row> = tests.iter().filter_map(|test| test.row(board)).collect();
    if rows.len() < tests.len() {
        let count = tests.len() - rows.len();
        console::warn(format_args!(
            "{name}: {count} tests time a prompt and generation together, and are left out"
        ));
    }
    Ok(Results { command: "llama-bench".into(), rows, ..Results::new() })
}

/// A JSON object, unless it starts as a line of llama-bench's does.
fn is_ours(bytes: &[u8]) -> bool {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(1 << 16)]);
    let has = |keys: &[&str]| keys.iter().any(|key| start.contains(&format!("\"{key}\"")));
    start.trim_start_matches('\u{feff}').trim_start().starts_with('{')
        && (has(&["rows"]) || !has(&["avg_ts", "build_commit"]))
}

/// A cell that one binary ran twice keeps its later result, unless that is a failure. Different
/// machines or models that went by one name get numbers, so that no table mixes them.
pub fn join(parts: Vec<Results>) -> Results {
    let listed = |read: fn(&Results) -> &String, between| {
        parts.iter().map(read).filter(|text| !text.is_empty()).cloned().unique().join(between)
    };
    let mut all = Results {
        tokscope_version: listed(|part| &part.tokscope_version, ", "),
        command: listed(|part| &part.command, "; "),
        machine: listed(|part| &part.machine, "; "),
        ..Results::new()
    };
    let mut boards = Names(HashMap::new());
    let mut models = Names(HashMap::new());
    let mut ceilings = IndexMap::new();
    let mut gpus = IndexMap::new();
    let originals = originals(&parts);
    for mut part in parts {
        let mut renamed = HashMap::new();
        for Row { board, model, quant, origin, .. } in &mut part.rows {
            // Another engine describes the same machine in other words.
            let machine = origin.binary_hash.as_ref().and(origin.machine.clone());
            let unique = boards.unique(board, "", machine);
            renamed.entry(std::mem::replace(board, unique.clone())).or_insert(unique);
            let hash = origin.model_hash.as_ref().map(|it| originals.get(it).unwrap_or(it).clone());
            *model = models.unique(model, quant, hash);
        }
        match all.rows.is_empty() {
            true => all.rows = part.rows,
            false => all.rows.append(&mut part.rows),
        }
        for mut found in part.gpu_ceilings {
            found.board = renamed.get(&found.board).cloned().unwrap_or(found.board);
            gpus.insert((found.board.clone(), found.ceilings.adapter.device), found);
        }
        for mut found in part.ceilings {
            found.board = renamed.get(&found.board).cloned().unwrap_or(found.board);
            ceilings.insert((found.board.clone(), found.threads), found);
        }
    }
    all.ceilings = ceilings.into_values().collect();
    all.gpu_ceilings = gpus.into_values().collect();
    share_divergences(&mut all.rows);
    imports::line_up(&mut all.rows);
    drop_repeats(&mut all.rows);
    imports::compare(&mut all.rows);
    all
}

/// For each file that a sweep quantized itself, the hash of its original. It stays the same model
/// when a later commit quantizes it differently.
fn originals(parts: &[Results]) -> HashMap<String, String> {
    let rows = parts.iter().flat_map(|part| &part.rows);
    let own = rows.filter(|row| row.origin.base.as_ref() == Some(&row.model));
    own.filter_map(|row| row.origin.model_hash.clone().zip(row.origin.base_hash.clone())).collect()
}

/// What one sweep measured holds for the same binary and model in a sweep with `--no-kl`.
fn share_divergences(rows: &mut [Row]) {
    let key = |Row { origin, kernels, exact, variant, .. }: &Row| {
        let hashes = origin.binary_hash.as_ref().zip(origin.model_hash.as_ref())?;
        Some(fingerprint(&(hashes, kernels, exact, variant.label(*exact))))
    };
    let known = |row: &Row| Some((row.origin.kl_mean?, row.origin.kl_mean_error));
    let found: HashMap<_, _> =
        rows.iter().filter_map(|row| known(row).and_then(|it| Some((key(row)?, it)))).collect();
    for row in rows.iter_mut().filter(|row| row.engine == OURS && row.origin.kl_mean.is_none()) {
        if let Some(&(mean, error)) = key(row).and_then(|key| found.get(&key)) {
            (row.origin.kl_mean, row.origin.kl_mean_error) = (Some(mean), error);
        }
    }
}

/// In place: a second list would double the memory.
fn drop_repeats(rows: &mut Vec<Row>) {
    let cells = rows.par_iter().map(|row| match &row.origin.cell_id {
        Some(id) => {
            fingerprint(&(id, &row.engine, &row.board, &row.origin.commit, &row.origin.binary_hash))
        }
        None => fingerprint(row),
    });
    let mut places = HashMap::<u128, usize>::new();
    for (index, cell) in cells.collect::<Vec<_>>().into_iter().enumerate() {
        let row = &rows[index];
        let kept = places.len();
        match places.entry(cell) {
            Entry::Vacant(place) => rows.swap(*place.insert(kept), index),
            Entry::Occupied(place) if replaces(row, &rows[*place.get()]) => {
                rows.swap(*place.get(), index)
            }
            Entry::Occupied(_) => {}
        }
    }
    rows.truncate(places.len());
}

/// `row` was given after `other`, which decides if either lacks a time.
fn replaces(row: &Row, other: &Row) -> bool {
    let is_older = row.origin.time().zip(other.origin.time()).is_some_and(|(a, b)| a < b);
    if row.is_ok() == other.is_ok() { !is_older } else { row.is_ok() }
}

/// The same for values that are stored alike.
pub fn fingerprint(value: &impl serde::Serialize) -> u128 {
    xxhash_rust::xxh3::xxh3_128(&serde_json::to_vec(value).unwrap_or_default())
}

/// For each name with its qualifier, the things that it stood for.
struct Names<T>(HashMap<[String; 2], IndexSet<T>>);

impl<T: Eq + std::hash::Hash> Names<T> {
    fn unique(&mut self, name: &str, qualifier: &str, thing: Option<T>) -> String {
        let Some(thing) = thing else { return name.into() };
        match self.0.entry([name.into(), qualifier.into()]).or_default().insert_full(thing) {
            (0, _) => name.into(),
            (index, _) => format!("{name} ({})", index + 1),
        }
    }
}
