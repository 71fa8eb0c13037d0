//! Linux's `/proc` and `/sys`. On other systems every value is unknown.

use std::path::{Path, PathBuf};

/// Below this many ticks, a share of CPU time is mostly rounding.
const FEWEST_TICKS: u64 = 5;

pub struct Linux {
    root: Option<PathBuf>,
}

impl Default for Linux {
    fn default() -> Self {
        Self { root: cfg!(target_os = "linux").then(|| "/".into()) }
    }
}

/// Totals since boot.
pub struct Counters {
    /// In ticks: user, nice, system, idle, iowait, irq, softirq, steal.
    cpu: Option<[u64; 8]>,
    own_ticks: Option<u64>,
    swapped_pages: Option<u64>,
    /// Each CPU package's microjoules, and the value at which they wrap.
    energy: Vec<(u64, u64)>,
}

/// What happened between two readings of the [`Counters`].
pub struct Activity {
    pub swapped_pages: Option<u64>,
    /// Shares of all cores' time.
    pub steal: Option<f64>,
    pub other_load: Option<f64>,
    pub joules: Option<f64>,
}

impl Linux {
    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        let bytes = std::fs::read(self.root.as_ref()?.join(path)).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim_matches(['\0', '\n', ' ']).to_owned())
    }

    fn integer(&self, path: impl AsRef<Path>) -> Option<u64> {
        self.text(path)?.parse().ok()
    }

    /// The value of a `key: value` line.
    pub fn field(&self, path: &str, key: &str) -> Option<String> {
        let text = self.text(path)?;
        let mut fields = text.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().to_owned())
    }

    fn bytes(&self, path: &str, key: &str) -> Option<usize> {
        Some(self.field(path, key)?.strip_suffix(" kB")?.parse::<usize>().ok()? << 10)
    }

    fn entries(&self, folder: &str) -> Vec<PathBuf> {
        let entries = self.root.iter().flat_map(|root| root.join(folder).read_dir()).flatten();
        let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        paths.sort();
        paths
    }

    pub fn peak_rss_bytes(&self, process: u32) -> Option<usize> {
        self.bytes(&format!("proc/{process}/status"), "VmHWM")
    }

    /// Has this process's peak start again from what it holds now.
    pub fn reset_peak_rss() {
        // Without it, the peak is only an upper bound.
        let _ = std::fs::write("/proc/self/clear_refs", "5");
    }

    pub fn total_memory(&self) -> Option<usize> {
        self.within_cgroup(self.bytes("proc/meminfo", "MemTotal")?)
    }

    /// What a new process could use, the page cache included.
    pub fn available_memory(&self) -> Option<usize> {
        self.within_cgroup(self.bytes("proc/meminfo", "MemAvailable")?)
    }

    fn within_cgroup(&self, bytes: usize) -> Option<usize> {
        let groups = self.text("proc/self/cgroup").unwrap_or_default();
        let limits = groups.lines().flat_map(|line| {
            let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "", group] => ("sys/fs/cgroup", "memory.max", group),
                [_, "memory", group] => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
                _ => return Vec::new(),
            };
            let levels = Path::new(group.trim_start_matches('/')).ancestors();
            levels
                .filter_map(|level| self.integer(Path::new(mount).join(level).join(file)))
                .collect()
        });
        limits.map(|limit| limit as usize).chain([bytes]).min()
    }

    /// Fields of this process's `stat`, numbered as in the manual. The name may hold anything.
    fn own_stat(&self, first: usize, count: usize) -> Option<u64> {
        let text = self.text("proc/self/stat")?;
        let fields = text.rsplit_once(')')?.1.split_whitespace().skip(first - 3).take(count);
        fields.map(|field| field.parse::<u64>().ok()).sum()
    }

    pub fn major_faults(&self) -> Option<u64> {
        self.own_stat(12, 1)
    }

    fn vmstat(&self, key: &str) -> Option<u64> {
        let text = self.text("proc/vmstat")?;
        text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
    }

    pub fn out_of_memory_kills(&self) -> Option<u64> {
        self.vmstat("oom_kill")
    }

    /// The hottest of the CPU's sensors; a disk's or a radio's says nothing about throttling.
    pub fn temperature_c(&self) -> Option<f64> {
        let places =
            [("sys/class/thermal", "type", "temp"), ("sys/class/hwmon", "name", "temp1_input")];
        let readings = places.into_iter().flat_map(|(folder, name, value)| {
            self.entries(folder).into_iter().filter_map(move |sensor| {
                let name = self.text(sensor.join(name))?.to_lowercase();
                let kinds = ["cpu", "soc", "core", "x86_pkg", "k10temp"];
                kinds
                    .iter()
                    .any(|kind| name.contains(kind))
                    .then(|| self.integer(sensor.join(value)))?
            })
        });
        Some(readings.max()? as f64 / 1e3)
    }

    /// The clock of the fastest core, since the others may be idle.
    pub fn frequency_mhz(&self) -> Option<f64> {
        let policies = self.entries("sys/devices/system/cpu/cpufreq").into_iter();
        Some(
            policies.filter_map(|policy| self.integer(policy.join("scaling_cur_freq"))).max()?
                as f64
                / 1e3,
        )
    }

    pub fn counters(&self) -> Counters {
        let cpu = self.text("proc/stat").and_then(|text| {
            let ticks = text.strip_prefix("cpu ")?.split_whitespace().take(8);
            ticks.map(|field| field.parse().ok()).collect::<Option<Vec<u64>>>()?.try_into().ok()
        });
        // The other zones are parts of a package, or the same one through another interface.
        let packages = self.entries("sys/class/powercap").into_iter().filter(|zone| {
            zone.file_name().is_some_and(|name| name.to_string_lossy().starts_with("intel-rapl:"))
                && self.text(zone.join("name")).is_some_and(|name| name.starts_with("package"))
        });
        let energy = packages.filter_map(|zone| {
            self.integer(zone.join("energy_uj")).zip(self.integer(zone.join("max_energy_range_uj")))
        });
        Counters {
            cpu,
            own_ticks: self.own_stat(14, 4),
            swapped_pages: self.vmstat("pswpin").zip(self.vmstat("pswpout")).map(|(a, b)| a + b),
            energy: energy.collect(),
        }
    }
}

