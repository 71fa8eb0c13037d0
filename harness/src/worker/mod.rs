//! One job in a process of its own, here or on a board, so that its peak memory is its own and a
//! crash is only a row.
//!
//! The request is one line of JSON on standard input, which then stays open: its end means that the
//! asker is gone, and ends the worker. The answer is a line that starts with [`REPLY`].

pub mod process;

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokscope_engine::Kernels;
use tokscope_engine::measure::{Ceilings, ColdPool, KernelCase};

use crate::bench::cell::Cell;
use crate::bench::peer;
use crate::board::comparison;
use crate::board::files::{self, Item};
use crate::board::machine::Machine;
use crate::board::verification::Verification;
use crate::gate::Comparison;
use crate::{console, engine_options, shutdown};

/// Sets the answer apart from what a login shell prints.
pub const REPLY: &str = "tokscope-reply ";
/// Change it with any request or answer.
pub const PROTOCOL: u64 = 4;

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub protocol: u64,
    pub request: Request,
    /// Wait until no other such job is running in this folder.
    pub alone: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Describe,
    /// With the best kernel set, whichever the sweep uses: the limits are the machine's.
    Ceilings {
        threads: usize,
    },
    Measure(Cell),
    Peer {
        program: PathBuf,
        cell: Cell,
        flash_attention: bool,
    },
    /// Runs a kernel case once, for a tool that follows its instructions.
    Kernel {
        set: String,
        case: String,
    },
    Verify(Verification),
    Gate(Box<Comparison>),
    /// How much of each file is here.
    Held(Vec<Item>),
    /// The file's bytes from `offset` on follow the request.
    Receive {
        item: Item,
        offset: u64,
    },
}

impl Request {
    pub fn time_limit(&self) -> Duration {
        match self {
            Self::Measure(cell) | Self::Peer { cell, .. } => cell.method.time_limit(),
            Self::Describe | Self::Ceilings { .. } => Duration::from_secs(120),
            _ => Duration::from_secs(24 * 3600),
        }
    }
}

pub fn serve() -> Result<()> {
    let mut line = String::new();
    std::io::stdin().read_line(&mut line)?;
    let order: serde_json::Value = serde_json::from_str(&line).context("expected a request")?;
    ensure!(
        order["protocol"] == PROTOCOL,
        "the board's binary is from another version of tokscope; build it again with `cargo build-pi`"
    );
    let Order { request, alone, .. } = serde_json::from_value(order)?;
    if !matches!(request, Request::Receive { .. }) {
        give_up_after("the runner is gone".into(), || {
            let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        });
    }
    let lock = alone.then(|| File::create("lock")).transpose()?;
    // Some file systems have no locks, which is no reason to stop.
    let _ = lock.as_ref().map(File::lock);
    let limit = request.time_limit();
    let complaint = format!("timed out after {} s; raise --time-limit", limit.as_secs());
    give_up_after(complaint, move || std::thread::sleep(limit));
    // If memory runs out, it should cost this process and not the board's sshd.
    #[cfg(target_os = "linux")]
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");

    match request {
        Request::Describe => reply(Machine::this()?),
        Request::Ceilings { threads } => reply(Ceilings::measure(Kernels::default(), threads)?),
        Request::Measure(cell) => reply(cell.measure()?),
        Request::Peer { program, cell, flash_attention } => {
            reply(peer::sample(&program, &cell, flash_attention)?)
        }
        Request::Kernel { set, case } => {
            let case = KernelCase::all(&ColdPool::default())
                .into_iter()
                .find(|found| found.name() == case);
            let options = engine_options(Some(1), Some(&set), false)?;
            reply(case.context("no such kernel case")?.prepare(&options)?.run(1).len())
        }
        Request::Verify(verification) => reply(verification.run()?),
        Request::Gate(job) => reply(comparison::run_here(*job)?),
        Request::Held(items) => reply(items.iter().map(files::held).collect::<Vec<_>>()),
        Request::Receive { item, offset } => {
            reply(files::receive(&item, offset, std::io::stdin())?)
        }
    }
}

fn reply(answer: impl Serialize) -> Result<()> {
    console::print_line(format_args!("\n{REPLY}{}", serde_json::to_string(&answer)?))
}

fn give_up_after(reason: String, wait: impl FnOnce() + Send + 'static) {
    std::thread::spawn(move || {
        wait();
        shutdown::fail(reason);
    });
}
