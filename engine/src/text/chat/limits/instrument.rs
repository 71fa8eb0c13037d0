//! Puts checks into a compiled template, as calls of a filter that no template can spell.

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::{Object, ValueKind};
use minijinja::{Error, State, Value};

use super::budget::Budget;
use super::{growth, over_limit};

pub(super) const CHECK: &str = "<check>";
/// These filters and tests take the same time whatever they are given, and build nothing.
const SHALLOW_FILTERS: [&str; 6] = ["length", "count", "default", "d", "first", "last"];
const SHALLOW_TESTS: [&str; 9] =
    ["defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "true", "false"];

#[derive(Debug)]
enum Check {
    /// Checks the operands of this operator or filter, which may read all that is in them.
    Operands(String),
    Method(String),
    Function(String),
    /// Checks the operands of an instruction that scans a string, and does not look into a list.
    Scanned,
    /// Checks a namespace's new attribute, then the namespace.
    Assigned,
    Written,
    /// Checks a result that is no deeper than its operands.
    Joined,
    /// Checks any other result.
    Built,
}

impl Object for Check {}

/// A check, and how many values it takes from the stack. With `None`, the number is on top.
type Placed = Option<(Check, Option<usize>)>;

/// The check before an instruction, and that of its result.
fn checks_of(instruction: &Instruction<'_>) -> (Placed, Option<Check>) {
    use Instruction::*;
    let operands = |name: &str, count| Some((Check::Operands(name.into()), count));
    let call = |check, count: &Option<u16>| Some((check, count.map(usize::from)));
    match instruction {
        ApplyFilter(name, ..) if SHALLOW_FILTERS.contains(name) => (None, None),
        PerformTest(name, ..) if SHALLOW_TESTS.contains(name) => (None, None),
        ApplyFilter(name, count, _) => (operands(name, count.map(usize::from)), Some(Check::Built)),
        PerformTest(_, count, _) => (operands("is", count.map(usize::from)), None),
        CallMethod(name, count) => (call(Check::Method((*name).into()), count), Some(Check::Built)),
        CallFunction(name, count) => {
            (call(Check::Function((*name).into()), count), Some(Check::Built))
        }
        CallObject(count) => (operands("()", count.map(usize::from)), Some(Check::Built)),
        Eq | Ne | Gt | Gte | Lt | Lte | In | CompareAndPreserve(_) => {
            (operands("==", Some(2)), None)
        }
        Mul => (operands("*", Some(2)), Some(Check::Joined)),
        StringConcat => (operands("~", Some(2)), Some(Check::Joined)),
        Add | EndCapture => (None, Some(Check::Joined)),
        Slice => (Some((Check::Scanned, Some(4))), Some(Check::Joined)),
        GetItem => (Some((Check::Scanned, Some(2))), None),
        PushLoop(_) => (Some((Check::Scanned, Some(1))), None),
        BuildList(_) | BuildTuple(_) => (None, Some(Check::Built)),
        BuildMap(pairs) => (operands("{}", Some(2 * pairs)), Some(Check::Built)),
        UnpackList(_) => (operands("*()", Some(1)), None),
        UnpackLists(count) | MergeKwargs(count) => (operands("*()", Some(*count)), None),
        PushAutoEscape | Include(_) | LoadBlocks => (operands("tag", Some(1)), None),
        SetAttr(_) => (Some((Check::Assigned, Some(2))), None),
        Emit => (Some((Check::Written, Some(1))), None),
        _ => (None, None),
    }
}

/// Moves the values into a list, has it checked, and moves them back.
fn call_of<'a>((check, count): (Check, Option<usize>)) -> impl Iterator<Item = Instruction<'a>> {
    let call = [
        Instruction::BuildList(count),
        Instruction::LoadConst(Value::from_object(check)),
        Instruction::ApplyFilter(CHECK, Some(2), !0),
        Instruction::UnpackLists(1),
    ];
    call.into_iter().chain(count.map(|_| Instruction::DiscardTop))
}

fn expanded<'a>(instruction: &Instruction<'a>) -> Vec<Instruction<'a>> {
    if let Instruction::EmitRaw(text) = instruction {
        let check = call_of((Check::Written, Some(1)));
        let load = [Instruction::LoadConst(Value::from(*text))].into_iter();
        return load.chain(check).chain([Instruction::DiscardTop, instruction.clone()]).collect();
    }
    let (before, after) = checks_of(instruction);
    let after = after.into_iter().flat_map(|check| call_of((check, Some(1))));
    before.into_iter().flat_map(call_of).chain([instruction.clone()]).chain(after).collect()
}

pub(super) fn with_checks<'a>(plain: &Instructions<'a>) -> Instructions<'a> {
    use Instruction::*;
    let mut checked = Instructions::new(plain.name(), plain.source());
    let mut starts = vec![0];
    for (at, instruction) in (0..).map_while(|at| Some((at, plain.get(at)?))) {
        let line = plain.get_line(at).unwrap_or(0) as u16;
        let added = expanded(instruction).into_iter().map(|it| checked.add_with_line(it, line));
        starts.extend(added.max().map(|last| last + 1));
    }
    for at in 0..starts[starts.len() - 1] {
        if let Some(
            Jump(target)
            | JumpIfFalse(target)
            | JumpIfFalseOrPop(target)
            | JumpIfTrueOrPop(target)
            | Iterate(target)
            | BuildMacro(_, target, _),
        ) = checked.get_mut(at)
        {
            *target = starts[*target as usize];
        }
    }
    checked
}

/// Returns the values to put back on the stack.
pub(super) fn run_check(
    budget: &mut Budget,
    state: &State<'_, '_>,
    list: &Value,
    check: &Value,
) -> Result<Value, Error> {
    let (Some(values), Some(check)) =
        (list.downcast_object_ref::<Vec<Value>>(), check.downcast_object_ref::<Check>())
    else {
        return Err(over_limit(format!("filter {CHECK} is unknown")));
    };
    match (check, &values[..]) {
        (Check::Joined | Check::Built, [result]) => {
            let kept = budget.keep(state, result, matches!(check, Check::Built))?;
            return Ok(Value::from(vec![kept]));
        }
        (Check::Written, [value]) => budget.write(state, value)?,
        (Check::Assigned, [value, _]) => budget.store(state, value)?,
        (Check::Method(name), [_, arguments @ ..]) if name == "changed" => {
            arguments.iter().try_for_each(|value| budget.store(state, value))?
        }
        (Check::Method(name), [_]) if name == "cycle" => {
            return Err(over_limit("cycle needs an argument"));
        }
        (Check::Method(name), [separator, items]) if name == "join" => {
            growth::check(budget, state, name, &[items.clone(), separator.clone()])?
        }
        // A macro's own instructions are checked.
        (Check::Function(name), _)
            if state.lookup(name).is_some_and(|it| it.kind() == ValueKind::Map) => {}
        (Check::Function(_), _) => growth::check(budget, state, "()", values)?,
        (Check::Operands(name) | Check::Method(name), _) => {
            growth::check(budget, state, name, values)?
        }
        (Check::Scanned, [value, keys @ ..]) => {
            budget.scan(state, value.as_str().map_or(0, str::len))?;
            keys.iter().try_for_each(|key| budget.read(state, key).map(drop))?
        }
        _ => {}
    }
    Ok(list.clone())
}
