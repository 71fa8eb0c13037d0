//! How a model is loaded.

use serde::Deserialize;
use tokscope_engine::{EngineOptions, KvType, SessionOptions};

use crate::error::{Error, Result};
use crate::json;

const MOST_THREADS: usize = 1024;

/// The settings of [`Llm::open`](crate::Llm::open). Each means what the command's flag of that name does.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LoadOptions {
    threads: Option<usize>,
    kernels: Option<String>,
    exact: bool,
    kv_type: Option<String>,
    device: Option<String>,
    /// In MiB.
    gpu_memory: Option<usize>,
    context: Option<usize>,
    max_batch: Option<usize>,
    pub(crate) lora: Option<String>,
    pub(crate) draft: Option<String>,
    pub(crate) tokenizer: Option<String>,
    pub(crate) template: Option<String>,
    pub(crate) offline: bool,
}

impl LoadOptions {
    /// Reads an object with any of `threads`, `kernels`, `exact`, `kv_type`, `device`, `gpu_memory`,
    /// `context`, `max_batch`, `lora`, `draft`, `tokenizer`, `template` and `offline`.
    pub fn from_json(json: &str) -> Result<Self> {
        json::parse("the options", json)
    }

    pub(crate) fn engine(&self) -> Result<EngineOptions> {
        let mut options = EngineOptions::default();
        if let Some(threads) = self.threads {
            if !(1..=MOST_THREADS).contains(&threads) {
                let problem = format!("`threads` is {threads}, expected 1 to {MOST_THREADS}");
                return Err(Error::argument(problem));
            }
            options.threads = threads;
        }
        if let Some(name) = &self.kernels {
            options.kernels = name.parse()?;
        }
        if let Some(name) = &self.kv_type {
            options.kv_type = name.parse()?;
            if self.exact && options.kv_type != KvType::F32 {
                return Err(Error::argument(format!(
                    "`exact` keeps the KV cache in f32, but `kv_type` is {name}; give only one of the two"
                )));
            }
        }
        if let Some(name) = &self.device {
            options.device = name.parse()?;
        }
        options.gpu_memory = self.gpu_memory.map(|mib| mib.saturating_mul(1 << 20));
        // Before any download.
        options.device.adapter()?;
        options.exact = self.exact;
        Ok(options)
    }

    pub(crate) fn session(&self) -> SessionOptions {
        let mut options = SessionOptions::default();
        options.context = self.context;
        options.max_batch = self.max_batch.unwrap_or(options.max_batch);
        options
    }
}
