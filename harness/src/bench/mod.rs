//! Sweeps models, quantizations and thread counts.

pub mod cell;
mod contest;
pub mod limit;
pub mod machine;
pub mod peer;
mod process;
pub mod profile;
pub mod results;
pub mod worker;

use std::path::Path;

use anyhow::Result;
use tokscope_engine::Kernels;

use crate::models::{Located, ModelSpec};
use crate::{console, report};
use cell::Cell;
use peer::Peer;
use results::{MachineCeilings, PEER, Phase, Results, Row};

pub struct Sweep {
    pub models: Vec<ModelSpec>,
    pub threads: Vec<usize>,
    /// Each phase with its number of tokens.
    pub workloads: Vec<(Phase, usize)>,
    pub depths: Vec<usize>,
    pub repetitions: usize,
    pub kernels: Kernels,
    pub exact: bool,
    pub profile: bool,
    pub peer: Option<Peer>,
}

impl Sweep {
    /// Runs every cell, rewriting the report in `folder` after each.
    pub fn run(&self, folder: &Path) -> Result<Results> {
        // A model that cannot be had should stop the sweep now, not hours into it.
        let models = self.models.iter().map(ModelSpec::locate).collect::<Result<Vec<_>>>()?;
        let cells: Vec<_> = models
            .iter()
            .zip(&self.models)
            .flat_map(|(model, spec)| self.cells(model).map(move |cell| (model, spec, cell)))
            .collect();
        let mut results = Results::new();
        for &threads in &self.threads {
            match worker::ceilings(threads) {
                Ok(ceilings) => results.ceilings.push(MachineCeilings { threads, ceilings }),
                Err(cause) => console::warn(format!("the machine's limits are unknown: {cause:#}")),
            }
        }
        for (index, (model, spec, cell)) in cells.iter().enumerate() {
            let quant = spec.quant().map_or_else(|| model.model.quant_label(), str::to_owned);
            let mut rows = self.measure(model, &quant, cell)?;
            let machine = results.ceilings.iter().find(|found| found.threads == cell.threads);
            let limit = machine.map(|machine| limit::of(&model.model, cell, &machine.ceilings));
            for row in &mut rows {
                (row.limit_tok_s, row.limited_by) = limit.unzip();
                let speed = row.tok_s.map(|speed| format!("{speed:.1} tok/s"));
                console::note(format_args!(
                    "[{}/{}] {}, {}, -t {}, {}: {}",
                    index + 1,
                    cells.len(),
                    row.engine,
                    model.title(),
                    cell.threads,
                    cell.phase,
                    console::printable(speed.as_ref().unwrap_or(&row.status))
                ));
            }
            results.rows.extend(rows);
            report::sweep::write(&results, folder)?;
        }
        Ok(results)
    }

    /// Our row, and the peer's if there is one.
    fn measure(&self, model: &Located, quant: &str, cell: &Cell) -> Result<Vec<Row>> {
        let row = |outcome| Row::new(&model.name, quant, cell, outcome);
        let Some(peer) = &self.peer else { return Ok(vec![row(worker::measure(cell))]) };
        if model.model.folder().is_some() {
            let mut ours = row(worker::measure(cell));
            ours.warnings.push("the peer reads only GGUF; add -q F16 to compare".into());
            return Ok(vec![ours]);
        }
        let contest = contest::run(cell, peer, &model.path_on_disk()?);
        let kernels = format!("-fa {}", u8::from(contest.flash_attention));
        let theirs = Row { engine: PEER.into(), kernels, exact: false, ..row(contest.theirs) };
        let mut ours = row(contest.ours);
        ours.compare_with(&theirs);
        Ok(vec![ours, theirs])
    }

    fn cells(&self, model: &Located) -> impl Iterator<Item = Cell> + use<> {
        let mut cells = Vec::new();
        for &threads in &self.threads {
            for &depth in &self.depths {
                cells.extend(self.workloads.iter().map(|&(phase, tokens)| Cell {
                    model: model.argument().to_owned(),
                    kernels: self.kernels.name().into(),
                    exact: self.exact,
                    threads,
                    phase,
                    tokens,
                    depth,
                    repetitions: self.repetitions,
                    profile: self.profile,
                }));
            }
        }
        cells.into_iter()
    }
}
