//! A view as text, such as `.transpose(1, 0, 2)[:48]`.

use std::fmt::{self, Display};
use std::str::FromStr;

use super::{Change, Pairs, Selection, View};
use crate::format::check_rank;

const MOST_CHANGES: usize = 16;
const EXPECTED: &str = "expected a chain of [a:b, :, i], .reshape(…), .transpose(…), .T, .deinterleave(head size, channels), .interleave(…) and / factor";

impl FromStr for View {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let compact: String = text.split_whitespace().collect();
        let (mut rest, mut changes) = (compact.as_str(), Vec::new());
        while !rest.is_empty() {
            let parsed = next_change(rest).filter(|_| changes.len() < MOST_CHANGES);
            let (change, after) = parsed
                .ok_or_else(|| format!("cannot read the view at `{rest:.60}`; {EXPECTED}"))?;
            changes.push(change);
            rest = after;
        }
        Ok(Self(changes))
    }
}

/// The first change in a view's text, and the text after it.
fn next_change(text: &str) -> Option<(Change, &str)> {
    fn list<T>(text: &str, read: impl Fn(&str) -> Option<T>) -> Option<Vec<T>> {
        let items: Vec<_> = text.split_terminator(',').map(read).collect::<Option<_>>()?;
        check_rank(items.len()).ok().map(|()| items)
    }
    if let Some(number) = text.strip_prefix('/') {
        return Some((Change::Divide(number.parse().ok().filter(|it: &f64| it.is_normal())?), ""));
    }
    if let Some(rest) = text.strip_prefix(".T") {
        return Some((Change::Transpose(Vec::new()), rest));
    }
    if let Some(rest) = text.strip_prefix('[') {
        let (inside, rest) = rest.split_once(']')?;
        return Some((Change::Select(list(inside, selection)?), rest));
    }
    let (method, rest) = text.strip_prefix('.')?.split_once('(')?;
    let (inside, rest) = rest.split_once(')')?;
    let change = match method {
        "reshape" => Change::Reshape(list(inside, |it| it.parse().ok())?),
        "transpose" => Change::Transpose(list(inside, |it| it.parse().ok())?),
        "deinterleave" | "interleave" => match list(inside, |it| it.parse::<isize>().ok())?[..] {
            [head @ channels] | [head, channels] => {
                let (are_last, to_halves) = (channels < 0, method == "deinterleave");
                let (head, channels) = (head.try_into().ok()?, channels.unsigned_abs());
                Change::Reorder(Pairs { head, channels, are_last, to_halves })
            }
            _ => return None,
        },
        _ => return None,
    };
    Some((change, rest))
}

fn selection(text: &str) -> Option<Selection> {
    let number = |text: &str| text.parse::<i32>().ok().map(i64::from);
    let bound = |text: &str| if text.is_empty() { Some(None) } else { number(text).map(Some) };
    let range = |start, end, step: usize| {
        (step > 0).then_some(Selection::Range { start: bound(start)?, end: bound(end)?, step })
    };
    match text.split(':').collect::<Vec<_>>()[..] {
        [at] => number(at).map(Selection::At),
        [start, end] | [start, end, ""] => range(start, end, 1),
        [start, end, step] => range(start, end, step.parse().ok()?),
        _ => None,
    }
}

impl Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|change| change.fmt(f))
    }
}

impl Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn list(items: &[impl Display]) -> String {
            items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
        }
        match self {
            Self::Reshape(sizes) => write!(f, ".reshape({})", list(sizes)),
            Self::Transpose(order) if order.is_empty() => f.write_str(".T"),
            Self::Transpose(order) => write!(f, ".transpose({})", list(order)),
            Self::Select(selections) => write!(f, "[{}]", list(selections)),
            &Self::Reorder(Pairs { head, channels, are_last, to_halves }) => {
                let some = format!(", {}{channels}", if are_last { "-" } else { "" });
                let (method, some) =
                    (if to_halves { "de" } else { "" }, if channels == head { "" } else { &some });
                write!(f, ".{method}interleave({head}{some})")
            }
            Self::Divide(divisor) => write!(f, " / {divisor}"),
        }
    }
}

impl Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bound = |bound: Option<i64>| bound.map(|it| it.to_string()).unwrap_or_default();
        match *self {
            Self::At(at) => write!(f, "{at}"),
            Self::Range { start, end, step: 1 } => write!(f, "{}:{}", bound(start), bound(end)),
            Self::Range { start, end, step } => write!(f, "{}:{}:{step}", bound(start), bound(end)),
        }
    }
}
