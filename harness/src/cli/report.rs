use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Outcome;
use crate::bench::merge;
use crate::bench::results::Results;
use crate::bench::store::Store;
use crate::outputs::folder::RESULTS_FILE;
use crate::report;

#[derive(clap::Args)]
pub struct Arguments {
    /// Folders that `bench` wrote, or files of llama-bench's JSON or CSV
    #[arg(value_name = "DIR", required = true)]
    inputs: Vec<PathBuf>,
    /// The board that llama-bench ran on [default: the CPU's name in its output]
    #[arg(long, value_name = "NAME")]
    board: Option<String>,
    /// The folder for the merged results, the plots and index.html
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
}

pub fn run(Arguments { inputs, board, output }: &Arguments) -> Result<Outcome> {
    let files =
        inputs.iter().map(|input| merge::files_in(input)).collect::<Result<Vec<_>>>()?.concat();
    let parts =
        files.iter().map(|file| merge::read(file, board.as_deref())).collect::<Result<_>>()?;
    let results = merge::join(parts);
    anyhow::ensure!(
        !results.rows.is_empty(),
        "{}: found no measurements; run the benchmark again",
        inputs[0].display()
    );
    let store = Store::open(output)?;
    let replaced = output.join(RESULTS_FILE);
    let is_replaced = |file: &PathBuf| same_file::is_same_file(file, &replaced).unwrap_or(false);
    let summary = if files.iter().all(is_replaced) {
        report::sweep::write_views(&results, output)?
    } else {
        if files.iter().any(is_replaced) || replaced.exists() && !holds_all_of(&results, &replaced)
        {
            store.set_aside()?;
        }
        report::sweep::write(&results, output)?
    };
    // A failed cell was the finding of its sweep; the job here is only to show it.
    super::bench::show(&summary, output).map(|()| Outcome::Passed)
}

fn holds_all_of(results: &Results, earlier: &Path) -> bool {
    let kept: HashSet<_> = results.rows.iter().map(merge::fingerprint).collect();
    let earlier = merge::read_results(earlier);
    earlier
        .as_ref()
        .is_ok_and(|earlier| earlier.rows.iter().all(|row| kept.contains(&merge::fingerprint(row))))
}
