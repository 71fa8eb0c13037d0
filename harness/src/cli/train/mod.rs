mod data;
mod progress;
mod rewards;
mod rollout_log;
mod scorer;
mod settings;
mod summary;

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use itertools::Itertools;
use tokscope_base::run_folder::{LOSS_PLOT, RECORD};
use tokscope_engine::Error;
use tokscope_engine::internal::{ADAPTER_CONFIG, AtomicFile};
use tokscope_train::{
    Backprop, Dataset, Ending, Event, Method, Optimizer, Options, TEMPLATE, train,
};

use super::Outcome;
use super::ingest::Reading;
use super::options::{Arithmetic, ModelChoice, within};
use super::template::TextChoice;
use crate::models::{self, Located};
use crate::report::loss;
use crate::{allocator, compute, console, shutdown};
use progress::Progress;
use rewards::RewardChoice;
use settings::Settings;

/// What full tuning writes of a quantized model.
const GGUF: &str = "model.gguf";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelChoice,
    /// Files, folders or hub data sets, as `ingest` reads them. For grpo and the scorers, JSON Lines of tasks
    #[arg(long, required = true, value_name = "PATH", num_args = 1..)]
    data: Vec<PathBuf>,
    /// The folder for the adapter or the model. The same command resumes a run that was stopped
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Examples for validation, in place of a share of the data
    #[arg(long, value_name = "PATH", num_args = 1..)]
    validation_data: Vec<PathBuf>,
    /// The split of a hub data set for validation: of --validation-data, or else of --data
    #[arg(long, value_name = "NAME", conflicts_with = "validation")]
    validation_split: Option<String>,
    /// The most tokens in a sequence. A longer text is split, and a longer conversation loses its
    /// end [default: 1024; for grpo, the model's context length]
    #[arg(short, long, value_name = "N")]
    context: Option<usize>,
    /// Join each prompt and its completion into one text, without the chat template
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    text: TextChoice,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Threads [default: the cores that this process may use]
    #[arg(short, long, value_parser = within(1..=1024))]
    threads: Option<usize>,
    #[command(flatten)]
    arithmetic: Arithmetic,
    /// Only cpu: a GPU has no backward pass
    #[arg(long, default_value_t, hide_default_value = true)]
    device: tokscope_engine::Device,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    rewards: RewardChoice,
    #[command(flatten)]
    reading: Reading,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let Arguments { output, arithmetic, settings, .. } = arguments;
    let mut options = settings.options()?;
    let grpo = arguments.rewards.options(options.method)?;
    options.engine = compute::engine_options(
        arguments.threads,
        arithmetic.kernels.as_deref(),
        arithmetic.exact,
    )?;
    options.engine.device = arguments.device;
    Backprop::check_device(&options.engine)?;
    let located = arguments.model.locate()?;
    options.base_name = Some(located.weights_name.clone());
    options.template = located.adapters_template();
    ensure!(
        located.model.adapter().is_none() || !settings.shapes_an_adapter(),
        "the adapter is trained further as it is; leave out --rank, --alpha and --targets, or name its base model alone"
    );
    Backprop::check(&located.model)?;
    if options.method == Method::Full {
        // Each weight, its gradient, and the optimizer's moments.
        let copies = if options.optimizer == Optimizer::AdamW { 4 } else { 3 };
        models::check_memory(&located.model, copies, "full tuning", "use --method lora")?;
    }
    arguments.check_output(&located)?;
    if located.path().is_none() {
        console::note("the base is the built-in model, a toy; name another as in `train MODEL`");
    }
    if [ADAPTER_CONFIG, "config.json", GGUF].iter().any(|it| output.join(it).exists()) {
        console::warn(format_args!(
            "{} holds an earlier run's result, which is replaced when this run ends",
            output.display()
        ));
    }
    let (dataset, used_default_template) = match options.method {
        Method::Grpo => (None, false),
        Method::Scorer(unit) => {
            (Some(scorer::dataset(arguments, &located, unit, (&options, &grpo))?), false)
        }
        _ => arguments.dataset(&located).map(|(dataset, used)| (Some(dataset), used))?,
    };
    let counts = dataset.as_ref().map(Dataset::counts);
    counts.into_iter().for_each(data::show_counts);
    if let Method::Scorer(_) = options.method {
        // Its data has been split by prompts already.
        options.validation = Some(0.0);
    }
    // The tokenizer took tens of MiB, in pieces too small for activations.
    allocator::trim();

    let mut progress = Progress::new(options.method);
    let on_event = |event: Event<'_>| {
        if let Event::Started { .. } = event {
            shutdown::leave_to_training();
        }
        progress.show(event);
        if shutdown::was_interrupted() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    let outcome = match dataset {
        Some(dataset) => train(&located.model, dataset, &options, output, on_event),
        None => rewards::train(arguments, &located, (&options, &grpo), on_event)?,
    };
    progress.finish();
    let plotted = outcome.as_ref().unwrap_or(&progress.latest);
    if plotted.steps() > 0 {
        AtomicFile::write(&output.join(LOSS_PLOT), loss::svg(&located.title(), plotted)?)?;
    }
    let outcome = match outcome {
        Err(Error::Hook { name, cause }) => {
            console::error(format_args!("{name}: {cause}"));
            return Ok(Outcome::Failed);
        }
        other => other?,
    };
    if outcome.ending == Ending::Unfinished {
        console::note(format_args!(
            "stopped with a checkpoint after step {}; the same command resumes",
            outcome.steps()
        ));
        shutdown::end_as_interrupted();
    }
    summary::warnings(&outcome, &options).into_iter().for_each(console::warn);
    let template = arguments.template_to_name(used_default_template).map(|(reason, name)| {
        let flag = format!("--template={name}");
        console::warn(format_args!("{reason}; run it with {}", console::shell_word(&flag)));
        flag
    });
    match arguments.json {
        true => summary::print_json(&outcome, output, counts)?,
        false => summary::print(
            &outcome,
            output,
            &arguments.command_to_try(&located, &options, template),
        )?,
    }
    Ok(Outcome::Passed)
}

