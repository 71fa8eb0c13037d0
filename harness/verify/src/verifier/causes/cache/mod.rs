//! Finds which keys each failing query saw, whose they were, and how they were weighed.
//!
//! A trace does not say how its tokens were chunked. So a rule may ask where the query's chunk
//! starts or ends, and the search then finds, token by token, the chunks with which the rule holds.

mod choice;
mod layouts;
mod masks;
mod rule;
mod slots;
mod softmax;
mod solve;
mod sources;

use std::cell::Cell;
use std::ops::Range;

use itertools::{Either, Itertools, chain};
use ndarray::s;

use super::case::{Case, Sample};
use super::hypothesis::{Fit, Freedom};
use super::location::runs;
use crate::verifier::oracle::attention::Attention;
use crate::verifier::oracle::{Rows, Site};
use choice::Holding;
use rule::{Half, Request, Rule, Step};

/// Values of keys that one search may read. It keeps long traces quick, and the result repeatable.
const BUDGET: usize = 1 << 28;

/// The longest chunk that is tried, besides the whole trace.
const LONGEST_CHUNK: usize = 128;

/// Attention's recorded inputs, and the output to explain.
struct Replay<'a> {
    site: &'a Site<'a>,
    case: &'a Case<'a>,
    attention: &'a Attention,
    /// Of the failing tokens.
    queries: Rows,
    keys: Rows,
    values: Rows,
    /// The first failing token.
    edge: usize,
    /// From the one that is furthest off, which refutes most rules at once.
    heads: Vec<usize>,
    spent: Cell<usize>,
}

/// `otherwise` comes between the rules and the looser solution for each token.
pub(super) fn infer<'a>(
    site: &'a Site<'a>,
    case: &'a Case<'a>,
    attention: &'a Attention,
    otherwise: impl FnOnce() -> Option<Fit>,
) -> Option<Fit> {
    let Sample { tokens, healthy, observed } = &case.failing;
    let all = (0..case.around(tokens[tokens.len() - 1]).end).collect_vec();
    let misses = (&observed.row(0) - &healthy.row(0)).pow2().to_vec();
    let misses =
        misses.chunks(attention.value_dim).map(|head| head.iter().sum()).collect::<Vec<f64>>();
    let [keys, values] = attention.cached(site, &all);
    let replay = Replay {
        site,
        case,
        attention,
        queries: site.input(0, tokens),
        keys,
        values,
        edge: tokens[0],
        heads: (0..attention.heads).sorted_by(|&a, &b| misses[b].total_cmp(&misses[a])).collect(),
        spent: Cell::new(0),
    };
    let others = sources::other_layers(&replay, &all);
    let rules = chain!(
        masks::rules(&replay),
        sources::rules(&replay, &others),
        slots::rules(&replay),
        softmax::rules(&replay),
        masks::dropped_ranges(&replay),
        layouts::rules(&replay),
        slots::pages(&replay),
    );
    let rules = rules.take_while(|_| replay.spent.get() <= BUDGET);
    let best = choice::closest(case, rules.filter_map(|rule| replay.fit(&rule)));
    best.or_else(otherwise).or_else(|| solve::infer(&replay))
}

