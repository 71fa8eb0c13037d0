//! Measurements run in a process of their own, so that their peak memory is theirs and a crash is
//! only a row.

use std::process::Command;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokscope_engine::Kernels;
use tokscope_engine::measure::Ceilings;

use super::cell::{Cell, Measurement};
use super::process;
use crate::console;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Measure(Cell),
    Ceilings { threads: usize },
}

pub fn measure(cell: &Cell) -> Result<Measurement> {
    ask(&Request::Measure(cell.clone()))
}

/// With the best kernel set, whichever the sweep uses: the limits are the machine's.
pub fn ceilings(threads: usize) -> Result<Ceilings> {
    ask(&Request::Ceilings { threads })
}

fn ask<T: DeserializeOwned>(request: &Request) -> Result<T> {
    let mut command = Command::new(std::env::current_exe()?);
    let running = process::start(command.arg("worker").arg(serde_json::to_string(request)?))?;
    Ok(serde_json::from_slice(&running.finish()?.output)?)
}

/// The other end of `ask`.
pub fn answer(request: &str) -> Result<()> {
    match serde_json::from_str(request)? {
        Request::Measure(cell) => console::print_json(&cell.measure()?),
        Request::Ceilings { threads } => {
            console::print_json(&Ceilings::measure(Kernels::default(), threads)?)
        }
    }
}
