//! The options that say what becomes of the report of `verify` or `diff`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use tokscope_verify::Report;

use crate::cli::Outcome;
use crate::console;
use crate::outputs::folder::{self, Kind};
use crate::report::verdict::Rendered;

#[derive(Args)]
pub struct VerdictOutput {
    /// Print one JSON object instead of the table
    #[arg(long)]
    json: bool,
    /// Exit with status 3 on a partial pass: one where a whole class of faults could not have shown
    #[arg(long)]
    strict: bool,
    /// Also write the report into this folder
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
}

impl VerdictOutput {
    pub fn prepare(&self) -> Result<()> {
        self.output.as_deref().map_or(Ok(()), |path| folder::claim(path, Kind::Verdict))
    }

    pub fn deliver(&self, report: &Report) -> Result<Outcome> {
        self.deliver_rendered(&Rendered::of(report, self.wants_pages())?)
    }

    pub fn wants_pages(&self) -> bool {
        self.output.is_some()
    }

    pub fn deliver_rendered(&self, report: &Rendered) -> Result<Outcome> {
        if let Some(folder) = &self.output {
            report.write(folder)?;
            console::note(format_args!("wrote {}", folder.join("index.html").display()));
        }
        console::print_line(if self.json { &report.json } else { &report.text })?;
        let proves_too_little = self.strict && report.passed && report.partial;
        Ok(if proves_too_little {
            Outcome::Inconclusive
        } else {
            Outcome::passed_if(report.passed)
        })
    }
}
