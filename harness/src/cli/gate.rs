use std::path::PathBuf;

use anyhow::{Result, ensure};
use tokscope_engine::Device;
use tokscope_gate::protocol::{Setup, VERSION};

use super::Outcome;
use super::options::{Arithmetic, within};
use crate::board::Board;
use crate::board::binary::Binary;
use crate::gate::binaries::Binaries;
use crate::gate::builds::{self, Target};
use crate::gate::on_board;
use crate::gate::options::Options;
use crate::gate::outcome::{Findings, Measure, Verdict};
use crate::gate::policy::{Pattern, Percent, Policy};
use crate::gate::project::Project;
use crate::gate::settings::Settings;
use crate::gate::source::Source;
use crate::models::Located;
use crate::outputs::folder::{self, Kind};
use crate::{console, models, report};

#[derive(clap::Args)]
pub struct Arguments {
    /// The build to compare with: a git revision, or a binary that speaks the sampling protocol
    #[arg(long, value_name = "REV_OR_BINARY")]
    base: String,
    /// The build to judge [default: the working tree]
    #[arg(long, value_name = "REV_OR_BINARY")]
    head: Option<String>,
    /// The slowdown that fails a kernel [default: 5, or as gate.toml says]
    #[arg(long, value_name = "PERCENT")]
    threshold: Option<Percent>,
    /// What to build and time, thresholds and accepted changes [default: the nearest gate.toml]
    #[arg(long, value_name = "FILE.toml")]
    config: Option<PathBuf>,
    /// Compare only kernels with such a name, as in '*/Q4_0/*'; repeat it for more
    #[arg(long, value_name = "GLOB")]
    only: Vec<Pattern>,
    /// Compare callgrind's instruction counts, not times
    #[arg(long)]
    instructions: bool,
    /// Also compare prefill and decode of this model: a file, a folder or a hub id
    #[arg(value_name = "MODEL", conflicts_with = "model")]
    bare_model: Option<String>,
    /// The model, as an option
    #[arg(short, long)]
    model: Option<String>,
    /// Threads for the thread pool and for whole models [default: 2]
    #[arg(short, long, value_parser = within(1..=1024), conflicts_with = "instructions")]
    threads: Option<usize>,
    #[command(flatten)]
    arithmetic: Arithmetic,
    /// Compare a GPU's kernels instead: gpu, or gpu:N as `tokscope devices` lists them [default: cpu]
    #[arg(long, default_value_t, hide_default_value = true)]
    device: Device,
    /// When to stop timing and give the answer so far [default: 80, or 600 for another project or a GPU and 900 on a board]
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
    fn model(&self) -> Option<&str> {
        self.bare_model.as_deref().or(self.model.as_deref())
    }

    fn has_gpu(&self) -> bool {
        self.device != Device::Cpu
    }

    fn target(&self, board: Option<&Board>, sources: [&Source; 2]) -> Result<Target> {
        let target = board.map_or(Ok(Target::ThisMachine), on_board::target)?;
        if !self.has_gpu() {
            return Ok(target);
        }
        ensure!(
            matches!(target, Target::ThisMachine) || sources.iter().all(|it| it.root().is_none()),
            "`cargo build-pi` has no GPU; give --base and --head as binaries built on the board"
        );
        Ok(Target::WithGpu)
    }

    fn options(
        &self,
        policy: Policy,
        model: Option<&Located>,
        usual_seconds: usize,
    ) -> Result<Options> {
        Ok(Options {
            setup: Setup {
                protocol: VERSION,
                threads: if self.instructions { 1 } else { self.threads.unwrap_or(2) },
                exact: self.arithmetic.exact,
                model: model.map(models::path_on_disk).transpose()?,
                pool: None,
                cpu: None,
                device: self.has_gpu().then(|| self.device.to_string()),
            },
            kernels: self.arithmetic.kernels.clone(),
            only: self.only.clone(),
            measure: if self.instructions { Measure::Instructions } else { Measure::Nanoseconds },
            policy,
            time_limit_seconds: self.time_limit.unwrap_or(usual_seconds) as u64,
        })
    }

    /// Refuses the flags that this project could only ignore.
    fn check_for(&self, project: &Project) -> Result<()> {
        ensure!(
            self.board.is_none(),
            "--board cross-builds only tokscope; run the gate on the board, or give --base and \
             --head as programs that are built for it"
        );
        let for_programs = [
            ("--model", self.model().is_some()),
            ("--threads", self.threads.is_some()),
            ("--kernels", self.arithmetic.kernels.is_some()),
            ("--exact", self.arithmetic.exact),
            ("--device", self.has_gpu()),
        ];
        for (flag, is_given) in for_programs {
            ensure!(
                !is_given || project.has_program(),
                "{flag} is for a `program` that speaks the sampling protocol, and means nothing to \
                 benches or commands; --only chooses among those"
            );
        }
        Ok(())
    }

    fn board(&self) -> Result<Option<Board>> {
        let Some(host) = &self.board else { return Ok(None) };
        let given = self.board_binary.iter().map(|path| Binary::open(path));
        let board = Board::at(host, given.chain([Binary::this()]).collect::<Result<_>>()?)?;
        Ok(board.ssh.is_some().then_some(board))
    }
}

fn compare(arguments: &Arguments) -> Result<Findings> {
    ensure!(!arguments.base.is_empty(), "--base is empty; expected a revision or a binary");
    if arguments.has_gpu() {
        ensure!(
            !arguments.instructions && arguments.arithmetic.kernels.is_none(),
            "--instructions and --kernels are for the CPU; leave them out, or --device"
        );
        // Before minutes of building.
        arguments.board.is_none().then(|| arguments.device.adapter()).transpose()?;
    }
    let base = Source::find("base", Some(&arguments.base))?;
    let head = Source::find("head", arguments.head.as_deref())?;
    let is_project = base.root().or(head.root()).is_some_and(|root| !builds::is_tokscope(root));
    let revision = head
        .root()
        .filter(|_| is_project)
        .and_then(|root| Source::revision("base", &arguments.base, root));
    let base = revision.unwrap_or(base);
    let root = base.root().or(head.root());
    let settings = Settings::find(arguments.config.as_deref(), is_project)?;
    let policy = settings.policy(arguments.threshold);
    let project = root.map(|root| Project::find(root, settings)).transpose()?.flatten();
    match &project {
        Some(project) => arguments.check_for(project)?,
        None => base.check().and_then(|()| head.check())?,
    }
    let board = arguments.board()?;
    arguments.output.as_deref().map_or(Ok(()), |path| folder::claim(path, Kind::Gate))?;
    let target = arguments.target(board.as_ref(), [&base, &head])?;
    let model = arguments.model().map(models::open).transpose()?;
    let usual_seconds = match (&board, &project) {
        (Some(_), _) => 900,
        // A command may take a second, and a failure 48 runs of it.
        (_, Some(_)) => 600,
        _ if arguments.has_gpu() => 600,
        _ => 80,
    };
    let options = arguments.options(policy, model.as_ref(), usual_seconds)?;
    if let Some(project) = project {
        return project.compare([base, head], &options);
    }
    // The head first, since it is the likelier to have a mistake.
    let job = Binaries { head: head.build(target)?, base: base.build(target)?, options };
    match board {
        Some(board) => on_board::run_on(board, job, model.as_ref()),
        None => job.run_here(),
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    // It wraps compilers in shell scripts, and must end every program that a benchmark leaves.
    ensure!(cfg!(unix), "the gate needs Linux or macOS; on Windows, run it in WSL");
    let findings = compare(arguments)?;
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
