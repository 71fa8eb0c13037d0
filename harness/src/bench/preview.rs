//! A dry run: the cells, and which will not fit. It copies nothing to a board.

use anyhow::Result;
use itertools::Itertools;

use super::axes::{AXES, Axis};
use super::memory::{self, Budget, mib_down, mib_up};
use super::peer::Peer;
use super::sweep::{Sweep, Target};
use crate::board::binary;
use crate::console;
use crate::linux::Linux;
use crate::table::Table;

/// Also says whether every cell has its models. `budget_in` gets a board's total memory.
pub fn describe(
    sweep: &Sweep,
    budget_in: impl Fn(Option<usize>) -> Option<Budget>,
) -> Result<(String, bool)> {
    let cells = sweep.cells()?;
    let subjects = sweep.subjects(&cells)?;
    let header = ["board", "model", "quant", "threads", "phase", "tokens", "depth", "at once"]
        .into_iter()
        .chain(AXES.iter().map(|axis| axis.noun))
        .chain(["draft", "tasks", "needs", "fits"]);
    // An axis that stays at its default gets no column.
    let is_shown = |axis: &Axis| {
        sweep.setups.iter().any(|it| it.variant.non_default_on(axis, sweep.method.exact).is_some())
    };
    let shown: Vec<bool> = AXES.iter().map(is_shown).collect();
    let mut table = Table::new(header);
    let mut too_large = 0;
    let mut budgets = String::new();
    for cells in cells.chunk_by(|a, b| std::ptr::eq(a.target, b.target)) {
        let target = cells[0].target;
        let memory = memory_of(target).unwrap_or_else(|cause| {
            console::warn(format_args!("{}: {cause:#}", target.board.name));
            None
        });
        let budget = budget_in(memory);
        if let Some(budget) = budget {
            budgets +=
                &console::printable(&format!("{}: a model may use {budget}.", target.board.name));
            budgets.push('\n');
        }
        for planned in cells {
            let needed = planned.subjects(&subjects).map(|(subject, draft)| {
                memory::needed(
                    &subject.located.model,
                    draft.map(|draft| &draft.located.model),
                    &planned.setup.options,
                    planned.work.drafting.map_or(planned.work.depth, |it| it.text.rough_tokens())
                        + planned.work.tokens,
                    planned.work.concurrency.unwrap_or(1),
                )
            });
            let fits = match (&needed, budget) {
                (Err(cause), _) => format!("cannot run: {cause:#}"),
                (_, None) => "unknown".into(),
                (Ok(needed), Some(budget)) if *needed <= budget.bytes => "yes".into(),
                (_, Some(budget)) => {
                    too_large += 1;
                    format!("no, not in {}: bound by I/O", mib_down(budget.bytes))
                }
            };
            let cell = [
                target.board.name.clone(),
                planned.model.name.clone(),
                planned.quant(&subjects),
                planned.threads.map_or("all".into(), |threads| threads.to_string()),
                planned.work.phase.to_string(),
                planned.work.tokens.to_string(),
                planned.work.depth.to_string(),
                planned.work.concurrency.map(|count| count.to_string()).unwrap_or_default(),
            ];
            let values = planned.setup.variant.values().zip(&shown);
            let values =
                values.map(|((_, value), &is_shown)| if is_shown { value } else { "" }.to_owned());
            let rest = [
                planned
                    .work
                    .drafting
                    .map(|it| format!("{}: {}", it.title(&subjects), it.text.name))
                    .unwrap_or_default(),
                planned
                    .work
                    .solving
                    .map(|it| format!("{}, {}", it.tasks.name, it.method))
                    .unwrap_or_default(),
                needed.map(mib_up).unwrap_or_default(),
                fits,
            ];
            table.push(cell.into_iter().chain(values).chain(rest));
        }
    }
    let peers =
        cells.iter().flat_map(|planned| &planned.target.peers).map(Peer::name).unique().join(", ");
    let peers = match peers.is_empty() {
        true => peers,
        false => console::printable(&format!("Taking turns with: {peers}.")) + "\n",
    };
    let listing = format!(
        "{}\n\n{budgets}{peers}{} cells, of which {too_large} will not fit in memory.",
        table.without_empty_columns().to_terminal(),
        cells.len()
    );
    Ok((listing, subjects.failures().is_empty()))
}

/// A board whose memory the plan states is not contacted.
fn memory_of(target: &Target) -> Result<Option<usize>> {
    let (None, Some(ssh)) = (target.memory_bytes, &target.board.ssh) else {
        return Ok(target.memory_bytes.or_else(|| Linux::default().total_memory()));
    };
    let system = ssh.system()?;
    binary::refuse_32_bit(&system)?;
    if let (Err(cause), []) =
        (binary::choose(&target.board.binaries, &system), &target.board.launcher[..])
    {
        console::warn(format_args!("{}: {cause}", target.board.name));
    }
    ssh.memory_bytes()
}
