//! Keeps both builds on one core. Two cores of a shared machine can differ by tens of percent.

pub use system::{Pin, current_cpu};

#[cfg(target_os = "linux")]
mod system {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

    pub fn current_cpu() -> Option<usize> {
        Some(sched_getcpu())
    }

    /// Holds the calling thread on a core until it is dropped. A refusal only costs precision.
    pub struct Pin(Option<CpuSet>);

    impl Pin {
        pub fn to(cpu: Option<usize>) -> Self {
            Self(cpu.filter(|&cpu| cpu < CpuSet::MAX_CPU).and_then(|cpu| {
                let before = sched_getaffinity(None).ok()?;
                let mut only = CpuSet::new();
                only.set(cpu);
                sched_setaffinity(None, &only).ok().map(|()| before)
            }))
        }
    }

    impl Drop for Pin {
        fn drop(&mut self) {
            let _ = self.0.map(|before| sched_setaffinity(None, &before));
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub fn current_cpu() -> Option<usize> {
        None
    }

    pub struct Pin;

    impl Pin {
        pub fn to(_: Option<usize>) -> Self {
            Self
        }
    }
}
