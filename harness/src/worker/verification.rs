//! `verify` on a board, against a reference that was made here.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokscope_trace::Trace;
use tokscope_verify::Verifier;

use crate::board::job::Job;
use crate::report::verdict::Rendered;
use crate::{compute, models};

/// The paths are the board's.
#[derive(Clone, Serialize, Deserialize)]
pub struct Verification {
    pub title: String,
    pub model: PathBuf,
    pub base: Option<PathBuf>,
    pub reference: PathBuf,
    pub precision: String,
    pub expected_tokens: Option<Vec<u32>>,
    pub threads: Option<usize>,
    pub kernels: Option<String>,
    pub exact: bool,
    pub kv_type: tokscope_engine::KvType,
    pub device: tokscope_engine::Device,
    pub gpu_memory: Option<usize>,
    pub pages: bool,
}

impl Job for Verification {
    const NAME: &str = "verify";
    type Reply = Rendered;

    fn run(self) -> Result<Rendered> {
        let open = |name: &PathBuf| models::open(&name.to_string_lossy()).map(|it| it.model);
        let model = open(&self.model)?;
        let base = self.base.as_ref().map(open).transpose()?;
        let precision = self.precision.parse().map_err(anyhow::Error::msg)?;
        let mut trace = Trace::open(&self.reference)?.with_precision(precision);
        trace.name = "the reference".into();
        let mut options =
            compute::engine_options(self.threads, self.kernels.as_deref(), self.exact)?;
        options.kv_type = self.kv_type;
        (options.device, options.gpu_memory) = (self.device, self.gpu_memory);
        let mut verifier = Verifier::new(&model).options(options);
        if let Some(base) = &base {
            verifier = verifier.base(base);
        }
        if let Some(tokens) = self.expected_tokens {
            verifier = verifier.expected_tokens(tokens);
        }
        let report = crate::verdict::verify(&verifier, &trace)?.with_title(&self.title);
        Rendered::of(&report, self.pages)
    }
}
