//! A Raspberry Pi's firmware, through `vcgencmd`. Tested on its documented output, not on a board.

use std::process::Command;
use std::time::Duration;

use crate::process;

/// The meanings of the flags' low bits. Sixteen places up, each says that it happened since boot.
pub const FLAGS: [&str; 4] =
    ["under-voltage", "frequency capped", "throttled", "soft temperature limit"];

pub struct Firmware {
    /// Only the Pi 5 can measure its power.
    has_pmic: bool,
}

impl Firmware {
    pub fn find() -> Option<Self> {
        flags(&ask(&["get_throttled"])?)?;
        Some(Self { has_pmic: Self { has_pmic: true }.watts().is_some() })
    }

    pub fn flags(&self) -> Option<u32> {
        flags(&ask(&["get_throttled"])?)
    }

    pub fn temperature_c(&self) -> Option<f64> {
        number(&ask(&["measure_temp"])?, "temp", "'C")
    }

    pub fn frequency_mhz(&self) -> Option<f64> {
        Some(number(&ask(&["measure_clock", "arm"])?, "frequency", "")? / 1e6)
    }

    pub fn watts(&self) -> Option<f64> {
        watts(&self.has_pmic.then(|| ask(&["pmic_read_adc"]))??)
    }
}

fn ask(arguments: &[&str]) -> Option<String> {
    let running = process::start(Command::new("vcgencmd").args(arguments)).ok()?;
    Some(running.finish(Duration::from_secs(2)).ok()?.output)
}

/// The low bits that are set in `during`, or that were set for a moment since `before`.
pub fn raised(before: u32, during: u32) -> u32 {
    (during | (during & !before) >> 16) & 0xf
}

fn flags(text: &str) -> Option<u32> {
    u32::from_str_radix(text.trim().strip_prefix("throttled=0x")?, 16).ok()
}

/// From `name=1.5unit` or `name(7)=1.5unit`.
fn number(text: &str, name: &str, unit: &str) -> Option<f64> {
    let (_, value) = text.trim().strip_prefix(name)?.split_once('=')?;
    value.strip_suffix(unit)?.parse().ok().filter(|value: &f64| value.is_finite())
}

/// The sum over the rails that have both a current and a voltage.
fn watts(text: &str) -> Option<f64> {
    let lines = text.lines().filter_map(|line| line.trim().split_once(' '));
    let power = |(name, reading): (&str, &str)| {
        let rail = name.strip_suffix("_A")?;
        let (_, volts) = lines.clone().find(|(name, _)| name.strip_suffix("_V") == Some(rail))?;
        Some(number(reading, "current", "A")? * number(volts, "volt", "V")?)
    };
    lines.clone().filter_map(power).reduce(|a, b| a + b)
}

#[cfg(test)]
mod tests {
    use super::*;

    const REFUSAL: &str = "error=1 error_msg=\"Command not registered\"\n";

    #[test]
    fn single_values_are_read_and_refusals_are_not() {
        assert_eq!(flags("throttled=0x50005\n"), Some(0x50005));
        assert_eq!(number("temp=61.8'C\n", "temp", "'C"), Some(61.8));
        assert_eq!(number("frequency(48)=1500345728\n", "frequency", ""), Some(1500345728.0));
        assert_eq!(
            (flags(REFUSAL), number(REFUSAL, "frequency", ""), watts(REFUSAL)),
            (None, None, None)
        );
    }

    #[test]
    fn a_flag_from_before_the_sample_does_not_count() {
        assert_eq!(raised(0x50000, 0x50000), 0);
        assert_eq!(raised(0x10000, 0x50000), 0b100);
        assert_eq!(raised(0x50005, 0x50005), 0b101);
    }

    #[test]
    fn rails_are_paired_by_name() {
        let text = "   3V3_SYS_A current(1)=0.25000000A\n  VDD_CORE_A current(7)=4.00000000A\n\
                    \x20 VDD_CORE_V volt(15)=0.87500000V\n   3V3_SYS_V volt(9)=3.50000000V\n\
                    \x20    EXT5V_V volt(24)=5.12000000V\n";
        assert_eq!(watts(text), Some(0.25 * 3.5 + 4.0 * 0.875));
    }
}
