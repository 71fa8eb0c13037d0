//! A report in words and one short table.

use std::collections::HashMap;
use std::fmt::{self, Display};

use comfy_table::{CellAlignment, presets};
use itertools::Itertools;
use tokscope_base::text::printable;
use tokscope_trace::order::is_own_name;

use super::kinds::Kinds;
use super::score::{NOT_FINITE, Score};
use super::{Check, Failure, HookResult, Quantization, Report, Status};

const FAULTS_SHOWN: usize = 5;

/// A table before it is laid out.
pub struct Cells {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Cells {
    /// Makes the text printable, and leaves out the columns that are empty in every row.
    pub fn new(header: &[impl AsRef<str>], rows: &[impl AsRef<[String]>]) -> Self {
        let is_used = |&at: &usize| rows.iter().any(|row| !row.as_ref()[at].is_empty());
        let columns: Vec<_> = (0..header.len()).filter(is_used).collect();
        let kept = |row: &[String]| columns.iter().map(|&at| printable(&row[at])).collect();
        Self {
            header: columns.iter().map(|&at| printable(header[at].as_ref())).collect(),
            rows: rows.iter().map(|row| kept(row.as_ref())).collect(),
        }
    }

    /// As plain text, with columns of numbers aligned to the right.
    pub fn aligned(&self) -> String {
        let is_number = |cell: &str| cell.is_empty() || cell.parse::<f64>().is_ok();
        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING).set_header(&self.header).add_rows(&self.rows);
        for (index, column) in table.column_iter_mut().enumerate() {
            column.set_padding((if index == 0 { 0 } else { 2 }, 0));
            if self.rows.iter().all(|row| is_number(&row[index])) {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        table.trim_fmt()
    }
}

/// For a noun whose plural ends in "s".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn number(value: f64) -> String {
    match value {
        NOT_FINITE => "not finite".into(),
        0.0 => "0".into(),
        _ => format!("{value:.1e}"),
    }
}

#[doc(hidden)]
impl HookResult {
    /// The worst row's error in units of its limit.
    pub fn load(&self, with_kernel: bool) -> f64 {
        let scores = self.reference.iter().chain(self.kernel.iter().filter(|_| with_kernel));
        scores.map(|score| score.worst().1.load()).fold(0.0, f64::max)
    }
}

#[doc(hidden)]
impl Failure {
    /// The hook, with the name that it has in the user's dump if that differs.
    pub fn subject(&self) -> String {
        match self.tensor.as_ref().filter(|tensor| **tensor != self.hook) {
            Some(tensor) => format!("{} (your {tensor})", self.hook),
            None => self.hook.clone(),
        }
    }
}

#[doc(hidden)]
impl Report {
    /// For each kind of operation, its first failing hook or else the one nearest its limit.
    pub fn summary(&self) -> Cells {
        let kinds = Kinds::of(self);
        let mut shown: Vec<&HookResult> = Vec::new();
        let mut places = HashMap::new();
        let shows_kernels = self.shows_kernels();
        for result in &self.hooks {
            let place = *places.entry(kinds.name(&result.hook)).or_insert(shown.len());
            let Some(other) = shown.get_mut(place) else {
                shown.push(result);
                continue;
            };
            let is_nearer = result.load(shows_kernels) > other.load(shows_kernels);
            if other.status != Status::Fail && (result.status == Status::Fail || is_nearer) {
                *other = result;
            }
        }
        self.table(shown)
    }

    pub fn table<'a>(&self, results: impl IntoIterator<Item = &'a HookResult>) -> Cells {
        let shows_kernels = self.shows_kernels();
        let pair = |score: Option<&Score>| match score.map(Score::worst) {
            Some((_, row)) => [number(row.error), number(row.limit)],
            None => Default::default(),
        };
        let drift = |value: Option<f64>| value.map(number).unwrap_or_default();
        let header = [
            "hook",
            "error",
            "limit",
            "kernel error",
            "kernel limit",
            "exact drift",
            "fast drift",
            "status",
        ];
        let mut rows = Vec::new();
        for result in results {
            let ([error, limit], [kernel_error, kernel_limit]) = (
                pair(result.reference.as_ref()),
                pair(result.kernel.as_ref().filter(|_| shows_kernels)),
            );
            let status = match result.status {
                Status::Pass => "ok",
                Status::Fail => "FAIL",
                Status::Unjudged => "unjudged",
            };
            let (exact, fast) =
                (drift(result.exact_drift), drift(result.fast_drift.filter(|_| shows_kernels)));
            rows.push([
                result.hook.clone(),
                error,
                limit,
                kernel_error,
                kernel_limit,
                exact,
                fast,
                status.into(),
            ]);
        }
        Cells::new(&header, &rows)
    }

