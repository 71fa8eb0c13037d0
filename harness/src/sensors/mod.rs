//! What the machine went through while a sample was taken. A sensor that is missing is `None`.

mod firmware;
pub mod judge;

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::linux::{Activity, Linux};
use firmware::Firmware;

/// Asking a Raspberry Pi's firmware starts a process, so this is seldom.
const POLL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Conditions {
    /// The highest seen.
    pub temperature_c: Option<f64>,
    /// The lowest seen.
    pub frequency_mhz: Option<f64>,
    /// Bits 0 to 3 of `vcgencmd get_throttled`, where they were set at any time.
    pub firmware_flags: Option<u32>,
    pub swapped_pages: Option<u64>,
    /// Shares of all cores' time.
    pub steal: Option<f64>,
    pub other_load: Option<f64>,
    pub joules: Option<f64>,
    pub doubts: Vec<String>,
}

/// Values of one moment.
struct Gauges {
    frequency_mhz: Option<f64>,
    watts: Option<f64>,
    temperature_c: Option<f64>,
    flags: Option<u32>,
}

pub struct Sensors {
    linux: Linux,
    firmware: Option<Firmware>,
}

impl Sensors {
    pub fn find() -> Self {
        Self { linux: Linux::default(), firmware: Firmware::find() }
    }

    /// Where this kind of CPU starts to slow itself down.
    fn hot_c(&self) -> f64 {
        if self.firmware.is_none() && cfg!(target_arch = "x86_64") { 95.0 } else { 80.0 }
    }

    fn temperature_c(&self) -> Option<f64> {
        self.firmware
            .as_ref()
            .and_then(Firmware::temperature_c)
            .or_else(|| self.linux.temperature_c())
    }

    fn flags(&self) -> Option<u32> {
        self.firmware.as_ref()?.flags()
    }

    /// Reads first the values that fall soonest after the work ends.
    fn gauges(&self) -> Gauges {
        let firmware = self.firmware.as_ref();
        Gauges {
            // When the firmware throttles, sysfs still shows the clock that was asked for.
            frequency_mhz: firmware
                .and_then(Firmware::frequency_mhz)
                .or_else(|| self.linux.frequency_mhz()),
            watts: firmware.and_then(Firmware::watts),
            temperature_c: self.temperature_c(),
            flags: self.flags(),
        }
    }

    fn watch<T>(&self, work: impl FnOnce() -> T) -> (T, Conditions) {
        let flags_before = self.flags();
        let (done, waiting) = channel::<()>();
        std::thread::scope(|scope| {
            let polled = scope.spawn(move || {
                let mut seen = Vec::new();
                while waiting.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                    seen.push(self.gauges());
                }
                seen
            });
            let before = self.linux.counters();
            let started = Instant::now();
            let result = work();
            let seconds = started.elapsed();
            let Activity { swapped_pages, steal, other_load, joules } =
                self.linux.counters().since(&before);
            let mut conditions =
                Conditions { swapped_pages, steal, other_load, joules, ..Conditions::default() };
            drop(done);
            let mut seen = polled.join().unwrap_or_default();
            // A reading from after the work would be of an idle board's power.
            let watts: Vec<f64> = seen.iter().filter_map(|gauges| gauges.watts).collect();
            let mean_watts =
                (!watts.is_empty()).then(|| watts.iter().sum::<f64>() / watts.len() as f64);
            conditions.joules =
                conditions.joules.or(mean_watts.map(|watts| watts * seconds.as_secs_f64()));
            seen.push(self.gauges());
            let all = |read: fn(&Gauges) -> Option<f64>| seen.iter().filter_map(read);
            conditions.temperature_c = all(|gauges| gauges.temperature_c).reduce(f64::max);
            conditions.frequency_mhz = all(|gauges| gauges.frequency_mhz).reduce(f64::min);
            let flags = seen.iter().filter_map(|gauges| gauges.flags).reduce(|a, b| a | b);
            conditions.firmware_flags =
                flags.map(|flags| firmware::raised(flags_before.unwrap_or(flags), flags));
            (result, conditions)
        })
    }
}
