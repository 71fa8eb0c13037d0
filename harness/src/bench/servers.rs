//! Sweeps the load on servers that are already running.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::Sweep;
use super::api::Api;
use super::figures::Figures;
use super::load::Loader;
use super::results::{OURS, Origin, PEER, Phase, Results, Row};
use super::store::Store;
use crate::{console, serve};

/// One model on one server.
struct Served {
    loader: Loader,
    /// All but the load.
    row: Row,
}

/// Without `names`, each server's first model is used.
pub fn run(sweep: &Sweep, urls: &[String], names: &[String], folder: &Path) -> Result<Results> {
    let (store, mut all) = (Store::open(folder)?, Vec::new());
    let key = std::env::var(serve::KEY_VARIABLE).ok().filter(|key| !key.is_empty());
    for url in urls {
        let api = Api::new(url, key.clone(), sweep.method.time_limit())?;
        all.extend(contact(&api, names).with_context(|| url.clone())?);
    }
    let id = |index: usize| {
        let (Row { board, model, quant, .. }, load) =
            (&all[index / sweep.loads.len()].row, sweep.loads[index % sweep.loads.len()]);
        let text = format!("{board} {model} {quant} {load:?} {index}");
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()))
    };
    let ids: Vec<_> = (0..all.len() * sweep.loads.len()).map(id).collect();
    // What a URL serves may have changed, so no earlier row is kept.
    store.resume(ids.iter().map(|id| (id.clone(), &sweep.targets[0].board)), true)?;
    for (Served { loader, row }, ids_of_model) in all.iter_mut().zip(ids.chunks(sweep.loads.len()))
    {
        for (&load, id) in sweep.loads.iter().zip(ids_of_model) {
            let row = Row {
                concurrency: Some(load.concurrency),
                tokens: load.tokens,
                depth: load.prompt_tokens,
                origin: Origin { cell_id: Some(id.clone()), ..Origin::default() },
                ..row.clone()
            };
            let row = row.with_outcome(loader.measure(load, sweep.method, false));
            let done = store.put(id, std::slice::from_ref(&row))?;
            console::note(row.progress(done, ids.len()));
        }
    }
    store.finish()
}

fn contact(api: &Api, names: &[String]) -> Result<Vec<Served>> {
    let listed = if names.is_empty() { api.models()? } else { api.models().unwrap_or_default() };
    let first = listed.first().unwrap_or(&Value::Null);
    let names = match (names, first["id"].as_str()) {
        ([], id) => &[id.context("the server lists no model; name one with -m")?.to_owned()],
        _ => names,
    };
    let engine = match first["owned_by"].as_str() {
        Some(OURS) => OURS,
        Some("llamacpp") => PEER,
        _ => "other",
    };
    let served = |name: &String| {
        let mut loader = Loader::new(api.clone(), name, None);
        loader.adapt()?;
        let (model, quant) = name.rsplit_once(':').filter(|_| engine == OURS).unwrap_or((name, ""));
        let row = Row {
            engine: engine.into(),
            board: loader.api.name(),
            model: model.into(),
            quant: quant.into(),
            kernels: String::new(),
            exact: false,
            variant: Default::default(),
            threads: 0,
            phase: Phase::Decode,
            tokens: 0,
            depth: 0,
            concurrency: None,
            status: String::new(),
            figures: Figures::default(),
            origin: Origin::default(),
        };
        Ok(Served { loader, row })
    };
    names.iter().map(served).collect()
}
