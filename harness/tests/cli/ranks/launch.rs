//! Starts jobs with Open MPI's or MPICH's mpirun.

use std::process::Command;

use serde_json::Value;

use crate::support::{Finished, Sandbox, finish};

pub const TOKSCOPE: &str = env!("CARGO_BIN_EXE_tokscope");

/// Each program is a number of ranks and their command line, whose words have no spaces.
pub fn mpirun(sandbox: &Sandbox, programs: &[(usize, String)]) -> Command {
    let mut command = Command::new("mpirun");
    command.current_dir(sandbox.path("")).env_clear().args(["--bind-to", "none"]);
    command.envs(sandbox.command(&[]).get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.env("PATH", std::env::var_os("PATH").unwrap());
    command.env("HOME", sandbox.path("")).env("TMPDIR", sandbox.path(""));
    command.envs([
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
        // Looking for network cards would take most of each test's time.
        ("OMPI_MCA_pml", "ob1"),
        ("OMPI_MCA_btl", "self,vader"),
    ]);
    for (index, (ranks, line)) in programs.iter().enumerate() {
        command.args((index > 0).then_some(":")).args(["-n", &ranks.to_string()]);
        command.args(line.split_whitespace());
    }
    command
}

pub fn run(sandbox: &Sandbox, ranks: usize, line: &str) -> Finished {
    finish(&mut mpirun(sandbox, &[(ranks, format!("{TOKSCOPE} {line}"))]))
}

/// It parses only if no rank but one has printed.
#[track_caller]
pub fn json(finished: Finished, status: i32) -> Value {
    serde_json::from_str(&finished.with_status(status).out).unwrap()
}

pub fn layout(pipeline: usize, tensor: usize) -> (usize, String) {
    (pipeline * tensor, format!("--pipeline-parallel {pipeline} --tensor-parallel {tensor}"))
}
