//! Sweeps models, quantizations and thread counts.

pub mod cell;
pub mod machine;
pub mod results;

use std::path::Path;

use anyhow::Result;
use tokscope_engine::Kernels;

use crate::models::{Located, ModelSpec};
use crate::{console, report};
use cell::Cell;
use results::{Phase, Results, Row};

pub struct Sweep {
    pub models: Vec<ModelSpec>,
    pub threads: Vec<usize>,
    /// Each phase with its number of tokens.
    pub workloads: Vec<(Phase, usize)>,
    pub depths: Vec<usize>,
    pub repetitions: usize,
    pub kernels: Kernels,
    pub exact: bool,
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
        for (index, (model, spec, cell)) in cells.iter().enumerate() {
            let quant = spec.quant().map_or_else(|| model.model.quant_label(), str::to_owned);
            let row = Row::new(&model.name, &quant, cell, cell.run_in_own_process());
            let outcome = row.tok_s.map_or(row.status.clone(), |speed| format!("{speed:.1} tok/s"));
            console::note(format_args!(
                "[{}/{}] {}, -t {}, {}: {outcome}",
                index + 1,
                cells.len(),
                model.title(),
                cell.threads,
                cell.phase
            ));
            results.rows.push(row);
            report::sweep::write(&results, folder)?;
        }
        Ok(results)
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
                }));
            }
        }
        cells.into_iter()
    }
}
