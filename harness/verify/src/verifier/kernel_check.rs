//! The fast path against exact arithmetic on its own rounded inputs. The reference plays no part.

use anyhow::{Result, bail};
use itertools::Itertools;
use tokscope_engine::{Engine, Node, Tensor};
use tokscope_trace::{Sequence, Trace, TraceWriter};

use super::causes::{self, Suspect};
use super::finding::{Findings, non_finite_hooks};
use super::fusion::{self, has_same_bits};
use super::oracle::rounding::Rounding;
use super::oracle::tolerance::Tolerance;
use super::oracle::{Site, Values};
use super::span::recorded;
use super::stand_ins;
use super::{long_step, non_finite};
use crate::record::{DEFAULT_CHUNK, precision_of, replay, steps};
use crate::verdict::score::NOT_FINITE;
use crate::verdict::{Check, Failure};

pub fn record(engine: &mut Engine, sequence: &Sequence, chunk: usize) -> Result<Trace> {
    let mut writer = TraceWriter::scratch(sequence, precision_of(engine))?;
    replay(engine, sequence, &steps(sequence.len(), chunk, 0), |node, _, rows| {
        writer.append_named(&node.name, node.width, rows)
    })?;
    writer.into_trace("the fast path")
}

/// A few tokens, at one hook for each operation and type of weights. A failure is an error.
pub fn spot_check(engine: &mut Engine) -> Result<()> {
    // Enough for a whole tile of every kernel, and a rest.
    const TOKENS: u32 = 7;
    let model = engine.model().clone();
    let tokens = (1..=TOKENS).map(|index| 97 * index % model.config().vocab_size as u32);
    let prefill = record(engine, &Sequence::new(tokens.collect()), DEFAULT_CHUNK)?;
    let graph = model.graph();
    if let Some(node) = non_finite_hooks(graph, &prefill).first().map(|&id| &graph[id]) {
        let cause = non_finite::in_weights([node]).map(|cause| format!("; {cause}"));
        bail!("failed the numerical check: {node} is not finite{}", cause.unwrap_or_default());
    }
    let kinds = graph
        .nodes()
        .iter()
        .unique_by(|node| (node.role(), node.weights.first().map(Tensor::dtype)));
    let chosen: Vec<_> = kinds.map(|node| node.id).collect();
    match judge(engine, &prefill, |node| chosen.contains(&node.id))?.failures.into_values().next() {
        Some(failure) => bail!("failed the numerical check: {failure}"),
        None => Ok(()),
    }
}

/// Judges `prefill`, which [`record`] made in chunks, at the hooks that are `chosen`, and then the
/// same tokens in decode.
pub fn judge(
    engine: &mut Engine,
    prefill: &Trace,
    chosen: impl FnMut(&Node) -> bool,
) -> Result<Findings> {
    let mut findings = judge_run(engine, prefill, Some("the kernel"), chosen);
    let len = prefill.sequence.len();
    judge_in_steps_of(1, len, "in decode", engine, prefill, &mut findings)?;
    if engine.adapter().is_some() {
        // A GPU has a third matmul for these, which takes four tokens at a time.
        judge_in_steps_of(
            7,
            len.min(14),
            "in steps of a few tokens",
            engine,
            prefill,
            &mut findings,
        )?;
        // Taps change the bits of ranks that disagree.
        if findings.failures.is_empty() && !engine.has_disagreed() {
            findings.failures.extend(fusion::check(engine, prefill)?);
        }
        if findings.failures.is_empty() {
            judge_long_step(engine, &mut findings)?;
        }
    }
    Ok(findings)
}

