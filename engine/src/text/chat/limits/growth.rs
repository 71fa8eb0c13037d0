//! Foresees the operations whose result, or work, can be many times their operands.

use minijinja::{Error, State, Value};

use super::budget::{Budget, ITEM_BYTES};
use super::over_limit;

const MOST_MAP_ARGUMENTS: usize = 16;

/// Checks the operands of an operator, a filter or a method, and what it would make of them.
pub(super) fn check(
    budget: &Budget,
    state: &State<'_, '_>,
    name: &str,
    operands: &[Value],
) -> Result<(), Error> {
    budget.allow(foreseen_bytes(budget, state, name, operands)?)
}

fn foreseen_bytes(
    budget: &Budget,
    state: &State<'_, '_>,
    name: &str,
    operands: &[Value],
) -> Result<usize, Error> {
    let Some((subject, arguments)) = operands.split_first() else { return Ok(0) };
    let size = budget.read(state, subject)?;
    let mut argument_bytes = 0;
    for argument in arguments {
        argument_bytes += budget.read(state, argument)?.bytes - ITEM_BYTES;
    }
    let text = || subject.to_string();
    let first_text = arguments.first().and_then(Value::as_str);
    let items = || subject.len().unwrap_or(0);
    let number = || largest_number(arguments);
    let times = usize::saturating_mul;
    Ok(match name {
        "*" => times(size.bytes - ITEM_BYTES, number())
            .max(times(argument_bytes, subject.as_usize().unwrap_or(0))),
        "*()" => operands.iter().map(|it| it.len().unwrap_or(0) * ITEM_BYTES).sum(),
        "replace" => times(text().matches(first_text.unwrap_or("")).count(), argument_bytes),
        "split" | "rsplit" => match first_text {
            Some(separator) => text().matches(separator).count() * ITEM_BYTES,
            None => text().split_whitespace().count() * ITEM_BYTES,
        },
        "splitlines" | "lines" => text().lines().count() * ITEM_BYTES,
        // Each character is looked for among those to take off.
        "trim" | "strip" | "lstrip" | "rstrip" => times(size.bytes, argument_bytes / 128),
        "indent" => times(text().lines().count(), number().max(argument_bytes)),
        "tojson" | "pprint" => {
            let indent = if name == "pprint" { 4 } else { number().min(64) };
            let separators = argument_bytes.saturating_sub(8 * ITEM_BYTES);
            times(size.items, size.depth * indent + separators)
        }
        "format" => formatted_bytes(&text(), argument_bytes, number()),
        "batch" | "slice" => times(items().saturating_add(number()), ITEM_BYTES + argument_bytes),
        "sum" if argument_bytes > 0 || arguments.iter().any(|it| it.len().is_some()) => {
            budget.scan(state, times(items(), size.bytes + argument_bytes)).map(|()| 0)?
        }
        // It can apply itself, once for each argument.
        "map" if arguments.len() > MOST_MAP_ARGUMENTS => {
            return Err(over_limit(format!("map has over {MOST_MAP_ARGUMENTS} arguments")));
        }
        "map" if first_text.is_some() => {
            let mut total = items() * ITEM_BYTES;
            budget.allow(total)?;
            for item in subject.try_iter()? {
                state.consume_fuel(1)?;
                let operands = [&[item], &arguments[1..]].concat();
                total += foreseen_bytes(budget, state, first_text.unwrap_or(""), &operands)
                    .and_then(|bytes| budget.allow(bytes).map(|()| bytes))?;
            }
            total
        }
        "join" => times(items(), argument_bytes),
        // The library pays for each comparison, but not for what it goes through inside an item.
        "sort" | "dictsort" | "unique" | "groupby" => {
            let rounds = 2 * items().max(1).ilog2() as usize;
            state.consume_fuel(times(size.items.saturating_sub(items()), rounds) as u64)?;
            budget.scan(state, times(items(), argument_bytes))?;
            items() * ITEM_BYTES
        }
        "list" | "map" | "select" | "reject" | "selectattr" | "rejectattr" | "min" | "max" => {
            budget.scan(state, times(items(), argument_bytes))?;
            items() * ITEM_BYTES
        }
        _ => 0,
    })
}

/// Named arguments count too.
fn largest_number(arguments: &[Value]) -> usize {
    let named = arguments.iter().filter(|it| it.is_kwargs());
    let named = named.filter_map(|it| it.as_object()?.try_iter_pairs()).flatten();
    let all = arguments.iter().cloned().chain(named.map(|(_, value)| value));
    all.filter_map(|it| it.as_usize()).max().unwrap_or(0)
}

/// Any number in a format may be a width, and a field with a name may repeat an argument.
fn formatted_bytes(format: &str, argument_bytes: usize, largest_argument: usize) -> usize {
    let count = |pattern| format.matches(pattern).count();
    let named = count("{") - count("{}") + count("%(");
    let numbers = format.split(|it: char| !it.is_ascii_digit()).filter_map(|it| it.parse().ok());
    let given_widths = (count("*") + count(":{") + count(".{")).saturating_mul(largest_argument);
    numbers
        .chain([named.saturating_mul(argument_bytes), given_widths])
        .fold(0, usize::saturating_add)
}
