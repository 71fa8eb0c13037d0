//! What a peer's program can do, from the flags that its `--help` lists.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Program, run};
use crate::board::job::Job;

/// The default is a program that lists nothing, and is taken for llama.cpp's llama-bench.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Abilities {
    flags: Vec<String>,
    /// Tools of the same build.
    pub perplexity: Option<Program>,
    pub sweep_bench: Option<Program>,
}

impl Abilities {
    pub fn lists(&self, flag: &str) -> bool {
        self.flags.iter().any(|listed| listed == flag)
    }

    /// A script around llama-bench may list only a few flags, and still take all.
    pub fn lacks(&self, flag: &str) -> bool {
        self.lists("--n-prompt") && !self.lists(flag)
    }

    /// ik_llama.cpp's llama-bench, which has `-gp` in place of `-d`, and warms up on one token.
    pub fn is_ik(&self) -> bool {
        self.lists("-gp") && !self.lists("-d")
    }

    /// It runs its own export of the original checkpoint, and not our file.
    pub fn exports(&self) -> bool {
        self.lists("--checkpoint") && self.lists("--export-only")
    }
}

#[derive(Serialize, Deserialize)]
pub struct AskAbilities {
    pub program: Program,
    pub time_limit: Duration,
}

impl Job for AskAbilities {
    const NAME: &str = "abilities";
    const RUNS_ALONE: bool = false;
    type Reply = Abilities;

    fn run(self) -> Result<Abilities> {
        let help = run(self.program.command().arg("--help"))?.output;
        let words = help.split(|c: char| c.is_whitespace() || ",[]".contains(c));
        Ok(Abilities {
            flags: words.filter(|word| word.starts_with('-')).map(Into::into).collect(),
            perplexity: self.program.sibling("llama-perplexity"),
            sweep_bench: self.program.sibling("llama-sweep-bench"),
        })
    }

    fn time_limit(&self) -> Duration {
        self.time_limit
    }
}
