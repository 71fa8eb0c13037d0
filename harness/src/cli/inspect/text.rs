//! A dump's contents, for the terminal.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use itertools::Itertools;
use tokscope_verify::verdict::faults::listed;
use tokscope_verify::verdict::text::{Cells, counted};
use tokscope_verify::verdict::view::Token;

use super::Arguments;
use super::dump::{Contents, Tensor};
use super::statistics::{OUTLIER_RATIO, Outlier, Statistics};
use crate::console::printable;
use crate::digits::significant;
use crate::table::Table;

/// A longer table shows one tensor of each kind.
const MOST_ROWS: usize = 48;
const MOST_TOKENS_SHOWN: usize = 256;
const LONGEST_METADATA: usize = 100;

pub fn of(contents: &Contents<'_>, tokens: &[Token], arguments: &Arguments) -> String {
    let mut blocks = vec![contents.heading()];
    if arguments.hooks.is_empty() && !arguments.wants_values() {
        blocks.extend(contents.metadata_table().into_iter().chain(contents.inputs()));
    }
    let shows_all =
        arguments.all || !arguments.hooks.is_empty() || contents.tensors.len() <= MOST_ROWS;
    blocks.extend(statistics_table(&contents.tensors, shows_all));
    blocks.extend(remarks(&contents.tensors));
    for tensor in &contents.tensors {
        let values = tensor.values.as_ref().map(|values| values.to_terminal(tokens));
        blocks.extend(values.map(|values| format!("{}\n{values}", printable(tensor.name))));
    }
    blocks.join("\n\n")
}

impl Contents<'_> {
    fn heading(&self) -> String {
        let tokens =
            self.tokens.as_ref().map_or("no token ids".into(), |it| counted(it.len(), "token"));
        format!("{}: {tokens}, {}", printable(self.trace), counted(self.tensors.len(), "tensor"))
    }

    fn metadata_table(&self) -> Option<String> {
        let mut table = Table::new(["metadata", "value"]);
        for (key, value) in self.metadata.iter().filter(|(key, _)| *key != "order") {
            let more = if value.chars().count() > LONGEST_METADATA { "…" } else { "" };
            table.push([key.clone(), format!("{value:.LONGEST_METADATA$}{more}")]);
        }
        (!table.is_empty()).then(|| table.to_terminal())
    }

    fn inputs(&self) -> Option<String> {
        let ids = self.tokens.as_ref()?;
        let more = if ids.len() > MOST_TOKENS_SHOWN { " …" } else { "" };
        let first = |values: &[i64]| values.iter().take(MOST_TOKENS_SHOWN).join(",");
        let mut lines = vec![format!("tokens: {}{more}", first(ids))];
        if let Some(texts) = &self.token_texts {
            let pieces = texts.iter().take(MOST_TOKENS_SHOWN).join("|");
            lines.push(format!("text: {}{more}", printable(&pieces)));
        }
        if let Some(positions) =
            self.positions.as_ref().filter(|it| !it.iter().copied().eq(0..ids.len() as i64))
        {
            lines.push(format!("positions: {}{more}", first(positions)));
        }
        Some(lines.join("\n"))
    }
}

/// Of the names that differ only in their numbers: the first that is not finite, or else the largest.
fn one_of_each_kind<'a>(tensors: &'a [Tensor<'a>]) -> Vec<&'a Tensor<'a>> {
    let size = |tensor: &Tensor<'_>| match &tensor.statistics {
        Some(found) if found.first_non_finite.is_some() => f32::INFINITY,
        Some(found) => found.largest_magnitude(),
        None => 0.0,
    };
    let mut kinds = IndexMap::new();
    for tensor in tensors {
        // The 1 of `ln_1` is no layer.
        let is_number = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
        let parts = tensor.name.split(['.', '-', '/', ':']).filter(|part| !is_number(part));
        let shown = kinds.entry(parts.collect::<Vec<_>>()).or_insert(tensor);
        if size(tensor) > size(shown) {
            *shown = tensor;
        }
    }
    kinds.into_values().collect()
}

