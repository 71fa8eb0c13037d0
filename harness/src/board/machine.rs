//! What a machine, and the binary on it, say about themselves.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokscope_engine::{EngineOptions, Kernels};

use super::job::Job;
use crate::linux::Linux;
use crate::storage;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub description: String,
    pub cores: usize,
    pub memory_bytes: Option<usize>,
    pub emulated: bool,
    /// The fastest set.
    pub kernels: String,
    pub commit: Option<String>,
    pub binary_hash: String,
    pub out_of_memory_kills: Option<u64>,
}

/// Asks a worker about its machine.
#[derive(Serialize, Deserialize)]
pub struct Describe;

impl Job for Describe {
    const NAME: &str = "describe";
    const IS_QUESTION: bool = true;
    const RUNS_ALONE: bool = false;
    type Reply = Machine;

    fn run(self) -> Result<Machine> {
        let linux = Linux::default();
        Ok(Machine {
            description: describe(),
            cores: EngineOptions::default().threads,
            memory_bytes: linux.total_memory(),
            emulated: is_emulated(&linux),
            kernels: Kernels::default().name().into(),
            commit: option_env!("TOKSCOPE_COMMIT").map(str::to_owned),
            binary_hash: storage::hash_file(&crate::host::own_file()?)?,
            out_of_memory_kills: linux.out_of_memory_kills(),
        })
    }
}

pub fn describe() -> String {
    let linux = Linux::default();
    let cpu = |key| linux.field("proc/cpuinfo", key);
    let name = linux.text("proc/device-tree/model").or_else(|| cpu("model name"));
    // Virtual machines often give just a brand as the name, and ARM servers none.
    let generation = match (cpu("cpu family").zip(cpu("model")), cpu("CPU part")) {
        (Some((family, model)), _) => format!(" (family {family}, model {model})"),
        (_, Some(part)) => format!(" (part {part})"),
        _ => String::new(),
    };
    format!(
        "{}{generation}, {} cores, {} {}",
        name.unwrap_or_else(|| "an unknown CPU".into()),
        EngineOptions::default().threads,
        std::env::consts::ARCH,
        std::env::consts::OS
    )
}

fn is_emulated(linux: &Linux) -> bool {
    let cpu = |key| linux.field("proc/cpuinfo", key);
    // An emulator of one process changes what `uname` says, but not this file.
    let foreign_kernel = linux.text("proc/sys/kernel/arch").is_some_and(|arch| {
        ["x86_64", "aarch64"].contains(&arch.as_str()) && arch != std::env::consts::ARCH
    });
    let foreign_cpu = cfg!(target_arch = "aarch64") && cpu("vendor_id").is_some();
    let is_qemu = [
        linux.field("proc/self/status", "Name").is_some_and(|name| name.starts_with("qemu")),
        linux.text("proc/device-tree/model").is_some_and(|name| name == "linux,dummy-virt"),
        cpu("model name").is_some_and(|name| name.contains("QEMU TCG")),
        cpu("CPU implementer").is_some_and(|maker| maker == "0x00"),
    ];
    foreign_kernel || foreign_cpu || is_qemu.contains(&true)
}