impl Counters {
    pub fn since(&self, before: &Self) -> Activity {
        let growth = |now: Option<u64>, then: Option<u64>| Some(now?.saturating_sub(then?));
        let cpu = self.cpu.zip(before.cpu);
        let ticks: Option<[u64; 8]> =
            cpu.map(|(now, then)| std::array::from_fn(|i| now[i].saturating_sub(then[i])));
        let share = |part: u64| {
            let total = ticks?.iter().sum::<u64>().max(1);
            match part < FEWEST_TICKS {
                // So short a time could not have shown it.
                true if total < 2 * FEWEST_TICKS => None,
                true => Some(0.0),
                false => Some(part as f64 / total as f64),
            }
        };
        let busy =
            ticks.map(|[user, nice, system, _, _, irq, soft, _]| user + nice + system + irq + soft);
        let spent = self.energy.iter().zip(&before.energy).map(|(&(now, range), &(then, _))| {
            (if now < then { now + range } else { now }).saturating_sub(then) as f64 / 1e6
        });
        Activity {
            swapped_pages: growth(self.swapped_pages, before.swapped_pages),
            steal: ticks.and_then(|ticks| share(ticks[7])),
            other_load: growth(busy, growth(self.own_ticks, before.own_ticks)).and_then(share),
            // A virtual machine may have a counter that never moves.
            joules: Some(spent.sum()).filter(|&joules| joules > 0.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn system(root: &Path, files: &[(&str, &str)]) -> Linux {
        for (path, text) in files {
            std::fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            std::fs::write(root.join(path), format!("{text}\n")).unwrap();
        }
        Linux { root: Some(root.into()) }
    }

    #[test]
    fn gauges_come_from_the_cpus_own_sensors() {
        let root = tempfile::tempdir().unwrap();
        let linux = system(
            root.path(),
            &[
                ("sys/class/thermal/thermal_zone0/type", "cpu-thermal"),
                ("sys/class/thermal/thermal_zone0/temp", "61850"),
                ("sys/class/hwmon/hwmon1/name", "nvme"),
                ("sys/class/hwmon/hwmon1/temp1_input", "85000"),
                ("sys/devices/system/cpu/cpufreq/policy0/scaling_cur_freq", "600000"),
                ("sys/devices/system/cpu/cpufreq/policy4/scaling_cur_freq", "2400000"),
                ("proc/meminfo", "MemTotal:         427072 kB\nMemAvailable:     1024 kB"),
                ("proc/self/cgroup", "0::/user.slice/job"),
                ("sys/fs/cgroup/user.slice/job/memory.max", "max"),
                ("sys/fs/cgroup/user.slice/memory.max", "300000000"),
            ],
        );
        assert_eq!((linux.temperature_c(), linux.frequency_mhz()), (Some(61.85), Some(2400.0)));
        assert_eq!(
            (linux.total_memory(), linux.available_memory()),
            (Some(300_000_000), Some(1 << 20))
        );
    }

    #[test]
    fn counters_give_what_happened_between_two_readings() {
        let root = tempfile::tempdir().unwrap();
        let read = |cpu, own, vmstat, energy| {
            let linux = system(
                root.path(),
                &[
                    ("proc/stat", &format!("cpu  {cpu} 0 0\ncpu0 1 1 1 1 1 1 1 1 0 0")),
                    (
                        "proc/self/stat",
                        &format!("7 (a) b 1) R 1 7 7 0 -1 4194304 90 0 3 0 {own} 20 0 1"),
                    ),
                    ("proc/vmstat", vmstat),
                    ("sys/class/powercap/intel-rapl:0/name", "package-0"),
                    ("sys/class/powercap/intel-rapl:0/energy_uj", energy),
                    ("sys/class/powercap/intel-rapl:0/max_energy_range_uj", "9000000"),
                    ("sys/class/powercap/intel-rapl:0:0/name", "core"),
                    ("sys/class/powercap/intel-rapl:0:0/energy_uj", energy),
                    ("sys/class/powercap/intel-rapl:0:0/max_energy_range_uj", "9000000"),
                ],
            );
            assert_eq!(linux.major_faults(), Some(3));
            linux.counters()
        };
        let before = read("100 0 10 500 0 0 0 5", "10 1 0 0", "pswpin 1\npswpout 2", "8000000");
        let after = read("220 0 30 540 0 0 0 25", "95 11 5 0", "pswpin 4\npswpout 9", "1500000");
        let found = after.since(&before);
        assert_eq!(
            (found.other_load, found.steal, found.swapped_pages, found.joules),
            (Some(0.2), Some(0.1), Some(10), Some(2.5))
        );
    }

    #[test]
    fn without_the_files_all_is_unknown() {
        let linux = Linux { root: None };
        let found = linux.counters().since(&linux.counters());
        assert_eq!([found.other_load, found.steal, found.joules, linux.temperature_c()], [None; 4]);
    }
}
