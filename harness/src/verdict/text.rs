//! A report in words and one short table.

use std::fmt::{self, Display};

use tokscope_engine::Hook;

use super::score::{NOT_FINITE, Score};
use super::{Check, Failure, HookResult, Quantization, Report, Status};
use crate::console::{counted, printable};
use crate::report::table::Table;

const FAILURES_SHOWN: usize = 5;

pub(crate) fn number(value: f64) -> String {
    match value {
        NOT_FINITE => "not finite".into(),
        0.0 => "0".into(),
        _ => format!("{value:.1e}"),
    }
}

impl HookResult {
    /// The name without its layer.
    pub(crate) fn kind(&self) -> &str {
        let in_layer = self.hook.strip_prefix("layers.").and_then(|rest| rest.split_once('.'));
        in_layer.map_or(&self.hook, |(_, kind)| kind)
    }

    pub(crate) fn load(&self) -> f64 {
        self.reference
            .iter()
            .chain(&self.kernel)
            .map(|score| score.worst().1.load())
            .fold(0.0, f64::max)
    }
}

impl Report {
    /// For each kind of operation, its first failing hook or else the one nearest its limit.
    pub(crate) fn summary(&self) -> Table {
        let mut shown: Vec<&HookResult> = Vec::new();
        for result in &self.hooks {
            match shown.iter_mut().find(|other| other.kind() == result.kind()) {
                None => shown.push(result),
                Some(other) if other.status != Status::Fail && result.load() > other.load() => {
                    *other = result
                }
                Some(_) => {}
            }
        }
        self.table(shown)
    }

    pub(crate) fn table<'a>(&self, results: impl IntoIterator<Item = &'a HookResult>) -> Table {
        let pair = |score: &Option<Score>| match score.as_ref().map(Score::worst) {
            Some((_, row)) => [number(row.error), number(row.limit)],
            None => Default::default(),
        };
        let drift = |value: Option<f64>| value.map(number).unwrap_or_default();
        let mut table = Table::new([
            "hook",
            "error",
            "limit",
            "kernel error",
            "kernel limit",
            "exact drift",
            "fast drift",
            "status",
        ]);
        for result in results {
            let ([error, limit], [kernel_error, kernel_limit]) =
                (pair(&result.reference), pair(&result.kernel));
            let status = match result.status {
                Status::Pass => "ok",
                Status::Fail => "FAIL",
                Status::Unjudged => "unjudged",
            };
            let (exact, fast) = (drift(result.exact_drift), drift(result.fast_drift));
            table.push([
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
        table.without_empty_columns()
    }

    pub(crate) fn setting(&self) -> String {
        let kernels = self.kernels.map(|name| format!(", {name} kernels")).unwrap_or_default();
        let cache = self.kv_type.filter(|it| it.is_compressed()).map(|it| format!(", {it} cache"));
        format!(
            "{}, {}, judged as {}{kernels}{}",
            counted(self.token_count, "token"),
            counted(self.hooks.len(), "hook"),
            self.precision,
            cache.unwrap_or_default()
        )
    }

    pub(crate) fn headline(&self) -> String {
        let judged = self.hooks.iter().filter(|it| it.status == Status::Pass).count();
        let within = match judged {
            0 => "no hook could be judged".to_owned(),
            1 => "1 hook is within its limit".to_owned(),
            _ => format!("{judged} hooks are within their limits"),
        };
        match &self.failures[..] {
            [] if self.partial && judged == 0 => {
                format!("PASS in part: {within}, so no fault could have shown")
            }
            [] if self.partial => {
                format!("PASS in part: {within}, but some faults could not have shown")
            }
            [] => format!("PASS: {}{within}", if judged > 1 { "all " } else { "" }),
            [only] => format!("FAIL at {only}"),
            [first, rest @ ..] => format!("FAIL at {first} and {} more", rest.len()),
        }
    }
}

impl Quantization {
    pub(crate) fn summary(&self) -> String {
        let worst = self.tensors.iter().max_by(|a, b| a.error.total_cmp(&b.error));
        let weights = worst.map(|loss| {
            format!("{} at most, in {} ({})", number(loss.error), loss.tensor, loss.dtype)
        });
        let logits = self.layers.last().map(|loss| number(loss.error));
        format!(
            "Quantization loss, which is not engine error: weights {}; logits {} for the worst token.",
            weights.unwrap_or_default(),
            logits.unwrap_or_default()
        )
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hook, token, error, limit, .. } = self;
        // A failure of the inputs or of the handling of text has no row to measure.
        if let (Err(_), Some(cause)) = (hook.parse::<Hook>(), &self.cause) {
            return f.write_str(cause);
        }
        let path = if self.check == Some(Check::Kernel) { " on the fast path" } else { "" };
        write!(
            f,
            "{hook} is wrong{path} from token {token} on (error {}, limit {}); ",
            number(*error),
            number(*limit)
        )?;
        f.write_str(self.cause.as_ref().unwrap_or(&self.detail))
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n{}\n", printable(&self.title), self.setting())?;
        if !self.hooks.is_empty() {
            writeln!(f, "{}\n", self.summary().to_terminal())?;
        }
        if let Some(loss) = &self.quantization {
            writeln!(f, "{}\n", loss.summary())?;
        }
        for note in &self.notes {
            writeln!(f, "note: {}", printable(note))?;
        }
        write!(f, "{}", printable(&self.headline()))?;
        // In a diff, all that follows the first failure may be its effect.
        let shown = if self.kernels.is_some() { FAILURES_SHOWN } else { 1 };
        for failure in self.failures().iter().take(shown) {
            write!(f, "\n  {}", printable(&failure.to_string()))?;
        }
        for sentence in &self.unchecked {
            write!(f, "\n  unchecked: {}", printable(sentence))?;
        }
        Ok(())
    }
}
