//! The fast path against exact arithmetic on its own rounded inputs. The reference plays no part.

use anyhow::{Result, bail};
use tokscope_engine::{Engine, Hook};

use super::causes::{self, Suspect};
use super::finding::{Findings, non_finite_hooks};
use super::non_finite;
use super::oracle::rounding::Rounding;
use super::oracle::tolerance::Tolerance;
use super::oracle::{Site, Values};
use crate::trace::record::{DEFAULT_CHUNK, precision_of, replay, steps};
use crate::trace::{Sequence, Trace, TraceWriter};
use crate::verdict::score::NOT_FINITE;
use crate::verdict::{Check, Failure};

pub fn record(engine: &mut Engine, sequence: &Sequence, chunk: usize) -> Result<Trace> {
    let (config, mut writer) =
        (engine.model().config().clone(), TraceWriter::scratch(sequence, precision_of(engine))?);
    replay(engine, sequence, &steps(sequence.len(), chunk, 0), |hook, _, rows| {
        writer.append(hook, config.width(hook.point()), rows)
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
    if let Some(hook) = non_finite_hooks(&prefill).first() {
        let cause = non_finite::in_weights(&model, [*hook]).map(|cause| format!("; {cause}"));
        bail!("failed the numerical check: {hook} is not finite{}", cause.unwrap_or_default());
    }
    let kind = |hook: &Hook| (hook.point(), model.weight(*hook).map(|weights| weights.dtype()));
    let chosen =
        |hook: Hook| prefill.hooks().find(|first| kind(first) == kind(&hook)) == Some(hook);
    match judge(engine, &prefill, chosen)?.failures.into_values().next() {
        Some(failure) => bail!("failed the numerical check: {failure}"),
        None => Ok(()),
    }
}

/// Judges `prefill`, which [`record`] made in chunks, at the hooks that are `chosen`, and then the
/// same tokens in decode.
pub fn judge(
    engine: &mut Engine,
    prefill: &Trace,
    chosen: impl FnMut(Hook) -> bool,
) -> Result<Findings> {
    let mut findings = judge_run(engine, prefill, "the kernel", chosen);
    // Decode is meant to give the same bits, and then there is nothing more to judge.
    let mut same_bits = true;
    replay(engine, &prefill.sequence, &steps(prefill.sequence.len(), 1, 0), |hook, token, row| {
        same_bits &= bytemuck::cast_slice::<f32, u32>(&prefill.hooks[&hook].row(token))
            == bytemuck::cast_slice::<f32, u32>(row);
        Ok(())
    })?;
    if !same_bits {
        let decode = record(engine, &prefill.sequence, 1)?;
        let mut in_decode = judge_run(engine, &decode, "the kernel, in decode,", |_| true);
        in_decode.failures.retain(|hook, _| !findings.failures.contains_key(hook));
        in_decode.scores.retain(|hook, _| in_decode.failures.contains_key(hook));
        for failure in in_decode.failures.values_mut() {
            failure.detail = format!("only in decode; {}", failure.detail);
        }
        findings.failures.append(&mut in_decode.failures);
        findings.scores.append(&mut in_decode.scores);
    }
    Ok(findings)
}

fn judge_run(
    engine: &Engine,
    run: &Trace,
    name: &str,
    mut chosen: impl FnMut(Hook) -> bool,
) -> Findings {
    let (mut findings, broken, tolerance) =
        (Findings::default(), non_finite_hooks(run), Tolerance::f32());
    for (&hook, output) in run.hooks.iter().filter(|(hook, _)| chosen(**hook)) {
        let site = declared_site(engine, hook, run);
        if site.inputs.iter().any(|input| broken.contains(input)) {
            continue;
        }
        let score = site.score(|tokens| site.judge(tolerance, tokens, output));
        if let Some(failure) = score.failure(&hook.to_string()) {
            let mut failure = Failure { check: Some(Check::Kernel), ..failure };
            if findings.wants_causes() {
                causes::explain(
                    &Suspect { name, sites: &[site], output, tolerance },
                    &score,
                    &mut failure,
                );
            }
            if score.largest_error() == NOT_FINITE {
                failure.cause = non_finite::in_weights(engine.model(), [hook]).or(failure.cause);
            }
            findings.failures.insert(hook, failure);
        }
        findings.scores.insert(hook, score);
    }
    findings
}

/// The operation, rounding just what the engine says that it rounds.
fn declared_site<'a>(engine: &'a Engine, hook: Hook, run: &'a Trace) -> Site<'a> {
    use tokscope_engine::Rounding::{Cache, Int8Input};
    let site = Site::new(engine.model(), hook, Values { trace: run, fallback: run });
    match engine.rounding(hook) {
        Int8Input => site.with_products(|it| it.rounding = Rounding::GROUPS_OF_32),
        Cache(kv_type) => site.with_cache(kv_type),
        _ => site,
    }
}
