mod axis_flags;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;

use super::Outcome;
use super::needs::NeedFlags;
use super::options::{Arithmetic, ModelList};
use super::parallel::RankLimits;
use crate::bench::plan::{
    Concurrency, Plan, PlannedBoard, Repetitions, Threads, TimeLimit, Tokens,
};
use crate::bench::results::{Results, Row};
use crate::bench::store::{Finished, Repeat};
use crate::bench::{preview, servers};
use crate::cluster::{self, Needs, Part};
use crate::models::BUILTIN_NAME;
use crate::report::sweep::Report;
use crate::settings::Within;
use crate::{console, storage};
use axis_flags::AxisFlags;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    models: ModelList,
    /// Apply a PEFT LoRA adapter to each model; the same as MODEL+DIR
    #[arg(long, value_name = "DIR", conflicts_with_all = ["urls", "peers"])]
    lora: Option<String>,
    /// The original of files that came quantized, for their KL divergence; repeat it for more
    #[arg(long = "base", value_name = "MODEL")]
    bases: Vec<String>,
    /// Quantizations to make of each [default: each model as it is]
    #[arg(short, long = "quant", value_name = "Q4_0,Q8_0", value_delimiter = ',')]
    quants: Vec<String>,
    /// Thread counts [default: the cores that each board allows]
    #[arg(short, long, value_name = "1,2", value_delimiter = ',')]
    threads: Vec<Threads>,
    /// Prompt lengths; 0 skips prefill [default: 512]
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    prompt_tokens: Vec<Tokens>,
    /// Tokens to generate; 0 skips decode [default: 128]
    #[arg(short = 'n', long, value_name = "N", value_delimiter = ',')]
    generated_tokens: Vec<Tokens>,
    /// Tokens already in the cache [default: 0]
    #[arg(short, long = "depth", value_name = "N", value_delimiter = ',')]
    depths: Vec<Tokens>,
    #[command(flatten)]
    axes: AxisFlags,
    /// Also decode real text speculatively, with look-up or a draft model; repeat it for more
    #[arg(long = "draft", value_name = "lookup|MODEL")]
    drafts: Vec<String>,
    /// A message for the drafts to be tried on; repeat it for more [default: two built-in tasks]
    #[arg(long = "draft-text", value_name = "FILE")]
    draft_texts: Vec<PathBuf>,
    /// Measure accuracy on this file of tasks instead, as `eval --tasks` does, with answers of at
    /// most -n (256) tokens; repeat it for more
    #[arg(long, value_name = "FILE.jsonl")]
    tasks: Vec<PathBuf>,
    /// A method and its budgets, beside plain decoding: self-consistency:4,8, best-of-n:N, refine:N,
    /// rlm:DEPTH or regenerate:N. Its flags may follow, as in 'best-of-n:8 --scorer arithmetic'; repeat it for more
    #[arg(long = "method", value_name = "NAME:N")]
    methods: Vec<String>,
    /// Also load the server with this many requests at once, each of -p and -n tokens
    #[arg(short, long, value_name = "1,8", value_delimiter = ',')]
    concurrency: Vec<Concurrency>,
    /// Only load this OpenAI-compatible server; repeat it for more. -m then names its models, and
    /// TOKSCOPE_API_KEY holds its key
    #[arg(long = "url", value_name = "URL", conflicts_with_all = [
        "quants", "threads", "depths", "boards", "binaries", "plan", "shard", "dry_run", "peers", "profile", "kernels", "exact",
        "drafts", "draft_texts", "bases", "tasks", "methods",
    ])]
    urls: Vec<String>,
    /// Samples of each measurement [default: 5]
    #[arg(short, long, value_name = "N")]
    repetitions: Option<Repetitions>,
    /// Run there instead, through ssh; repeat it for more. Also `local`, or a name in the plan
    #[arg(long = "board", value_name = "HOST")]
    boards: Vec<String>,
    /// tokscope built for a board's CPU, as `cargo build-pi` makes it
    #[arg(long = "board-binary", value_name = "FILE")]
    binaries: Vec<PathBuf>,
    /// Boards and settings from a TOML file. Flags override it
    #[arg(long, value_name = "FILE.toml")]
    plan: Option<PathBuf>,
    /// Run only part I of N; `report` merges the parts
    #[arg(long, value_name = "I/N", default_value = "1/1", value_parser = shard, hide_default_value = true)]
    shard: (usize, usize),
    /// List the cells, and those that will not fit in memory
    #[arg(long)]
    dry_run: bool,
    /// Measure again what the folder already holds
    #[arg(long)]
    fresh: bool,
    /// Measure again only the cells that are doubtful
    #[arg(long, conflicts_with = "fresh")]
    redo_doubtful: bool,
    /// The most seconds for one cell [default: 1800]
    #[arg(long, value_name = "SECONDS")]
    time_limit: Option<TimeLimit>,
    /// Do not measure each quantization's KL divergence
    #[arg(long)]
    no_kl: bool,
    /// Also measure another engine, taking turns with it; repeat it for more. The path of
    /// llama-bench or of a program with its flags, or a name and a command whose fastest setting
    /// counts, as in 'ik=/opt/ik/llama-bench -rtr 0,1'
    #[arg(long = "peer", value_name = "PATH|NAME=COMMAND")]
    peers: Vec<String>,
    /// Also time each operation
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    arithmetic: Arithmetic,
    /// The folder for the results, the plots and index.html [default: only print the tables]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Print results.json instead of the tables
    #[arg(long, conflicts_with = "dry_run")]
    json: bool,
    #[command(flatten)]
    needs: NeedFlags,
    #[command(flatten, next_help_heading = "Several ranks, under mpirun")]
    rank: RankLimits,
}

