mod tasks;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokscope_engine::{Engine, KvType};
use tokscope_quantize::tensor_costs;

use super::Outcome;
use super::options::{Compute, ModelChoice, within};
use super::parallel::Parallel;
use super::template::TextChoice;
use crate::cluster::Part;
use crate::eval::{self, Evaluation, SAMPLE_TEXT, SHORTEST_CONTEXT, Text};
use crate::lines::open_input;
use crate::report::costs;
use crate::table::Table;
use crate::{compute, console, models};

const USUAL_WINDOW: usize = 512;

/// The flags that only tasks have all stand under headings.
fn needing_tasks(flag: clap::Arg) -> clap::Arg {
    if flag.get_help_heading().is_some() { flag.requires("tasks") } else { flag }
}

#[derive(clap::Args)]
#[command(mut_args = needing_tasks)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelChoice,
    /// Score answers instead: JSON Lines with `prompt` and `answer`, such as `tokscope tasks` writes
    #[arg(long, value_name = "FILE.jsonl", conflicts_with_all = ["file", "chunks", "per_tensor"])]
    tasks: Option<PathBuf>,
    /// The model to compare with [default: the one that MODEL:QUANT is made from, or with
    /// --kv-type the model itself]. Its KV cache is never compressed
    #[arg(long, value_name = "MODEL")]
    base: Option<String>,
    /// UTF-8 text to predict: a file, a pipe, or - for standard input [default: a built-in sample of about 1,100 tokens]
    #[arg(short, long, value_name = "TEXT_FILE")]
    file: Option<PathBuf>,
    /// Tokens in a window; the second half of each is scored [default: 512]. With --tasks, the most
    /// in a prompt and its answer [default: the model's context length]
    #[arg(short, long, value_name = "N", default_value_if("per_tensor", "true", "128"), value_parser = within(SHORTEST_CONTEXT as u64..=1 << 20))]
    context: Option<usize>,
    /// Stop after this many windows [default: the whole text]
    #[arg(long, value_name = "N", default_value_if("per_tensor", "true", "4"), value_parser = within(1..=u64::MAX))]
    chunks: Option<usize>,
    /// Measure what each matrix costs, by putting it into the base alone; the defaults are then
    /// -c 128 --chunks 4
    #[arg(long, conflicts_with_all = ["kernels", "exact", "kv_type", "device", "gpu_memory"])]
    per_tensor: bool,
    #[command(flatten)]
    text: TextChoice,
    /// Print one JSON object instead of the table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    task_choice: tasks::TaskChoice,
    #[command(flatten, next_help_heading = "Several ranks, under mpirun")]
    parallel: Parallel,
}

