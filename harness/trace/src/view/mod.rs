//! Slices and transposes an array as NumPy would, from text such as `.transpose(1, 0, 2)[:48]`.

use std::fmt::{self, Display};
use std::str::FromStr;

use crate::format::check_rank;

const MOST_CHANGES: usize = 16;
const EXPECTED: &str = "expected a chain of [a:b, :, i], .reshape(…), .transpose(…), .T, .deinterleave(head size, channels), .interleave(…) and / factor";

/// The default leaves an array as it is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View(Vec<Change>);

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// One size may be −1.
    Reshape(Vec<i64>),
    /// With no axes, it reverses them.
    Transpose(Vec<usize>),
    Select(Vec<Selection>),
    Reorder(Pairs),
    Divide(f64),
}

/// What is taken of one axis. Negative numbers count from its end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Selection {
    At(i64),
    Range { start: Option<i64>, end: Option<i64>, step: usize },
}

/// Moves RoPE's pairs between neighbouring channels and the two halves of a head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pairs {
    pub head: usize,
    /// Only so many channels of each head move: its first, or its last.
    pub channels: usize,
    pub are_last: bool,
    pub to_halves: bool,
}

impl Selection {
    pub const ALL: Self = Self::Range { start: None, end: None, step: 1 };

    pub fn span(start: usize, len: usize) -> Self {
        let (start, end) = ((start > 0).then_some(start as i64), Some((start + len) as i64));
        Self::Range { start, end, step: 1 }
    }
}

impl View {
    pub fn then(&self, change: Change) -> Self {
        Self(self.0.iter().cloned().chain([change]).collect())
    }

    pub fn changes(&self) -> &[Change] {
        &self.0
    }

    /// Applies it to a shape. The error says why it does not fit.
    pub fn on(&self, shape: &[usize]) -> Result<Gather, String> {
        let mut gather = Gather { shape: shape.to_vec(), divisor: 1.0, stages: Vec::new() };
        for change in &self.0 {
            let before = gather.shape.clone();
            gather
                .apply(change)
                .ok_or_else(|| format!("`{change}` does not fit shape {before:?}"))?;
        }
        Ok(gather)
    }
}

/// A view of an array of a known shape: where each of its values comes from.
#[derive(Clone, Debug)]
pub struct Gather {
    pub shape: Vec<usize>,
    pub divisor: f64,
    stages: Vec<Stage>,
}

#[derive(Clone, Debug)]
enum Stage {
    /// The size and the stride of each axis.
    Strided {
        offset: usize,
        axes: Vec<(usize, usize)>,
    },
    Pairs(Pairs),
}

impl Gather {
    /// The row-major index in the array, of the value with this one in the view.
    pub fn source(&self, index: usize) -> usize {
        self.stages.iter().rev().fold(index, |mut index, stage| match *stage {
            Stage::Strided { mut offset, ref axes } => {
                for &(size, stride) in axes.iter().rev() {
                    offset += index % size * stride;
                    index /= size;
                }
                offset
            }
            Stage::Pairs(Pairs { head, channels, are_last, to_halves }) => {
                let first = if are_last { head - channels } else { 0 };
                let Some(channel) = (index % head).checked_sub(first).filter(|it| *it < channels)
                else {
                    return index;
                };
                let half = channels / 2;
                let source = match to_halves {
                    true => channel % half * 2 + channel / half,
                    false => channel / 2 + channel % 2 * half,
                };
                index - channel + source
            }
        })
    }

    /// Whether the values stay as and where they are.
    pub fn is_identity(&self) -> bool {
        self.stages.is_empty() && self.divisor == 1.0
    }

    fn apply(&mut self, change: &Change) -> Option<()> {
        let len: usize = self.shape.iter().product();
        let mut axes: Vec<_> = (0..self.shape.len())
            .map(|axis| (self.shape[axis], self.shape[axis + 1..].iter().product::<usize>()))
            .collect();
        let mut offset = 0;
        match change {
            Change::Reshape(sizes) => {
                let mut given = sizes.iter().filter(|&&size| size != -1);
                let known = given.try_fold(1usize, |all, &it| all.checked_mul(it.try_into().ok()?));
                let rest = len.checked_div(known?)?;
                self.shape = sizes.iter().map(|&it| it.try_into().unwrap_or(rest)).collect();
                let new_len = self.shape.iter().try_fold(1usize, |all, &it| all.checked_mul(it));
                return (new_len == Some(len)).then_some(());
            }
            &Change::Divide(divisor) => {
                self.divisor *= divisor;
                return Some(());
            }
            &Change::Reorder(pairs @ Pairs { head, channels, .. }) => {
                self.stages.push(Stage::Pairs(pairs));
                let fits = (2..=head).contains(&channels) && channels.is_multiple_of(2);
                return (fits && len.is_multiple_of(head)).then_some(());
            }
            Change::Transpose(order) if order.is_empty() => axes.reverse(),
            Change::Transpose(order) => {
                let is_whole = (0..axes.len()).all(|axis| order.contains(&axis));
                (is_whole && order.len() == axes.len()).then_some(())?;
                axes = order.iter().map(|&axis| axes[axis]).collect();
            }
            Change::Select(selections) => {
                (selections.len() <= axes.len()).then_some(())?;
                for (axis, &selection) in selections.iter().enumerate().rev() {
                    let (size, stride) = axes[axis];
                    let place = |at: i64| if at < 0 { at + size as i64 } else { at };
                    match selection {
                        Selection::At(at) => {
                            offset +=
                                usize::try_from(place(at)).ok().filter(|&it| it < size)? * stride;
                            axes.remove(axis);
                        }
                        Selection::Range { start, end, step } => {
                            let clamped = |at| place(at).clamp(0, size as i64) as usize;
                            let (start, end) =
                                (start.map_or(0, clamped), end.map_or(size, clamped));
                            (start < end).then_some(())?;
                            offset += start * stride;
                            axes[axis] = ((end - start).div_ceil(step), stride * step.min(size));
                        }
                    }
                }
            }
        }
        self.shape = axes.iter().map(|&(size, _)| size).collect();
        self.stages.push(Stage::Strided { offset, axes });
        Some(())
    }
}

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
