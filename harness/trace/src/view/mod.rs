//! Slices and transposes an array as NumPy would.

mod syntax;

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
