//! The part of a verdict's page that shows one fault: its tokens, values and maps.

use anyhow::Result;
use itertools::Itertools;
use tokscope_verify::verdict::error_map::{ErrorMap, Miss};
use tokscope_verify::verdict::faults::Fault;
use tokscope_verify::verdict::text::number;
use tokscope_verify::{Report, Score};

use super::plots::{self, token_name};
use crate::digits::significant;
use crate::report::page::{Chip, Part};
use crate::table::Table;

const MOST_TOKENS_SHOWN: usize = 1024;

/// Nothing for a fault without rows, such as a difference in the tokens.
pub fn section(report: &Report, fault: &Fault<'_>) -> Result<Vec<Part>> {
    let failure = fault.first();
    let Some(score) = report.score_of(failure).filter(|it| !it.failing_tokens().is_empty()) else {
        return Ok(Vec::new());
    };
    let mut parts = vec![Part::Heading(fault.extent().unwrap_or_else(|| failure.subject()))];
    parts.push(Part::Text(format!("At {}, {}.", failure.subject(), failure.detail)));
    parts.extend(tokens(report, Some(score)));
    let Some(map) = failure.error_map() else { return Ok(parts) };
    parts.extend([
        Part::Subheading(format!(
            "Error by token and {}",
            if map.has_heads { "head" } else { "channel" }
        )),
        Part::Figure(plots::by_token_and_head(report, map)?),
        Part::Subheading("Expected beside found, in the channels that are furthest off".into()),
    ]);
    parts.extend(values(report, map, score).map(Part::Values));
    if let Some(attention) = &map.attention {
        parts.extend([
            Part::Subheading(format!("Attention of head {}", attention.head)),
            Part::Text(
                "The weight that each query (a row) should give each key (a column), computed from this operation's own Q and K."
                    .into(),
            ),
            Part::Figure(plots::attention(report, attention)?),
        ]);
    }
    Ok(parts)
}

/// The tokens as text, with those marked that fail. A long text starts just before the first of them.
pub fn tokens(report: &Report, score: Option<&Score>) -> Vec<Part> {
    let all = report.tokens();
    let failing = score.map(Score::failing_tokens).unwrap_or_default();
    let wanted_start = failing.first().map_or(0, |first| first.saturating_sub(64));
    let start = wanted_start.min(all.len().saturating_sub(MOST_TOKENS_SHOWN));
    let chips = all.iter().enumerate().skip(start).take(MOST_TOKENS_SHOWN).map(|(index, token)| {
        let error = score.and_then(|score| score.of_token(index));
        let error = error
            .map(|(error, limit)| format!(": error {}, limit {}", number(error), number(limit)));
        Chip {
            text: token.text.clone().unwrap_or_else(|| token.id.to_string()),
            tooltip: format!("token {index}, id {}{}", token.id, error.unwrap_or_default()),
            is_marked: failing.binary_search(&index).is_ok(),
        }
    });
    let chips: Vec<_> = chips.collect();
    let extent = (chips.len() < all.len()).then(|| {
        Part::Text(format!("Tokens {start} to {} of {}:", start + chips.len() - 1, all.len()))
    });
    extent.into_iter().chain((!chips.is_empty()).then_some(Part::Chips(chips))).collect()
}

/// A table for the first two failing tokens, the worst and the last.
fn values(report: &Report, map: &ErrorMap, score: &Score) -> impl Iterator<Item = Table> {
    let failing = score.failing_tokens();
    let chosen = failing.iter().take(2).chain(failing.last()).copied().chain([score.token()]);
    chosen.sorted().dedup().filter_map(move |token| {
        let misses = map.misses.get(&token)?;
        let channels = misses.iter().map(|miss| format!("ch. {}", miss.channel));
        let mut table = Table::new([token_name(report, token)].into_iter().chain(channels));
        let mut push = |name: &str, cell: &dyn Fn(&Miss) -> String| {
            table.push([name.to_owned()].into_iter().chain(misses.iter().map(cell)));
        };
        if map.has_heads {
            push("head", &|miss| (miss.channel / map.channels_per_part).to_string());
        }
        push("expected", &|miss| significant(miss.expected.into(), 5));
        push("found", &|miss| significant(miss.found.into(), 5));
        push("difference", &|miss| {
            significant(f64::from(miss.found) - f64::from(miss.expected), 2)
        });
        Some(table)
    })
}
