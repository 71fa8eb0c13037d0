//! A choice of tokens or channels, such as `0,16-20`.

use std::ops::RangeInclusive;
use std::str::FromStr;

#[derive(Clone)]
pub struct Indices(Vec<RangeInclusive<usize>>);

impl FromStr for Indices {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let first = first.parse().ok()?;
            let last = if last.is_empty() { usize::MAX } else { last.parse().ok()? };
            (first <= last).then_some(first..=last)
        };
        let ranges: Option<_> = text.split(',').map(|part| range(part.trim())).collect();
        ranges.map(Self).ok_or_else(|| {
            "expected numbers from 0 and rising ranges, such as 0,16-20 or 8-".into()
        })
    }
}

impl Indices {
    pub fn first(count: usize) -> Self {
        Self(vec![0..=count - 1])
    }

    /// Those below `count`, in rising order.
    pub fn below(&self, count: usize) -> Vec<usize> {
        (0..count).filter(|index| self.0.iter().any(|range| range.contains(index))).collect()
    }
}