impl Arguments {
    pub fn part_in_job(&self) -> Result<Option<Part>> {
        self.parallel.refuse_with(self.per_tensor, "--per-tensor")?;
        self.parallel.part(self.parallel.layout(), &self.model, &self.compute)
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    arguments.compute.check()?;
    compute::limit_threads(arguments.compute.threads)?;
    if let Some(path) = &arguments.tasks {
        return tasks::run(arguments, path).map(|()| Outcome::Passed);
    }
    ensure!(
        !arguments.text.names_template(),
        "a chat template is for --tasks; leave its flags out"
    );
    let window = arguments.context.unwrap_or(USUAL_WINDOW);
    let (source, name) = match &arguments.file {
        Some(file) => open_input(file)?,
        None => (Box::new(SAMPLE_TEXT.as_bytes()) as _, "the sample text".into()),
    };
    let model = arguments.model.locate()?;
    let base = match &arguments.base {
        Some(base) => Some(models::open(base)?),
        None => (model.base.as_deref().cloned())
            .or_else(|| arguments.compute.kv_type.map(|_| model.clone())),
    };
    ensure!(
        base.is_some()
            || model.path().or(model.model.adapter()).is_some()
            || arguments.file.is_some(),
        "there is nothing to evaluate; name a model with -m, and its original with --base"
    );
    let ours = model.model.config();
    let mut tokenizer = arguments.text.tokenizer(&model);
    if let (Some(base), Some(_)) = (&base, &arguments.base) {
        let base_tokenizer = arguments.text.tokenizer(base);
        let tokenizers = [&tokenizer, &base_tokenizer].map(|it| it.as_ref().ok());
        eval::check_vocabularies([ours.vocab_size, base.model.config().vocab_size], tokenizers)?;
        tokenizer = tokenizer.or_else(|error| base_tokenizer.map_err(|_| error));
    }
    let tokenizer = tokenizer?;

    let longest = window.min(ours.context_length.max(SHORTEST_CONTEXT));
    let limit = arguments.chunks.unwrap_or(usize::MAX).saturating_mul(longest);
    let tokens = eval::read_tokens(&tokenizer, source, limit).with_context(|| name.clone())?;
    ensure!(
        tokens.len() >= SHORTEST_CONTEXT,
        "{name}: found {} tokens, expected at least {SHORTEST_CONTEXT}; give a longer text",
        tokens.len()
    );
    let context = longest.min(tokens.len());
    if context < window {
        console::warn(format_args!(
            "the text or the model's context is short, so a window is {context} tokens"
        ));
    }

    if arguments.per_tensor {
        let base =
            base.context("there is nothing to compare with; name the original model with --base")?;
        let windows: Vec<_> = eval::windows(&tokens, tokenizer.first_token(), context).collect();
        let costs = tensor_costs(&model.model, &base.model, &windows, console::show_phases())?;
        match arguments.json {
            true => console::print_json(&json!({ "tensors": costs::to_json(&costs) }))?,
            false => console::print_line(costs::ranking(costs).to_terminal())?,
        }
        return Ok(Outcome::Passed);
    }
    let mut base_options = arguments.compute.options()?;
    base_options.kv_type = KvType::default();
    let mut engine = arguments.compute.engine(&model.model)?;
    let mut base_engine =
        base.as_ref().map(|it| Engine::new(&it.model, &base_options)).transpose()?;
    let text = Text { tokenizer, tokens, context };
    let evaluation = eval::evaluate(&mut engine, base_engine.as_mut(), &text)?;
    if arguments.json {
        console::print_json(&evaluation)?;
    } else {
        let heading = format!(
            "{}{}{}\n{} tokens scored, in windows of {context}",
            model.title(),
            arguments.compute.kv_type.map(|it| format!(" with a {it} cache")).unwrap_or_default(),
            base.as_ref().map(|it| format!(" against {}", it.title())).unwrap_or_default(),
            evaluation.tokens
        );
        console::print_line(format_args!("{heading}\n\n{}", table(&evaluation).to_terminal()))?;
    }
    if base.is_none() {
        console::note("for the KL divergence, name the original model with --base");
    }
    Ok(Outcome::Passed)
}

fn table(found: &Evaluation) -> Table {
    let mut table = Table::new(["measure", "value", "standard error"]);
    let bits = &found.compression;
    let own = [
        ("bits per byte", bits.bits_per_byte, Some(bits.bits_per_byte_error)),
        ("perplexity", found.perplexity, Some(found.perplexity_error)),
    ];
    let compared = found.against_base.iter().flat_map(|it| {
        [
            ("perplexity of the base", it.base_perplexity, Some(it.base_perplexity_error)),
            ("ratio of the two", it.perplexity_ratio, Some(it.perplexity_ratio_error)),
            ("KL divergence, mean", it.kl_mean, Some(it.kl_mean_error)),
            ("KL divergence, median", it.kl_median, None),
            ("KL divergence, 90th percentile", it.kl_p90, None),
            ("KL divergence, 99th percentile", it.kl_p99, None),
            ("KL divergence, largest", it.kl_max, None),
            ("same top token", it.top1_agreement, Some(it.top1_agreement_error)),
        ]
    });
    for (name, value, error) in own.into_iter().chain(compared) {
        table.push([
            name.into(),
            format!("{value:.5}"),
            error.map(|error| format!("{error:.5}")).unwrap_or_default(),
        ]);
    }
    table
}
