//! Several ranks, under the real mpirun.

#[cfg(feature = "mpi")]
mod bench;
#[cfg(feature = "mpi")]
mod launch;
#[cfg(all(feature = "mpi", target_os = "linux"))]
mod serving;
#[cfg(feature = "mpi")]
mod sharding;

use crate::support::Sandbox;

#[test]
fn one_rank_needs_no_mpi_and_more_need_mpirun_or_the_feature() {
    let sandbox = Sandbox::new();
    sandbox.run_line("run -p Once -n 2 --pipeline-parallel 1 --tensor-parallel 1").with_status(0);
    let fix = if cfg!(feature = "mpi") { "mpirun -n 2" } else { "--features mpi" };
    for line in [
        "run -p Once --tensor-parallel 2",
        "serve --prefill-workers 1",
        "bench --pipeline-parallel 1,2",
    ] {
        let mut command = sandbox.command(&Vec::from_iter(line.split(' ')));
        command.env("HOME", sandbox.path("")).env("TMPDIR", sandbox.path(""));
        crate::support::finish(&mut command).refused_for(fix);
    }
}
