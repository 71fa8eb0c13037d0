//! A dump's token ids and precision, when no name map gives them.

use anyhow::{Result, anyhow};
use half::{bf16, f16};
use itertools::Itertools;
use tokscope_trace::dump::Dump;
use tokscope_trace::names::Rule;
use tokscope_trace::needs::Setting;
use tokscope_trace::{Precision, Sequence, Trace};

/// Values of each array that show whether it was rounded.
const SAMPLE: usize = 256;
/// Masks, zeros and NaN have fewer different values than this, and fit any type.
const TELLING: usize = 8;

/// An empty trace with the dump's tokens and positions. `given` is for a dump that has no ids.
pub fn sequence_of(dump: &Dump, given: impl FnOnce() -> Result<Option<Vec<u32>>>) -> Result<Trace> {
    let name = &dump.name;
    let named = |found: Option<&str>| found.map(|it| dump.ids(it)).transpose();
    let tokens = match named(dump.tokens_name())? {
        Some(tokens) => Some(tokens),
        None => given()?.or_else(|| only_ids(dump).map(|(_, ids)| ids)),
    };
    let mut sequence = Sequence::new(tokens.filter(|it| !it.is_empty()).ok_or_else(|| {
        Setting::Tokens
            .needed(format!("{name}: found no token ids; save them as `tokens`, or give them"))
    })?);
    if let Some(positions) = named(dump.positions_name())? {
        sequence.set_positions(&positions).map_err(|problem| anyhow!("{name}: {problem}"))?;
    }
    Ok(Trace::new(name, sequence, [], dump.metadata().clone()))
}

/// The one list of integers that is no mask and no count.
fn only_ids(dump: &Dump) -> Option<(&str, Vec<u32>)> {
    let lists = dump.names().filter_map(|name| Some((name, dump.array(name)?.integers().ok()?)));
    let is_ids = |(_, ids): &(&str, Vec<u32>)| {
        ids.iter().any(|&id| id > 1) && !ids.iter().tuple_windows().all(|(a, b)| *b == a + 1)
    };
    lists.filter(is_ids).unique_by(|(_, ids)| ids.clone()).exactly_one().ok()
}

/// For a name map, if the dump has its ids or positions under other names than ours.
pub fn rules(dump: &Dump) -> impl Iterator<Item = Rule> {
    let tokens = dump.tokens_name().or_else(|| Some(only_ids(dump)?.0));
    let found = [(tokens, "tokens"), (dump.positions_name(), "positions")].into_iter();
    found.filter_map(|(theirs, ours)| {
        let theirs = theirs.filter(|it| *it != ours)?.into();
        Some(Rule { theirs, ours: ours.into(), view: Default::default() })
    })
}

/// The type that most of the arrays have.
pub fn usual_storage(dump: &Dump, names: &[&str]) -> Precision {
    let types = names.iter().filter_map(|name| dump.precision(name)).collect_vec();
    let count = |wanted: &&Precision| types.iter().filter(|it| it == wanted).count();
    let known = [Precision::F64, Precision::F32, Precision::F16, Precision::BF16];
    known.iter().filter(|it| count(it) > 0).max_by_key(count).copied().unwrap_or(Precision::F32)
}

/// As declared, or as the values show, which a note then says.
pub fn precision_of(
    dump: &Dump,
    names: &[&str],
    inputs: &Trace,
    declared: Option<Precision>,
) -> Result<(Precision, Option<String>)> {
    if let Some(precision) = declared {
        return Ok((precision, None));
    }
    if inputs.metadata().contains_key("precision") {
        return Ok((inputs.precision()?, None));
    }
    let samples = names.iter().filter_map(|name| {
        let (array, count) =
            dump.array(name).and_then(|it| Some((it.flat()?, it.float_count()?)))?;
        let spread = (0..count).step_by(count.div_ceil(SAMPLE).max(1));
        Some(spread.map(|index| array.at(index)).filter(|it| it.is_finite()).collect_vec())
    });
    let is_telling =
        |values: &Vec<f32>| values.iter().unique_by(|it| it.to_bits()).count() >= TELLING;
    let samples = samples.filter(is_telling).collect_vec();
    // Norms and logits are often kept in f32, and an embedding is as coarse as its weights.
    let mostly_fit = |round: fn(f32) -> f32| {
        let fitting = samples.iter().filter(|values| values.iter().all(|&it| round(it) == it));
        samples.len() > 2 && 2 * fitting.count() > samples.len()
    };
    let storage = usual_storage(dump, names);
    let shown = if mostly_fit(|it| bf16::from_f32(it).to_f32()) {
        Precision::BF16
    } else if mostly_fit(|it| f16::from_f32(it).to_f32()) {
        Precision::F16
    } else {
        storage
    };
    let note = format!("most arrays hold only {shown} values, so that is taken for the precision");
    Ok(if shown.unit() > storage.unit() { (shown, Some(note)) } else { (storage, None) })
}
