use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Outcome;
use super::options::{Arithmetic, within};
use crate::board::Board;
use crate::board::binary::Binary;
use crate::gate::builds::{self, Source, Target};
use crate::gate::outcome::{Measure, Verdict};
use crate::gate::policy::{self, Pattern, Percent, Policy};
use crate::gate::protocol::{self, Setup};
use crate::gate::{Comparison, on_board};
use crate::outputs::folder::{self, Kind};
use crate::{console, models, report};

#[derive(clap::Args)]
pub struct Arguments {
    /// The build to compare with: a git revision, or a tokscope binary
    #[arg(long, value_name = "REV_OR_BINARY")]
    base: String,
    /// The build to judge [default: the working tree]
    #[arg(long, value_name = "REV_OR_BINARY")]
    head: Option<String>,
    /// The slowdown that fails a kernel [default: 5, or as gate.toml says]
    #[arg(long, value_name = "PERCENT")]
    threshold: Option<Percent>,
    /// Thresholds and accepted changes [default: gate.toml at the top of the repository]
    #[arg(long, value_name = "FILE.toml")]
    config: Option<PathBuf>,
    /// Compare only kernels with such a name, as in '*/Q4_0/*'; repeat it for more
    #[arg(long, value_name = "GLOB")]
    only: Vec<Pattern>,
    /// Compare callgrind's instruction counts, not times
    #[arg(long)]
    instructions: bool,
    /// Also compare prefill and decode of this model: a file, a folder or a hub id
    #[arg(short, long)]
    model: Option<String>,
    /// Threads for the thread pool and for whole models [default: 2]
    #[arg(short, long, value_parser = within(1..=1024), conflicts_with = "instructions")]
    threads: Option<usize>,
    #[command(flatten)]
    arithmetic: Arithmetic,
    /// When to stop timing and give the answer so far [default: 80, or 900 on a board]
    #[arg(long, value_name = "SECONDS", value_parser = within(1..=86_400), conflicts_with = "instructions")]
    time_limit: Option<usize>,
    /// Run there instead, through ssh
    #[arg(long, value_name = "HOST")]
    board: Option<String>,
    /// tokscope built for the board's CPU, to run the gate there [default: the head]
    #[arg(long, value_name = "FILE", requires = "board")]
    board_binary: Vec<PathBuf>,
    /// List every kernel, not only those with something to say
    #[arg(long)]
    all: bool,
    /// Print one JSON object instead of the table
    #[arg(long)]
    json: bool,
    /// Also write Markdown, JUnit XML and JSON into this folder
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
}

impl Arguments {
    fn policy(&self) -> Result<Policy> {
        let usual = || Some(builds::repository().unwrap_or_default().join(policy::FILE_NAME));
        let path = self.config.clone().or_else(|| usual().filter(|path| path.exists()));
        let mut policy = path.as_deref().map(Policy::read).transpose()?.unwrap_or_default();
        policy.threshold_percent = self.threshold.unwrap_or(policy.threshold_percent);
        Ok(policy)
    }

    fn board(&self) -> Result<Option<Board>> {
        let Some(host) = &self.board else { return Ok(None) };
        let given = self.board_binary.iter().map(|path| Binary::open(path));
        let board = Board::at(host, given.chain([Binary::this()]).collect::<Result<_>>()?)?;
        Ok(board.ssh.is_some().then_some(board))
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let policy = arguments.policy()?;
    let board = arguments.board()?;
    ensure!(!arguments.base.is_empty(), "--base is empty; expected a revision or a binary");
    let base = Source::find("base", Some(&arguments.base))?;
    let head = Source::find("head", arguments.head.as_deref())?;
    arguments.output.as_deref().map_or(Ok(()), |path| folder::claim(path, Kind::Gate))?;
    let target = board.as_ref().map_or(Ok(Target::ThisMachine), on_board::target)?;
    let model = arguments.model.as_deref().map(models::open).transpose()?;

    let job = Comparison {
        // First, since it is the likelier to have a mistake.
        head: head.build(target)?,
        base: base.build(target)?,
        setup: Setup {
            protocol: protocol::VERSION,
            // Waiting threads spin, for no fixed number of instructions.
            threads: if arguments.instructions { 1 } else { arguments.threads.unwrap_or(2) },
            exact: arguments.arithmetic.exact,
            model: model.as_ref().map(models::path_on_disk).transpose()?,
            pool: None,
            cpu: None,
        },
        kernels: arguments.arithmetic.kernels.clone(),
        only: arguments.only.clone(),
        measure: if arguments.instructions { Measure::Instructions } else { Measure::Nanoseconds },
        policy,
        time_limit_seconds: arguments.time_limit.unwrap_or(if board.is_some() { 900 } else { 80 })
            as u64,
    };
    let findings = match board {
        Some(board) => on_board::run_on(board, job, model.as_ref())?,
        None => job.run_here()?,
    };
    if let Some(folder) = &arguments.output {
        report::gate::write(&findings, folder)?;
        console::note(format_args!("wrote {}", folder.join("report.md").display()));
    }
    match arguments.json {
        true => console::print_json(&findings)?,
        false => console::print_line(report::gate::terminal(&findings, arguments.all))?,
    }
    Ok(match findings.verdict {
        Verdict::Pass => Outcome::Passed,
        Verdict::Fail => Outcome::Failed,
        Verdict::Inconclusive => Outcome::Inconclusive,
    })
}