    pub fn setting(&self) -> String {
        let kernels = match (&self.adapter, self.kernels) {
            (Some(gpu), _) => format!(", on {gpu}{}", if gpu.emulated { ", emulated" } else { "" }),
            (None, name) => name.map(|name| format!(", {name} kernels")).unwrap_or_default(),
        };
        let cache = self.kv_type.filter(|it| it.is_compressed()).map(|it| format!(", {it} cache"));
        let ours =
            if self.shows_kernels() { kernels + &cache.unwrap_or_default() } else { String::new() };
        format!(
            "{}, {}, judged as {}{ours}",
            counted(self.token_count, "token"),
            counted(self.hooks.len(), "hook"),
            self.precision
        )
    }

    pub fn headline(&self) -> String {
        let judged = self.hooks.iter().filter(|it| it.status == Status::Pass).count();
        let within = match judged {
            0 => "no hook could be judged".to_owned(),
            1 => "1 hook is within its limit".to_owned(),
            _ => format!("{judged} hooks are within their limits"),
        };
        let first =
            self.first_failure().map(|it| it.subject() + &it.on_ranks()).unwrap_or_default();
        match &self.failures[..] {
            [] if self.partial && judged == 0 => {
                format!("PASS in part: {within}, so no fault could have shown")
            }
            [] if self.partial => {
                format!("PASS in part: {within}, but some faults could not have shown")
            }
            [] => format!("PASS: {}{within}", if judged > 1 { "all " } else { "" }),
            [_] => format!("FAIL at {first}"),
            [_, rest @ ..] => format!("FAIL at {first} and {} more", rest.len()),
        }
    }
}

#[doc(hidden)]
impl Quantization {
    pub fn summary(&self) -> String {
        // The tensor that moves furthest is seldom the one that matters, so it is not named.
        let weights = self.tensors.iter().map(|loss| loss.error).reduce(f64::max).map(number);
        let logits = self.layers.last().map(|loss| number(loss.error));
        format!(
            "Quantization loss, which is not engine error: weights {} at most; logits {} for the worst token. `tokscope eval --per-tensor` finds the tensors that cost most.",
            weights.unwrap_or_default(),
            logits.unwrap_or_default()
        )
    }
}

impl Failure {
    /// Such as " on rank 1", or nothing.
    fn on_ranks(&self) -> String {
        match &self.ranks[..] {
            [] => String::new(),
            [rank] => format!(" on rank {rank}"),
            [others @ .., last] => format!(" on ranks {} and {last}", others.iter().join(", ")),
        }
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hook, token, error, limit, .. } = self;
        // A failure of the inputs or of the handling of text has no row to measure.
        if let (false, Some(cause)) = (is_own_name(hook) || !self.detail.is_empty(), &self.cause) {
            return f.write_str(cause);
        }
        let path = if self.check == Some(Check::Kernel) { " on the fast path" } else { "" };
        let start = if self.is_whole { String::new() } else { format!(" from token {token} on") };
        write!(
            f,
            "{} is wrong{}{path}{start} (error {}, limit {}); ",
            self.subject(),
            self.on_ranks(),
            number(*error),
            number(*limit)
        )?;
        f.write_str(self.cause.as_ref().unwrap_or(&self.detail))
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n{}\n", printable(&self.title), self.setting())?;
        if !self.names.is_empty() {
            writeln!(f, "{}", super::names::describe(&self.names))?;
        }
        if !self.hooks.is_empty() {
            writeln!(f, "{}\n", self.summary().aligned())?;
        }
        if let Some(loss) = &self.quantization {
            writeln!(f, "{}\n", loss.summary())?;
        }
        for note in self.shown_notes() {
            writeln!(f, "note: {}", printable(note))?;
        }
        write!(f, "{}", printable(&self.headline()))?;
        let faults = self.faults();
        for fault in faults.iter().take(FAULTS_SHOWN) {
            match fault.extent() {
                Some(extent) => write!(f, "\n  {}:\n    ", printable(&extent))?,
                None => f.write_str("\n  ")?,
            }
            f.write_str(&printable(&fault.example()))?;
        }
        if let Some(rest @ 1..) = faults.len().checked_sub(FAULTS_SHOWN) {
            write!(f, "\n  and {}", counted(rest, "other fault"))?;
        }
        for sentence in &self.unchecked {
            write!(f, "\n  unchecked: {}", printable(sentence))?;
        }
        Ok(())
    }
}