fn shard(text: &str) -> Result<(usize, usize), &'static str> {
    let numbers = text
        .split_once('/')
        .and_then(|(part, parts)| part.parse::<u32>().ok().zip(parts.parse().ok()));
    let valid = numbers.filter(|&(part, parts)| (1..=parts).contains(&part));
    valid
        .map(|(part, parts)| (part as usize, parts as usize))
        .ok_or("expected I/N with I from 1 to N, such as 2/4")
}

/// Replaces a plan's list, or one of its boards', if the flag was given.
fn overrule<T: Clone>(planned: &mut Vec<T>, given: &[T]) {
    if !given.is_empty() {
        *planned = given.into();
    }
}

impl Arguments {
    pub fn part_in_job(&self) -> Result<Option<Part>> {
        let least = self.plan()?.least_ranks();
        if least == 1 || self.dry_run {
            return Ok(None);
        }
        cluster::take_part(self.threads.iter().map(|it| it.0).max())?;
        Ok(Some(self.rank.part(Needs::AtLeast(least), None)))
    }

    fn repeat(&self) -> Repeat {
        match (self.fresh, self.redo_doubtful) {
            (true, _) => Repeat::All,
            (_, true) => Repeat::Doubtful,
            _ => Repeat::Nothing,
        }
    }

    fn plan(&self) -> Result<Plan> {
        let mut plan = self.plan.as_deref().map(Plan::read).transpose()?.unwrap_or_default();
        let named = self.boards.iter().unique().map(|name| {
            let planned = plan.boards.iter().find(|board| board.name() == name).cloned();
            planned.unwrap_or(PlannedBoard { host: Some(name.clone()), ..PlannedBoard::default() })
        });
        let named: Vec<_> = named.collect();
        overrule(&mut plan.boards, &named);
        if plan.boards.is_empty() {
            plan.boards.push(PlannedBoard::default());
        }
        for board in &mut plan.boards {
            overrule(&mut board.models, &self.models.names());
            if let Some(adapter) = &self.lora {
                let planned = [&board.models, &plan.models].into_iter().find(|it| !it.is_empty());
                let names = planned.cloned().unwrap_or(vec![BUILTIN_NAME.into()]);
                board.models = names.iter().map(|name| format!("{name}+{adapter}")).collect();
            }
            overrule(&mut board.quants, &self.quants);
            overrule(&mut board.threads, &self.threads);
            board.kernels = self.arithmetic.kernels.clone().or(board.kernels.take());
            overrule(&mut board.peer, &self.peers);
        }
        overrule(&mut plan.prompt_tokens, &self.prompt_tokens);
        overrule(&mut plan.generated_tokens, &self.generated_tokens);
        overrule(&mut plan.bases, &self.bases);
        overrule(&mut plan.depths, &self.depths);
        overrule(&mut plan.concurrency, &self.concurrency);
        plan.axes.extend(self.axes.0.clone());
        overrule(&mut plan.drafts, &self.drafts);
        overrule(&mut plan.draft_texts, &self.draft_texts);
        overrule(&mut plan.tasks, &self.tasks);
        overrule(&mut plan.methods, &self.methods);
        plan.repetitions = self.repetitions.or(plan.repetitions);
        plan.time_limit_seconds = self.time_limit.or(plan.time_limit_seconds);
        plan.kl = self.no_kl.then_some(false).or(plan.kl);
        plan.exact |= self.arithmetic.exact;
        plan.profile |= self.profile;
        Ok(plan)
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let mut plan = arguments.plan()?;
    let needs = arguments.needs.needs();
    if arguments.dry_run {
        anyhow::ensure!(
            needs.predicted_boards.is_empty(),
            "--dry-run lists only the boards that would be measured; for others, use `tokscope predict --board`"
        );
        let sweep = plan.sweep(&arguments.binaries, arguments.shard)?;
        let (listing, is_complete) = preview::describe(&sweep, |total| needs.budget(total))?;
        return console::print_line(listing).map(|()| Outcome::passed_if(is_complete));
    }
    let scratch;
    let folder = &match &arguments.output {
        Some(folder) => folder.clone(),
        None => {
            scratch = storage::temporary_folder()?;
            scratch.path().join("sweep")
        }
    };
    let Finished { results, .. } = &if arguments.urls.is_empty() {
        plan.sweep(&arguments.binaries, arguments.shard)?.run(folder, arguments.repeat())?
    } else {
        let names = std::mem::take(&mut plan.boards[0].models);
        plan.concurrency.extend(plan.concurrency.is_empty().then_some(Within(1)));
        let urls = arguments.urls.iter().cloned().unique().collect_vec();
        servers::run(&plan.sweep(&[], arguments.shard)?, &urls, &names, folder)?
    };
    // The plots wait until the sweep's end, because drawing them would disturb a cell on this machine.
    if let Some(folder) = &arguments.output {
        let summary = Report::new(results, &needs).write(folder)?;
        show(Some(&summary).filter(|_| !arguments.json), folder)?;
    } else if !arguments.json {
        console::print_line(Report::new(results, &needs).summary())?;
        console::note("the results were not saved; -o DIR keeps them, with plots");
    }
    if arguments.json {
        console::print_json(results)?;
    }
    Ok(outcome(results))
}

pub fn outcome(results: &Results) -> Outcome {
    Outcome::passed_if(results.rows.iter().all(Row::is_ok))
}

pub fn show(summary: Option<&String>, folder: &Path) -> Result<()> {
    summary.map_or(Ok(()), console::print_line)?;
    console::note(console::printable(&format!("wrote {}", folder.join("index.html").display())));
    Ok(())
}
