//! The options that say where and how the engine computes.

use anyhow::{Result, ensure};
use clap::Args;
use tokscope_engine::{Device, Engine, EngineOptions, KvType, Model};

use super::within;
use crate::{cluster, compute, console};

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
