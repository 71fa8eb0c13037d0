//! Answers "which model for this board?" from a sweep's rows and the user's needs.

mod assess;
pub mod candidate;
pub mod choice;
pub mod commands;
mod estimates;
pub mod needs;
pub mod reasons;
pub mod trust;

use std::collections::HashMap;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::bench::axes::KV_TYPE;
use crate::bench::configurations::{configurations, grouped};
use crate::bench::plan::{GENERATED_TOKENS, PROMPT_TOKENS};
use crate::bench::results::{Phase, Row};
use crate::predict::boards::BoardSpec;
use candidate::Candidate;
use choice::Rule;
use needs::{Constraints, Needs};
use reasons::Reasons;
use trust::Trust;

/// The answer for one board.
pub struct Advice<'a> {
    pub board: &'a str,
    pub memory_bytes: Option<usize>,
    /// Set if nothing here was measured on that board.
    pub predicted_for: Option<&'a BoardSpec>,
    pub limits: Constraints<'a>,
    pub candidates: Vec<Candidate<'a>>,
    winner: Option<usize>,
    runner_up: Option<usize>,
}

/// For each board that has rows.
pub fn measured<'a>(rows: &[&'a Row], needs: &'a Needs, trust: &Trust<'_>) -> Vec<Advice<'a>> {
    let advise = |rows: Vec<&'a Row>| {
        let ours =
            rows.iter().copied().filter(|row| row.is_ours_on_cpu() && row.is_plain()).collect_vec();
        let memory_bytes = ours.iter().filter_map(|row| row.origin.memory_bytes).min();
        let has_decode = ours.iter().any(|row| row.phase == Phase::Decode);
        let limits = Constraints {
            needs,
            context: context(&ours, needs),
            budget: needs.budget(memory_bytes),
            phase: if has_decode { Phase::Decode } else { Phase::Prefill },
        };
        let candidates =
            configurations(&ours).iter().map(|it| assess::measured(&it.0, limits, trust)).collect();
        Advice::new(&rows[0].board, memory_bytes, None, limits, candidates)
    };
    grouped(rows, |row| &row.board).into_iter().map(advise).collect()
}

/// For each board that the user asked about, with the files' quality as measured.
pub fn predicted<'a>(rows: &[&'a Row], needs: &'a Needs) -> Vec<Advice<'a>> {
    // Exact mode has kernels of its own, whose cycles are not modelled.
    let ours = rows
        .iter()
        .copied()
        .filter(|row| row.is_ours_on_cpu() && row.is_plain() && !row.exact)
        .collect_vec();
    let files = grouped(&ours, |row| (&row.model, &row.quant, row.variant.label(false)));
    let advise = |board: &'a BoardSpec| {
        let budget = needs.budget(board.memory_bytes);
        // A short sweep says nothing about how long the user's texts are.
        let context = needs.context.unwrap_or(context(&ours, needs).max(PROMPT_TOKENS));
        let limits = Constraints { needs, context, budget, phase: Phase::Decode };
        let candidates =
            files.iter().filter_map(|rows| assess::predicted(rows, board, limits)).collect();
        Advice::new(&board.name, board.memory_bytes, Some(board), limits, candidates)
    };
    needs.predicted_boards.iter().map(advise).collect()
}

/// Unless the user names one, it is as far as any cell got: they would not sweep a depth for nothing.
fn context(rows: &[&Row], needs: &Needs) -> usize {
    let reached =
        rows.iter().filter(|row| row.is_ok() && !row.lacked_memory()).map(|row| row.reach());
    needs.context.or(reached.max()).unwrap_or(PROMPT_TOKENS + GENERATED_TOKENS)
}

