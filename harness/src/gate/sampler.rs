//! tokscope's own end of the protocol.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokscope_engine::internal::{Bytes, replaced_shaders};
use tokscope_engine::measure::{ColdPool, KernelCase, PreparedCase};
use tokscope_engine::{Adapter, Device, Kernels, Model};
use tokscope_gate::protocol::{Ask, CaseInfo, Catalogue, GPU_SET, Setup, Timed, VERSION};

use super::pinning::Pin;
use crate::{compute, console};

pub fn serve() -> Result<()> {
    let mut lines = std::io::stdin().lines();
    let setup = lines.next().transpose()?.unwrap_or_default();
    let setup: serde_json::Value =
        serde_json::from_str(&setup).context("this command is for `tokscope gate` to call")?;
    if setup["protocol"] != VERSION {
        return answer(&serde_json::json!({ "protocol": VERSION }));
    }
    let setup: Setup = serde_json::from_value(setup)?;
    let pool =
        setup.pool.as_deref().map(Bytes::map).transpose()?.map(ColdPool::of).unwrap_or_default();
    let device = setup.device.as_deref().map_or(Ok(Device::Cpu), str::parse)?;
    let adapter = device.adapter()?;
    let mut cases = match adapter {
        #[cfg(feature = "gpu")]
        Some(_) => KernelCase::all_on_gpu(),
        _ => KernelCase::all(&pool),
    };
    if let Some(path) = &setup.model {
        cases.extend(KernelCase::of_model("given-model", &Model::open(path)?));
    }
    answer(&catalogue(&cases, adapter.as_ref()))?;

    let mut current: Option<(PreparedCase, Pin)> = None;
    for line in lines {
        match serde_json::from_str(&line?)? {
            Ask::Prepare { set, case, output } => {
                // Helper threads must not inherit the pin.
                drop(current.take());
                let case = cases.iter().find(|known| known.name() == case);
                let set = adapter.is_none().then_some(set.as_str());
                let mut options = compute::engine_options(Some(setup.threads), set, setup.exact)?;
                options.device = device;
                let mut prepared = case.context("no such case")?.prepare(&options)?;
                let pin = Pin::to(setup.cpu);
                let (values, _) = prepared.try_run(1)?;
                answer(&if output { values } else { &[] })?;
                current = Some((prepared, pin));
            }
            Ask::Time { warm, times, position } => {
                pool.seek(position);
                let (prepared, _) = current.as_mut().context("no case is prepared")?;
                black_box(prepared.try_run(warm)?);
                let started = Instant::now();
                let on_gpu = sampled_runs(prepared, times)?;
                let nanoseconds = on_gpu.unwrap_or_else(|| started.elapsed()).as_nanos() as u64;
                answer(&Timed { nanoseconds, position: pool.position() })?;
            }
        }
    }
    Ok(())
}

/// Its name is part of the protocol.
#[inline(never)]
fn sampled_runs(prepared: &mut PreparedCase, times: u64) -> Result<Option<Duration>> {
    Ok(black_box(prepared.try_run(times)?).1)
}

fn catalogue(cases: &[KernelCase], adapter: Option<&Adapter>) -> Catalogue {
    let describe = |case: &KernelCase| CaseInfo {
        name: case.name().into(),
        threaded: case.is_threaded(),
        tolerance: case.tolerance(),
    };
    Catalogue {
        protocol: VERSION,
        commit: option_env!("TOKSCOPE_COMMIT").map(str::to_owned),
        sets: match adapter {
            Some(it) => vec![format!("{GPU_SET}{}", if it.emulated { "-emulated" } else { "" })],
            None => Kernels::available().iter().map(|set| set.name().into()).collect(),
        },
        adapter: adapter.map(|it| {
            let shaders = replaced_shaders().ok().flatten().map(|warning| format!("; {warning}"));
            it.caveat().unwrap_or_else(|| it.to_string()) + &shaders.unwrap_or_default()
        }),
        cases: cases.iter().map(describe).collect(),
    }
}

fn answer(value: &impl serde::Serialize) -> Result<()> {
    console::print_line(serde_json::to_string(value)?)
}