fn statistics_table(tensors: &[Tensor<'_>], shows_all: bool) -> Option<String> {
    let shown = if shows_all { tensors.iter().collect() } else { one_of_each_kind(tensors) };
    let header = [
        "tensor",
        "type",
        "shape",
        "min",
        "max",
        "mean",
        "std",
        "not finite",
        "outlier channels",
        "outlier tokens",
    ];
    let mut rows = Vec::new();
    for tensor in &shown {
        let shape = tensor.shape.map(|shape| format!("{shape:?}"));
        let mut row = vec![tensor.name.to_owned()];
        row.extend([tensor.dtype.clone(), shape].map(Option::unwrap_or_default));
        if let Some(found) = &tensor.statistics {
            let figures =
                [found.min.map(f64::from), found.max.map(f64::from), found.mean, found.std];
            row.extend(
                figures.map(|figure| figure.map(|it| significant(it, 3)).unwrap_or_default()),
            );
            let counts = [(found.nan, "NaN"), (found.infinite, "inf")];
            row.push(
                counts
                    .iter()
                    .filter(|(count, _)| *count > 0)
                    .map(|(count, what)| format!("{count} {what}"))
                    .join(", "),
            );
            row.extend(
                [&found.outlier_channels, &found.outlier_tokens].map(|it| largest_outliers(it)),
            );
        }
        row.resize(header.len(), String::new());
        rows.push(row);
    }
    let mut text = (!rows.is_empty()).then(|| Cells::new(&header, &rows).aligned())?;
    let has_outliers =
        |it: &Statistics| !it.outlier_channels.is_empty() || !it.outlier_tokens.is_empty();
    if shown.iter().flat_map(|tensor| &tensor.statistics).any(has_outliers) {
        text += &format!(
            "\n\nAn outlier's root mean square is over {OUTLIER_RATIO} times the median's."
        );
    }
    if shown.len() < tensors.len() {
        text += "\nOf each kind, this is the first tensor that is not finite, or else the largest; --all lists every one.";
    }
    Some(text)
}

fn largest_outliers(outliers: &[Outlier]) -> String {
    const SHOWN: usize = 2;
    let shown = outliers
        .iter()
        .take(SHOWN)
        .map(|it| format!("{} ({}×)", it.index, significant(it.ratio, 2)));
    shown.chain((outliers.len() > SHOWN).then(|| "…".into())).join(", ")
}

/// What is likely to be a fault, in any of the tensors.
fn remarks(tensors: &[Tensor<'_>]) -> Option<String> {
    let noun = |tensor: &Tensor<'_>| if tensor.token_axis.is_some() { "token" } else { "row" };
    let non_finite = tensors.iter().filter_map(|tensor| {
        let place = tensor.statistics.as_ref()?.first_non_finite.as_ref()?;
        Some(format!(
            "{} is not finite at {} {}, channel {}",
            tensor.name,
            noun(tensor),
            place.token,
            place.channel
        ))
    });
    let blank = tensors.iter().filter_map(|tensor| {
        let rows = BTreeSet::from_iter(tensor.statistics.as_ref()?.zero_tokens.iter().copied());
        let length = tensor.shape?[tensor.token_axis?];
        let is_float = tensor.dtype.as_ref()?.contains('F');
        (is_float && !rows.is_empty())
            .then(|| format!("{} is zero at {}", tensor.name, listed("token", &rows, length)))
    });
    let unreadable = tensors.iter().filter_map(|tensor| tensor.problem.map(str::to_owned));
    let classes: [Vec<_>; 3] = [non_finite.collect(), blank.collect(), unreadable.collect()];
    let mut lines = classes.iter().filter_map(|found| {
        let more = match found.len().checked_sub(1)? {
            0 => String::new(),
            rest => format!(" (likewise {})", counted(rest, "later tensor")),
        };
        Some(format!("note: {}{more}", printable(&found[0])))
    });
    Some(lines.join("\n")).filter(|text| !text.is_empty())
}