impl<'a> Advice<'a> {
    fn new(
        board: &'a str,
        memory_bytes: Option<usize>,
        predicted_for: Option<&'a BoardSpec>,
        limits: Constraints<'a>,
        mut candidates: Vec<Candidate<'a>>,
    ) -> Self {
        // Rows from before there were hashes of originals go by their model's name.
        let hashed = candidates.iter().filter(|it| it.original != it.row.model);
        let originals: HashMap<_, _> = hashed.map(|it| (&*it.row.model, it.original)).collect();
        for it in &mut candidates {
            it.original = originals.get(it.original).copied().unwrap_or(it.original);
        }
        let rule = Rule { needs: limits.needs, is_predicted: predicted_for.is_some() };
        let index =
            |wanted: &Candidate<'_>| candidates.iter().position(|it| std::ptr::eq(it, wanted));
        let mut pool = candidates.iter().collect_vec();
        let winner = rule.choose(&pool).and_then(index);
        let runner_up = winner.and_then(|winner| {
            let winner = pool.remove(winner);
            rule.runner_up(winner, pool)
        });
        let runner_up = runner_up.and_then(index);
        Self { board, memory_bytes, predicted_for, limits, candidates, winner, runner_up }
    }

    pub fn is_predicted(&self) -> bool {
        self.predicted_for.is_some()
    }

    fn rule(&self) -> Rule<'a> {
        Rule { needs: self.limits.needs, is_predicted: self.is_predicted() }
    }

    pub fn winner(&self) -> Option<&Candidate<'a>> {
        self.candidates.get(self.winner?)
    }

    pub fn runner_up(&self) -> Option<&Candidate<'a>> {
        self.candidates.get(self.runner_up?)
    }

    pub fn is_winner(&self, candidate: &Candidate<'_>) -> bool {
        self.winner().is_some_and(|winner| std::ptr::eq(winner, candidate))
    }

    /// The winner, and then what would be chosen of each other model.
    pub fn choices(&self) -> Vec<&Candidate<'a>> {
        let others = self
            .candidates
            .iter()
            .filter(|it| self.winner().is_some_and(|winner| winner.original != it.original));
        let models = grouped(&others.collect_vec(), |it| it.original);
        let best = models.iter().filter_map(|model| self.rule().choose(model));
        self.winner().into_iter().chain(best.sorted_by(|a, b| choice::by_quality(a, b))).collect()
    }

    /// An entry of `recommendations.json`, or of `predictions.json`.
    pub fn to_json(&self) -> Value {
        let winner = self.winner();
        let speed = winner.and_then(|it| it.speed);
        let Reasons { main, others, .. } = reasons::of(self);
        let mut entry = json!({
            "board": self.board,
            "predicted": self.is_predicted(),
            "model": winner.map(|it| &it.row.model),
            "quant": winner.map(|it| &it.row.quant),
            "kv_type": winner.and_then(|it| it.row.variant.get(&KV_TYPE)),
            "threads": winner.map(|it| it.threads),
            "command": winner.map(|it| commands::of(self, it).join(" && ")),
            "context": winner.map_or(self.limits.context, |it| it.context),
            "memory_mib": winner.and_then(|it| it.memory_bytes).map(|bytes| bytes.div_ceil(1 << 20)),
            "budget_mib": self.limits.budget.map(|budget| budget.bytes >> 20),
            "longest_context": winner.and_then(|it| it.longest_context),
            "bits_per_byte": winner.and_then(Candidate::bits_per_byte),
            "kl_mean": winner.and_then(Candidate::kl),
            "runner_up": self.runner_up().map(|it| json!({"model": it.row.model, "quant": it.row.quant, "threads": it.threads})),
            "reasons": ([main, others].concat()),
        });
        let prefix = if self.is_predicted() { "predicted_" } else { "" };
        entry[format!("{prefix}tok_s")] = json!(speed.map(|it| it.middle));
        entry[format!("{prefix}tok_s_low")] = json!(speed.map(|it| it.low));
        entry[format!("{prefix}tok_s_high")] = json!(speed.map(|it| it.high));
        entry
    }
}
