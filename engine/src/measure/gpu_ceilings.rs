//! The limits that no kernel on a GPU can pass.

use tokscope_base::{Error, Result};

use crate::kernels::device::{Adapter, Device};

/// The most that a GPU can do.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct GpuCeilings {
    /// What was measured.
    pub adapter: Adapter,
    /// Bytes read from its memory.
    pub read_bytes_per_s: f64,
    /// Multiply-adds of f32 values in registers.
    pub f32_macs_per_s: f64,
    /// The least that one dispatch in a chain of them takes, with its encoding.
    pub dispatch_seconds: f64,
}

impl From<&GpuCeilings> for super::Ceilings {
    /// A GPU's kernels do all their arithmetic in f32.
    fn from(&GpuCeilings { read_bytes_per_s, f32_macs_per_s, .. }: &GpuCeilings) -> Self {
        let int8_macs_per_s = f32_macs_per_s;
        Self { read_bytes_per_s, f32_macs_per_s, int8_macs_per_s, int16_macs_per_s: None }
    }
}

impl GpuCeilings {
    /// It takes a few seconds, and up to 1 GiB of the device's memory.
    pub fn measure(device: Device) -> Result<Self> {
        match device.adapter()? {
            #[cfg(feature = "gpu")]
            Some(adapter) => probes::measure(adapter),
            _ => Err(Error::Argument(format!("found the device {device}, expected a GPU"))),
        }
    }
}

#[cfg(feature = "gpu")]
mod probes {
    use std::time::Instant;

    use super::{Adapter, GpuCeilings, Result};
    use crate::kernels::gpu::context::{Context, MIB, stage_offset};
    use crate::kernels::gpu::queue::{Launch, Queue};
    use crate::kernels::gpu::source::Source;

    /// Those of `ceilings.wgsl`.
    const THREADS: usize = 256;
    const MACS_IN_A_TURN: usize = 16;
    const READS: usize = 32;
    const TURNS: usize = 1024;
    const TRIALS: usize = 5;
    const CHAIN: usize = 256;

    pub fn measure(adapter: Adapter) -> Result<GpuCeilings> {
        let mut context = Context::open(adapter.clone(), None)?;
        // Far more than a GPU's caches hold. Software is given less, for it is slow.
        let wanted = if adapter.emulated { 16 * MIB } else { 1024 * MIB };
        let bytes = (context.available_bytes(2 * wanted)? / 2).min(adapter.binding_bytes);
        let workgroups = (bytes / (4 * READS * THREADS)).max(1);
        let threads = workgroups * THREADS;
        let filled =
            (0..READS).map(|part| (0..threads).map(|at| (at * at + part) as u32).collect());
        let weights = context.upload(4 * READS * threads, filled)?;
        let (arena, unused) =
            (context.allocate("a probe", 4 * threads)?, context.allocate("a probe", 64)?);
        let groups = [
            context.bind_batch(&arena, &unused),
            context.bind_weights(&unused, Some(&weights)),
            context.bind_cache(None),
        ];

        let mut queue = Queue::new(&mut context)?;
        // The best trial's seconds for one dispatch of a chain.
        let mut time = |reads: usize, turns: usize, workgroups: usize, chain: usize| {
            let source =
                Source::default().with_file("ceilings").with("READS", reads).with("TURNS", turns);
            let launch = Launch {
                pipeline: context.pipeline(&source)?,
                groups: groups.clone(),
                stage_offset: stage_offset(0, false),
                grid: [workgroups as u32, 1, 1],
                label: 0,
            };
            (0..TRIALS).try_fold(f64::INFINITY, |best, _| {
                let started = Instant::now();
                (0..chain).for_each(|_| queue.push(launch.clone()));
                queue.finish(&context, Vec::new(), false, |_| {})?;
                Result::Ok(best.min(started.elapsed().as_secs_f64() / chain as f64))
            })
        };
        let chain = if adapter.emulated { 1 } else { 8 };
        Ok(GpuCeilings {
            read_bytes_per_s: weights.bytes() as f64 / time(READS, 0, workgroups, chain)?,
            f32_macs_per_s: (threads * TURNS * MACS_IN_A_TURN) as f64
                / time(0, TURNS, workgroups, chain)?,
            dispatch_seconds: time(0, 0, 1, CHAIN)?,
            adapter,
        })
    }
}
