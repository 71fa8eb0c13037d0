//! What the operating system says about this machine. Without Linux's `/proc`, less is known.

fn proc_field(file: &str, key: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().to_owned())
}

pub fn describe() -> String {
    let cpu = |key| proc_field("/proc/cpuinfo", key);
    let name =
        cpu("Model").or_else(|| cpu("model name")).unwrap_or_else(|| "an unknown CPU".into());
    // Virtual machines often give just a brand as the name.
    let generation = cpu("cpu family")
        .zip(cpu("model"))
        .map(|(family, model)| format!(" (family {family}, model {model})"));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    format!(
        "{name}{}, {cores} cores, {} {}",
        generation.unwrap_or_default(),
        std::env::consts::ARCH,
        std::env::consts::OS
    )
}

pub fn peak_rss_bytes(process: u32) -> Option<usize> {
    let peak = proc_field(&format!("/proc/{process}/status"), "VmHWM")?;
    Some(peak.strip_suffix(" kB")?.parse::<usize>().ok()? << 10)
}