impl Arguments {
    fn check_output(&self, located: &Located) -> Result<()> {
        let real = self.output.canonicalize().ok();
        // Once it holds a run it is skipped as data, so a resumed run would miss its other files.
        let mut entries = self.output.read_dir().into_iter().flatten().flatten();
        let has_data = !self.output.join(RECORD).exists()
            && entries.any(|it| !it.file_name().to_string_lossy().starts_with('.'));
        let is_read = |source: PathBuf| {
            real.as_ref().is_some_and(|it| *it == source || has_data && it.starts_with(source))
        };
        let sources = self.data.iter().chain(&self.validation_data);
        ensure!(
            !sources.filter_map(|it| it.canonicalize().ok()).any(is_read),
            "{}: the data is read from there; name another folder for the output",
            self.output.display()
        );
        for it in [located].into_iter().chain(located.base.as_deref()) {
            tokscope_train::claim(&self.output, &it.model, self.settings.method)?;
        }
        Ok(())
    }

    /// A template that was trained with, and that the result would not run with: why, and its name.
    fn template_to_name(&self, used_default: bool) -> Option<(&'static str, String)> {
        let file = self.output.join(TEMPLATE);
        if self.text.template.is_some() {
            None
        } else if file.exists() && self.output.join(GGUF).exists() {
            let reason = "the result has the base model's chat template, not the adapter's";
            Some((reason, file.display().to_string()))
        } else {
            let reason = "the model has no chat template, so it has learnt the one called default";
            used_default.then(|| (reason, "default".into()))
        }
    }

    /// With what the result does not record.
    fn command_to_try(
        &self,
        located: &Located,
        options: &Options,
        template: Option<String>,
    ) -> String {
        let is_quantized_here = located.base.is_some() && options.method != Method::Full;
        let quant = is_quantized_here.then(|| format!(":{}", located.model.quant_label()));
        let model = format!("{}{}", self.output.display(), quant.unwrap_or_default());
        if let Method::Scorer(_) = options.method {
            let scorer = console::shell_word(&format!("model:{model}"));
            return format!(
                "tokscope eval MODEL --tasks FILE --best-of-n 8 --scorer {scorer} --against plain"
            );
        }
        let system = self.rewards.system.iter().map(|text| format!("--system={text}"));
        let raw = self.raw.then(|| ["-p".into(), "PROMPT".into()]);
        let flags = self.text.flags().into_iter().chain(template).chain(system);
        let words = [model].into_iter().chain(flags).chain(raw.into_iter().flatten());
        format!("tokscope run {}", words.map(|it| console::shell_word(&it)).join(" "))
    }
}
