//! Takes samples that can be trusted: waits to cool, retries, and marks what stays doubtful.

use std::time::Duration;

use anyhow::Result;

use super::firmware::FLAGS;
use super::{Conditions, Sensors};

/// A sample starts this far below the temperature at which the CPU slows down.
const HEADROOM_C: f64 = 10.0;
const COOLING_STEP: Duration = Duration::from_secs(1);

pub struct Judge {
    sensors: Sensors,
    cooling_left: Duration,
    retries_left: usize,
    top_frequency_mhz: f64,
    pub retried: usize,
    /// Other processes do part of the work, so their load is no disturbance.
    pub has_helpers: bool,
}

impl Judge {
    /// Both allowances are for all its samples together.
    pub fn new(cooling: Duration, retries: usize) -> Self {
        let sensors = Sensors::find();
        Self {
            sensors,
            cooling_left: cooling,
            retries_left: retries,
            top_frequency_mhz: 0.0,
            retried: 0,
            has_helpers: false,
        }
    }

    /// `has_time` says whether another attempt would fit.
    pub fn sample<T>(
        &mut self,
        mut take: impl FnMut() -> Result<T>,
        has_time: impl Fn() -> bool,
    ) -> Result<(T, Conditions)> {
        loop {
            self.cool();
            let (sample, mut conditions) = self.sensors.watch(&mut take);
            let sample = sample?;
            conditions.other_load.take_if(|_| self.has_helpers);
            self.top_frequency_mhz =
                self.top_frequency_mhz.max(conditions.frequency_mhz.unwrap_or(0.0));
            conditions.doubts = doubts(&conditions, self.sensors.hot_c(), self.top_frequency_mhz);
            if conditions.doubts.is_empty() || self.retries_left == 0 || !has_time() {
                return Ok((sample, conditions));
            }
            (self.retries_left, self.retried) = (self.retries_left - 1, self.retried + 1);
        }
    }

    fn cool(&mut self) {
        let warm = self.sensors.hot_c() - HEADROOM_C;
        while self.cooling_left >= COOLING_STEP && self.sensors.temperature_c() > Some(warm) {
            std::thread::sleep(COOLING_STEP);
            self.cooling_left -= COOLING_STEP;
        }
    }
}

fn doubts(seen: &Conditions, hot_c: f64, top_frequency_mhz: f64) -> Vec<String> {
    let flags = FLAGS
        .into_iter()
        .zip(0..)
        .map(|(name, bit)| (seen.firmware_flags.unwrap_or(0) >> bit & 1 == 1, name));
    let others = [
        (seen.temperature_c >= Some(hot_c), "hot"),
        (seen.frequency_mhz.is_some_and(|mhz| mhz < 0.9 * top_frequency_mhz), "the clock slowed"),
        (seen.swapped_pages > Some(256), "swapping"),
        (seen.steal > Some(0.05), "steal time"),
        (seen.other_load > Some(0.1), "other load"),
    ];
    flags.chain(others).filter(|(found, _)| *found).map(|(_, name)| name.to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_sensor_can_raise_a_doubt_and_a_missing_one_cannot() {
        let conditions = |scale: f64, flags| Conditions {
            temperature_c: Some(79.0 * scale),
            frequency_mhz: Some(910.0 / scale),
            firmware_flags: Some(flags),
            swapped_pages: Some((250.0 * scale) as u64),
            steal: Some(0.049 * scale),
            other_load: Some(0.099 * scale),
            ..Conditions::default()
        };
        assert_eq!(
            doubts(&conditions(1.05, 0b101), 80.0, 1000.0).join(", "),
            "under-voltage, throttled, hot, the clock slowed, swapping, steal time, other load"
        );
        assert!(doubts(&conditions(1.0, 0), 80.0, 1000.0).is_empty());
        assert!(doubts(&Conditions::default(), 80.0, 1000.0).is_empty());
    }
}
