//! Options that several commands share.

use std::path::PathBuf;

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{ArgGroup, Args};
use tokscope_engine::{
    Device, Engine, EngineOptions, Error, KvType, Model, SessionOptions, Tokenizer,
};
use tokscope_hub::internal::context_warning;

use super::Outcome;
use crate::models::draft::DraftSpec;
use crate::models::{self, Located, ModelSpec};
use crate::outputs::folder::{self, Kind};
use crate::report::verdict::Rendered;
use crate::{cluster, compute, console};
use tokscope_verify::Report;

pub fn within(range: std::ops::RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

/// The id of a model that is named without -m.
pub const BARE_MODEL: &str = "bare_model";
/// The group of the two ways to name a model, of which a command takes one.
pub const ANY_MODEL: &str = "any_model";

#[derive(Args)]
#[command(group = ArgGroup::new(ANY_MODEL).args([BARE_MODEL, "model"]))]
pub struct ModelChoice {
    /// A .gguf, .safetensors or packed file, a Hugging Face folder, or a hub id (owner/name); append
    /// :QUANT to quantize it [default: the built-in model]
    #[arg(value_name = "MODEL")]
    bare_model: Option<String>,
    /// The model, as an option
    #[arg(short, long)]
    model: Option<String>,
    /// A branch, tag or commit of a hub id; the same as owner/name@REVISION
    #[arg(long, requires = ANY_MODEL)]
    revision: Option<String>,
    /// Apply a PEFT LoRA adapter, from a folder or a hub id; the same as MODEL+DIR
    #[arg(long, value_name = "DIR")]
    lora: Option<String>,
}

impl ModelChoice {
    pub fn spec(&self) -> Result<ModelSpec> {
        let name = self.bare_model.as_deref().or(self.model.as_deref());
        if let (None, Some(adapter)) = (name, &self.lora) {
            let word = crate::console::shell_word(adapter);
            crate::console::note(format_args!(
                "--lora is applied to the built-in model; for the base that it names, give {word} as the model"
            ));
        }
        let spec = name.unwrap_or(models::BUILTIN_NAME).parse::<ModelSpec>()?;
        let spec = match &self.revision {
            Some(revision) => spec.at_revision(revision).context("--revision")?,
            None => spec,
        };
        match &self.lora {
            Some(adapter) => spec.with_adapter(adapter).context("--lora"),
            None => Ok(spec),
        }
    }

    pub fn is_given(&self) -> bool {
        self.bare_model.is_some() || self.model.is_some() || self.lora.is_some()
    }

    /// Whether the word in the model's place is unlike a path, as in `run "Tell a story."`.
    pub fn may_be_prompt(&self) -> bool {
        self.bare_model.as_ref().is_some_and(|it| it.contains(' ') || !it.contains(['/', '.']))
    }

    pub fn locate(&self) -> Result<Located> {
        models::locate(&self.spec()?)
    }
}

#[derive(Args)]
pub struct ModelList {
    /// Models: files, folders or hub ids [default: the built-in model]
    #[arg(value_name = "MODEL", conflicts_with = "models")]
    bare_models: Vec<String>,
    /// The models, as an option
    #[arg(short, long = "model", value_name = "A,B")]
    models: Vec<String>,
}

impl ModelList {
    /// From lists with commas. A path may have a comma of its own.
    pub fn names(&self) -> Vec<String> {
        let is_path = |list: &str| {
            Path::new(list).exists()
                || list
                    .rsplit_once(':')
                    .is_some_and(|(path, quant)| !quant.contains(',') && Path::new(path).exists())
        };
        let names = self.bare_models.iter().chain(&self.models).flat_map(|list| {
            if is_path(list) { vec![list.as_str()] } else { list.split(',').collect() }
        });
        names.map(str::to_owned).collect()
    }
}

#[derive(Args)]
pub struct Arithmetic {
    /// The kernel set, such as scalar, avx2 or neon [default: the fastest for this CPU]
    #[arg(long, value_name = "NAME")]
    pub kernels: Option<String>,
    /// Round neither activations nor the KV cache
    #[arg(long)]
    pub exact: bool,
}

#[derive(Args)]
pub struct Place {
    /// Where to run: cpu, gpu, or gpu:N as `tokscope devices` lists them [default: cpu]
    #[arg(long)]
    pub device: Option<Device>,
    /// The most of the GPU's memory to use; layers that do not fit run on the CPU [default: all that is free]
    #[arg(long, value_name = "MIB", value_parser = within(1..=1 << 30))]
    gpu_memory: Option<usize>,
}

impl Place {
    pub fn is_given(&self) -> bool {
        self.device.is_some() || self.gpu_memory.is_some()
    }

    /// Whether it asks for anything but the CPU.
    pub fn wants_gpu(&self) -> bool {
        self.device.is_some_and(|it| it != Device::Cpu) || self.gpu_memory.is_some()
    }

    pub fn gpu_bytes(&self) -> Option<usize> {
        self.gpu_memory.map(|mib| mib << 20)
    }
}

#[derive(Args)]
pub struct Compute {
    /// Threads [default: the cores that this process may use]
    #[arg(short, long, value_parser = within(1..=1024))]
    pub threads: Option<usize>,
    #[command(flatten)]
    pub arithmetic: Arithmetic,
    /// How keys and values are stored: f32, f16, q8_0, or TurboQuant's tq1 to tq4 and tq1-ip to tq4-ip.
    /// f32 also keeps float weights from being rounded to int16 [default: f16]
    #[arg(long, value_name = "TYPE")]
    pub kv_type: Option<KvType>,
    #[command(flatten)]
    pub place: Place,
}

impl Compute {
    pub fn options(&self) -> Result<EngineOptions> {
        self.options_by_default_on(Device::Cpu)
    }

    pub fn options_by_default_on(&self, device: Device) -> Result<EngineOptions> {
        let Arithmetic { kernels, exact } = &self.arithmetic;
        let mut options = compute::engine_options(self.threads, kernels.as_deref(), *exact)?;
        options.threads = self.threads.or(cluster::default_threads()).unwrap_or(options.threads);
        options.kv_type = compute::kv_type(self.kv_type, *exact)?;
        options.device = self.place.device.unwrap_or(device);
        options.gpu_memory = self.place.gpu_bytes();
        let has_gpu = options.device.adapter()?.is_some();
        ensure!(has_gpu || options.gpu_memory.is_none(), "--gpu-memory needs --device gpu");
        Ok(options)
    }

    /// A mistake here should not wait for a download.
    pub fn check(&self) -> Result<()> {
        self.options().map(drop)
    }

    /// In a job of several ranks, these options spread this model over them.
    pub fn options_for(&self, model: &Model) -> Result<EngineOptions> {
        Ok(cluster::share(model, self.options()?))
    }

    pub fn engine(&self, model: &Model) -> Result<Engine> {
        Ok(announced(Engine::new(model, &self.options_for(model)?)?))
    }
}

/// Tells the user what the engine has to say.
pub fn announced(engine: Engine) -> Engine {
    engine.spread().iter().flat_map(|it| &it.description).for_each(console::note);
    engine.warnings().iter().for_each(console::warn);
    engine
}

#[derive(Args)]
pub struct DraftChoice {
    /// Decode speculatively, with the same output: `lookup` guesses from the text so far, and any
    /// other value names a smaller model of the same family
    #[arg(long, value_name = "lookup|MODEL")]
    draft: Option<String>,
    /// Guess this many tokens, even at a loss [default: as many as pay]
    #[arg(long, value_name = "N", requires = "draft", value_parser = within(1..=64))]
    draft_tokens: Option<usize>,
}

impl DraftChoice {
    pub fn is_given(&self) -> bool {
        self.draft.is_some()
    }

    pub fn apply(&self, options: &mut SessionOptions) -> Result<()> {
        options.draft =
            self.draft.as_deref().map(|name| DraftSpec::parse(name)?.open()).transpose()?;
        options.draft_tokens = self.draft_tokens;
        Ok(())
    }
}

#[derive(Args)]
pub struct ContextChoice {
    /// The most tokens in a prompt and its answer [default: the model's context length]
    #[arg(short, long, value_name = "N", value_parser = within(1..=1 << 31))]
    context: Option<usize>,
}

impl ContextChoice {
    pub fn of(&self, model: &Model) -> usize {
        context_of(model, self.context)
    }
}

pub fn context_of(model: &Model, given: Option<usize>) -> usize {
    context_warning(model, given).inspect(|warning| console::warn(warning));
    given.unwrap_or(model.config().context_length)
}

#[derive(Args)]
pub struct TokenizerChoice {
    /// A tokenizer.json, its folder, a GGUF file, or a hub id; -tok also works [default: the model's own]
    #[arg(long, value_name = "ID_OR_FILE")]
    pub tokenizer: Option<String>,
}

impl TokenizerChoice {
    /// The tokenizer that the flag names, or else the model's own.
    pub fn of(&self, model: &Located) -> Result<Tokenizer> {
        self.or_else(|| model.tokenizer())
    }

    pub fn or_else(&self, own: impl FnOnce() -> Result<Tokenizer>) -> Result<Tokenizer> {
        match &self.tokenizer {
            Some(chosen) => models::HUB.tokenizer(chosen),
            None => own().map_err(|error| with_flag(error, "--tokenizer")),
        }
    }
}

/// The libraries know no flags, so their errors get the one that fixes them here.
pub fn with_flag(error: anyhow::Error, flag: &str) -> anyhow::Error {
    let message = format!("{error:#}");
    if message.contains(flag) { error } else { anyhow!("{message} (use {flag})") }
}

pub fn with_context_flag(error: anyhow::Error, can_grow: bool) -> anyhow::Error {
    match error.downcast_ref() {
        Some(Error::ContextFull { .. }) if can_grow => {
            anyhow!("{error}, or set a larger context with -c")
        }
        _ => error,
    }
}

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

/// The options that would choose the same arithmetic again.
pub fn compute_flags(engine: &Engine) -> String {
    let EngineOptions { kernels, threads, kv_type, exact, device, gpu_memory, .. } =
        engine.options();
    let unusual = if *exact {
        " --exact".into()
    } else if *kv_type != KvType::default() {
        format!(" --kv-type {kv_type}")
    } else {
        String::new()
    };
    let place = match gpu_memory {
        _ if *device == Device::Cpu => String::new(),
        Some(bytes) => format!("--device {device} --gpu-memory {} ", bytes >> 20),
        None => format!("--device {device} "),
    };
    format!("{place}--kernels {} -t {threads}{unusual}", kernels.name())
}

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct TraceInput {
    /// The text to run
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// Token ids instead, which need no tokenizer
    #[arg(long, value_name = "1,2,3", group = "input", value_delimiter = ',')]
    pub tokens: Vec<u32>,
    /// Positions for the last few tokens, so that a short trace reaches far ones
    #[arg(long, value_name = "4000,4001", value_delimiter = ',')]
    pub last_positions: Vec<u32>,
    #[command(flatten)]
    pub tokenizer: TokenizerChoice,
}