impl Replay<'_> {
    fn len(&self) -> usize {
        self.keys.nrows()
    }

    fn kv_head(&self, head: usize) -> usize {
        head / (self.attention.heads / self.attention.kv_heads)
    }

    fn own(&self, half: Half) -> &Rows {
        if half == Half::Keys { &self.keys } else { &self.values }
    }

    /// The slots that a token should see.
    fn visible(&self, token: usize) -> Range<usize> {
        (token + 1).saturating_sub(self.attention.window)..token + 1
    }

    /// A token's own key or value, if it is in the cache by now.
    fn read(&self, step: &Step<'_>, request: Request, token: usize, out: &mut [f64]) {
        if token < self.len() && step.is_written(token) {
            copy(self.own(request.half), token, self.kv_head(request.head), out);
        }
    }

    /// One head's scores and values under a rule, for the failing token at `row`.
    fn gather(
        &self,
        rule: &Rule<'_>,
        row: usize,
        step: &Step<'_>,
        head: usize,
    ) -> (Vec<f64>, Vec<f64>) {
        let Attention { dim, value_dim, scale, score_cap, .. } = *self.attention;
        let slots =
            rule.mask.as_ref().map_or_else(|| self.visible(step.token).collect(), |it| it(step));
        self.spent.set(self.spent.get() + (slots.len() + 1) * dim.max(32));
        let fetch = |half, slot, out: &mut [f64]| match &rule.fetch {
            Some(fetch) => fetch(step, Request { half, slot, head }, out),
            None => self.read(step, Request { half, slot, head }, slot, out),
        };
        let query = self.queries.slice(s![row, head * dim..(head + 1) * dim]);
        let (mut key, mut values) = (vec![0.0; dim], vec![0.0; slots.len() * value_dim]);
        let scores = slots.iter().zip(values.chunks_mut(value_dim)).map(|(&slot, value)| {
            key.fill(0.0);
            fetch(Half::Keys, slot, &mut key);
            fetch(Half::Values, slot, value);
            let score = query.dot(&ndarray::aview1(&key)) * scale;
            score_cap.map_or(score, |cap| cap * (score / cap).tanh())
        });
        (scores.collect(), values)
    }

    /// The failing token's output under a rule, if it is the recorded one.
    fn attend(&self, rule: &Rule<'_>, row: usize, step: &Step<'_>) -> Option<Vec<f64>> {
        let (size, found) = (self.attention.value_dim, self.case.failing.observed.row(row));
        let (mut output, mut left) = (vec![0.0; found.len()], self.case.reach(row).powi(2));
        if rule.softmax.is_narrow() {
            left = left.max((self.case.miss(row) / 2.0).powi(2));
        }
        let padding = rule.padding.as_ref().map_or(0, |count| count(step));
        for &head in &self.heads {
            let (scores, values) = self.gather(rule, row, step, head);
            if scores.is_empty() && padding == 0 && 2 * row < self.case.failing.tokens.len() - 1 {
                // With every key masked, engines give zeros, NaN or a mean.
                return Some(found.to_vec());
            }
            let out = &mut output[head * size..][..size];
            rule.softmax.apply(&scores, &values, padding, out);
            let pairs = out.iter().zip(found.slice(s![head * size..(head + 1) * size]));
            left -= pairs
                .map(|(a, b)| if a.is_nan() && b.is_nan() { 0.0 } else { (a - b).powi(2) })
                .sum::<f64>();
            if left.is_nan() || left < 0.0 {
                return None;
            }
        }
        Some(output)
    }

    fn fit(&self, rule: &Rule<'_>) -> Option<Holding> {
        let tokens = &self.case.failing.tokens;
        let (mut starts, mut end, mut outputs) = (vec![0], 0, Vec::new());
        let (mut found_starts, mut found_ends) = (Vec::new(), Vec::new());
        let mut is_strained = false;
        for (row, &token) in tokens.iter().enumerate() {
            // A chunk's first token or two may come out right.
            let earliest = if row == 0 { 1 } else { tokens[row - 1] + 1 };
            let new = (earliest.max(token.saturating_sub(2))..=token).rev().map(Some);
            let choices = match row {
                0 => Either::Left(new.chain([None])),
                _ => Either::Right([None].into_iter().chain(new)),
            };
            let (mut found, known) = (None, starts.len());
            for start in choices {
                starts.truncate(known);
                starts.extend(start);
                let ends = [end, token + 1, self.len()].into_iter().filter(|&it| it > token);
                let later = token + 2..self.len().min(token + LONGEST_CHUNK);
                let mut needs_start = false;
                for end in ends.dedup().chain(later) {
                    let step = Step::new(token, &starts, end);
                    found = self.attend(rule, row, &step).map(|it| (it, end, step.tells_end.get()));
                    needs_start |= step.needs_start.get();
                    if found.is_some() || !step.needs_end.get() || self.spent.get() > BUDGET {
                        break;
                    }
                }
                if found.is_some() && needs_start {
                    found_starts.extend(start);
                    let first = starts[starts.len() - 1];
                    is_strained |= row == 0 && first + 2 < token;
                    let is_inside = |&end: &usize| first < end && (end <= token || start.is_some());
                    is_strained |= found_ends.last().is_some_and(is_inside);
                }
                if found.is_some() || !needs_start {
                    break;
                }
            }
            let (output, its_end, tells_end) = found?;
            is_strained |= found_ends.last().is_some_and(|&it| token < it && it != its_end);
            end = its_end;
            found_ends.extend((tells_end && end < self.case.len()).then_some(end));
            outputs.extend(output);
        }
        let edges = found_starts.into_iter().chain(found_ends).sorted().dedup().collect_vec();
        let text = match edges.len() {
            0 => rule.text.clone(),
            1 => format!("{} (a chunk starts at token {})", rule.text, edges[0]),
            _ => format!("{} (chunks or decode steps start at tokens {})", rule.text, runs(&edges)),
        };
        let predicted = Rows::from_shape_vec(self.case.failing.healthy.dim(), outputs).ok()?;
        let Fit { load, .. } = match rule.softmax.is_narrow() {
            true => self.case.confirm_rounding(&text, &predicted),
            false => self.case.confirm(&text, Freedom::Pattern, predicted),
        }?;
        Some(Holding { kind: rule.text.replace(char::is_numeric, ""), text, load, is_strained })
    }
}

/// One head of one token's row.
fn copy(rows: &Rows, token: usize, head: usize, out: &mut [f64]) {
    let all = rows.as_slice().expect("rows are contiguous");
    out.copy_from_slice(&all[token * rows.ncols() + head * out.len()..][..out.len()]);
}