fn judge_long_step(engine: &mut Engine, findings: &mut Findings) -> Result<()> {
    let chosen = long_step::representatives(engine);
    let (model, is_chosen) = (engine.model().clone(), |node: &Node| chosen.contains(&node.id));
    let Some(run) = long_step::record(engine, long_step::around(model.graph(), &chosen))? else {
        findings.unchecked = Some(
            "the GPU's kernels were not checked in a long step, for want of memory or of context"
                .into(),
        );
        return Ok(());
    };
    let when = format!("in a batch of two, with {} tokens of the check's own", run.sequence.len());
    let mut found = judge_run(engine, &run, None, is_chosen);
    // The search for a cause may read any hook.
    if !found.failures.is_empty()
        && let Some(whole) = long_step::record(engine, model.graph().nodes())?
    {
        found.failures.extend(judge_run(engine, &whole, Some("the kernel"), is_chosen).failures);
    }
    // The report's tables and maps are of the trace's tokens.
    found.scores.clear();
    for failure in found.failures.values_mut() {
        failure.map = None;
        failure.cause.iter_mut().for_each(|cause| *cause += &format!(" ({when})"));
    }
    findings.add_failures(found, &when);
    Ok(())
}

/// Smaller steps are meant to give the same bits. If the first `len` tokens do, there is nothing
/// more to judge.
fn judge_in_steps_of(
    chunk: usize,
    len: usize,
    when: &str,
    engine: &mut Engine,
    prefill: &Trace,
    findings: &mut Findings,
) -> Result<()> {
    let mut differing = None;
    replay(engine, &prefill.sequence, &steps(len, chunk, 0), |node, first, rows| {
        if !has_same_bits(prefill, node, first, rows) {
            differing.get_or_insert_with(|| node.name.clone());
        }
        Ok(())
    })?;
    let Some(differing) = differing else { return Ok(()) };
    let run = record(engine, &prefill.sequence, chunk)?;
    let found = judge_run(engine, &run, Some(&format!("the kernel, {when},")), |_| true);
    if found.failures.is_empty() && findings.failures.is_empty() {
        findings.notes.push(format!(
            "{differing} has other bits {when} than in prefill, though both are within their \
             limits; so a request's tokens may depend on the others in its batch"
        ));
    }
    findings.add_failures(found, when);
    Ok(())
}

/// With a `name` for the suspect, it also looks for causes.
pub fn judge_run(
    engine: &Engine,
    run: &Trace,
    name: Option<&str>,
    mut chosen: impl FnMut(&Node) -> bool,
) -> Findings {
    let graph = engine.model().graph();
    let broken = non_finite_hooks(graph, run);
    let tolerance = Tolerance::f32();
    let mut findings = Findings::default();
    for (node, output) in recorded(graph, run).filter(|(node, _)| chosen(node)) {
        if node.inputs.iter().any(|input| broken.contains(input)) {
            continue;
        }
        let multiplied = stand_ins::as_multiplied(engine, node);
        findings.failures.extend(stand_ins::check(node, &multiplied).map(|it| (node.id, it)));
        let site = declared_site(engine, &multiplied, run);
        let score = site.score(|tokens| site.judge(tolerance, tokens, output));
        if let Some(failure) = score.failure(&node.name) {
            let mut failure = Failure { check: Some(Check::Kernel), ..failure };
            if let Some(name) = name.filter(|_| findings.wants_causes()) {
                causes::explain(
                    &Suspect { name, sites: &[site], output, tolerance },
                    &score,
                    findings.search_at(node, graph),
                    &mut failure,
                );
            }
            if score.largest_error() == NOT_FINITE {
                failure.cause = non_finite::in_weights([node]).or(failure.cause);
            }
            findings.failures.insert(node.id, failure);
        }
        findings.scores.insert(node.id, score);
    }
    findings
}

/// The operation, rounding just what the engine says that it rounds.
pub fn declared_site<'a>(engine: &'a Engine, node: &'a Node, run: &'a Trace) -> Site<'a> {
    use tokscope_engine::Rounding::{Cache, Int8Input, Int16, Int16Cache};
    let site = Site::new(engine.model(), node, Values { trace: run, fallback: run }.into());
    match engine.rounding_at(node) {
        Int8Input => site.with_matmuls(|it| it.rounding = Rounding::GROUPS_OF_32),
        Int16 => site.with_matmuls(|it| it.rounding = Rounding::Int16),
        Cache(kv_type) => site.with_cache(kv_type),
        Int16Cache(kv_type) => site.with_int16_cache(kv_type),
        _ => site,
    }
}
