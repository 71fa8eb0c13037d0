//! One job in a process of its own, here or on a board, so that its peak memory is its own and a
//! crash is only a row.

pub mod verification;

use std::fs::File;

use anyhow::{Context, Result, bail, ensure};

use crate::bench::cell::Cell;
use crate::bench::limit::{MeasureCeilings, MeasureGpu};
use crate::bench::peer::abilities::AskAbilities;
use crate::bench::peer::sample::PeerSample;
use crate::board::files::{Held, Receive};
use crate::board::job::{Job, Order, PROTOCOL, REPLY};
use crate::board::machine::Describe;
use crate::board::timed_out;
use crate::gate::binaries::Binaries;
use crate::{console, shutdown};
use verification::Verification;

pub fn serve() -> Result<()> {
    let mut line = String::new();
    std::io::stdin().read_line(&mut line)?;
    let order: serde_json::Value = serde_json::from_str(&line).context("expected a request")?;
    ensure!(
        order["protocol"] == PROTOCOL,
        "the board's binary is from another version of tokscope; build it again with `cargo build-pi`"
    );
    let order: Order = serde_json::from_value(order)?;
    match order.job_name().context("expected a request")? {
        Describe::NAME => run::<Describe>(&order),
        Held::NAME => run::<Held>(&order),
        Receive::NAME => run::<Receive>(&order),
        MeasureCeilings::NAME => run::<MeasureCeilings>(&order),
        MeasureGpu::NAME => run::<MeasureGpu>(&order),
        Cell::NAME => run::<Cell>(&order),
        AskAbilities::NAME => run::<AskAbilities>(&order),
        PeerSample::NAME => run::<PeerSample>(&order),
        Binaries::NAME => run::<Binaries>(&order),
        Verification::NAME => run::<Verification>(&order),
        other => bail!("found the request {other:.60?}, which this version does not have"),
    }
}

fn run<J: Job>(order: &Order) -> Result<()> {
    let job: J = order.job()?;
    if !J::READS_INPUT {
        give_up_after("the runner is gone".into(), || {
            let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        });
    }
    let lock = order.alone.then(|| File::create("lock")).transpose()?;
    // Some file systems have no locks, which is no reason to stop.
    let _ = lock.as_ref().map(File::lock);
    let limit = job.time_limit();
    give_up_after(timed_out(limit), move || std::thread::sleep(limit));
    // If memory runs out, it should cost this process and not the board's sshd.
    #[cfg(target_os = "linux")]
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");

    console::print_line(format_args!("\n{REPLY}{}", serde_json::to_string(&job.run()?)?))
}

fn give_up_after(reason: String, wait: impl FnOnce() + Send + 'static) {
    std::thread::spawn(move || {
        wait();
        shutdown::fail(reason);
    });
}
