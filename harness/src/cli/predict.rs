use anyhow::Result;
use itertools::Itertools;
use serde::Serialize;
use tokscope_engine::KvType;

use super::Outcome;
use super::options::{ModelList, within};
use crate::bench::memory::{Budget, RESERVE_BYTES};
use crate::bench::workload::Workload;
use crate::models::{self, BUILTIN_NAME, ModelSpec};
use crate::predict::boards::{BoardSpec, KNOWN};
use crate::predict::{self, CAVEAT};
use crate::statistics::Range;
use crate::table::Table;
use crate::{compute, console};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    models: ModelList,
    /// Quantizations to make of each [default: each model as it is]
    #[arg(short, long = "quant", value_name = "Q4_0,Q8_0", value_delimiter = ',')]
    quants: Vec<String>,
    /// pi-zero-2w, pi4, pi5, or bandwidth=GB/S,cores=N, with any of ,memory=MIB ,ghz=X ,cpu=NAME;
    /// repeat it for more [default: the three Pis]
    #[arg(long = "board", value_name = "BOARD")]
    boards: Vec<BoardSpec>,
    /// The tokens in a prompt and its answer. Decode is predicted at their end, and prefill for up to 512
    #[arg(short, long, value_name = "N", default_value_t = 512, value_parser = within(1..=1 << 24))]
    context: usize,
    /// How keys and values are stored
    #[arg(long, value_name = "TYPE", default_value_t = KvType::F16)]
    kv_type: KvType,
    /// What a board's system keeps of its total memory
    #[arg(long, value_name = "MIB", default_value_t = RESERVE_BYTES >> 20, value_parser = within(0..=1 << 30))]
    reserve: usize,
    /// Print a JSON list instead of the table
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Prediction<'a> {
    board: &'a str,
    model: String,
    quant: String,
    threads: usize,
    context: usize,
    predicted_memory_mib: usize,
    /// Unknown for a board whose memory is.
    predicted_to_fit: Option<bool>,
    predicted_longest_context: Option<usize>,
    /// A model that does not fit has none: its speed is that of the disk.
    predicted_prefill_tok_s: Option<Range>,
    predicted_decode_tok_s: Option<Range>,
}

impl Arguments {
    fn specs(&self) -> Result<Vec<ModelSpec>> {
        let mut names = self.models.names();
        names.extend(names.is_empty().then(|| BUILTIN_NAME.into()));
        let mut specs = Vec::new();
        for spec in names.iter().map(|name| name.parse::<ModelSpec>()) {
            match spec? {
                spec if spec.quant().is_some() || self.quants.is_empty() => specs.push(spec),
                spec => specs.extend(self.quants.iter().map(|quant| spec.with_quant(quant))),
            }
        }
        Ok(specs)
    }

    fn budget(&self, board: &BoardSpec) -> Option<Budget> {
        board.memory_bytes.map(|total| Budget::of_board(total, self.reserve << 20))
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let known =
        KNOWN.iter().filter(|_| arguments.boards.is_empty()).filter_map(|it| it.0.parse().ok());
    let boards = arguments.boards.iter().cloned().chain(known).collect_vec();
    let mut options = compute::engine_options(None, None, false)?;
    options.kv_type = arguments.kv_type;
    let mut predictions = Vec::new();
    for spec in arguments.specs()? {
        let located = models::locate(&spec)?;
        let workload = Workload::of(&located.model, &options);
        let context = arguments.context.min(located.model.config().context_length);
        if context < arguments.context {
            console::warn(format_args!(
                "the context of {} ends at {context} tokens",
                located.title()
            ));
        }
        for (index, board) in boards.iter().enumerate() {
            let (needed, budget) = (workload.footprint.bytes(context), arguments.budget(board));
            let fits = budget.map(|budget| needed <= budget.bytes);
            let speed = |work| {
                (fits != Some(false))
                    .then(|| predict::speed(&workload, &options.kv_type.to_string(), board, work))
            };
            predictions.push((
                index,
                Prediction {
                    board: &board.name,
                    model: located.name.clone(),
                    quant: located.model.quant_label(),
                    threads: board.cores,
                    context,
                    predicted_memory_mib: needed.div_ceil(1 << 20),
                    predicted_to_fit: fits,
                    predicted_longest_context: budget
                        .map(|budget| workload.footprint.longest_context(budget.bytes)),
                    predicted_prefill_tok_s: speed(predict::prompt(context)),
                    predicted_decode_tok_s: speed(predict::last_tokens(context)),
                },
            ));
        }
    }
    let predictions =
        predictions.into_iter().sorted_by_key(|(board, _)| *board).map(|(_, it)| it).collect_vec();
    if arguments.json {
        return console::print_json(&predictions).map(|()| Outcome::Passed);
    }
    let mut notes = boards.iter().map(|board| {
        let budget = arguments
            .budget(board)
            .map(|budget| format!("; a model may use {budget}"))
            .unwrap_or_default();
        console::printable(&format!("{}: {}{budget}.", board.name, board.describe()))
    });
    console::print_line(format_args!(
        "Predicted, not measured\n{}\n\n{}\n{CAVEAT}",
        table(&predictions).to_terminal(),
        notes.join("\n")
    ))?;
    Ok(Outcome::Passed)
}

fn table(predictions: &[Prediction<'_>]) -> Table {
    let speeds = ["predicted prefill, tok/s", "predicted decode, tok/s"];
    let mut table = Table::new(
        ["board", "model", "quant", "context", "memory", "fits", "longest context"]
            .into_iter()
            .chain(speeds),
    );
    for it in predictions {
        let speeds = [it.predicted_prefill_tok_s, it.predicted_decode_tok_s]
            .map(|it| it.map(predict::rounded).unwrap_or_default());
        table.push(
            [
                it.board.into(),
                it.model.clone(),
                it.quant.clone(),
                it.context.to_string(),
                format!("{} MiB", it.predicted_memory_mib),
                it.predicted_to_fit.map_or("", |fits| if fits { "yes" } else { "no" }).into(),
                it.predicted_longest_context.map(|tokens| tokens.to_string()).unwrap_or_default(),
            ]
            .into_iter()
            .chain(speeds),
        );
    }
    table.without_empty_columns()
}
