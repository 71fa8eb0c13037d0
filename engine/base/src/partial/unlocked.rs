//! Recognises what was left behind by writers that take no locks: version 0.1.0, and dump.py.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use super::is_random_after;

const DAY: Duration = Duration::from_secs(24 * 3600);

/// A user might choose such a name too, so outside the cache the contents must be those of an
/// unfinished model or trace.
pub(super) fn is_stale(path: &Path, found: &Metadata) -> io::Result<bool> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let writer =
        name.strip_prefix(".partial-").and_then(|rest| rest.split_once('-')?.0.parse().ok());
    let is_old = found.modified()?.elapsed().is_ok_and(|age| age > DAY);
    Ok(if found.is_dir() {
        let is_conversion =
            is_random_after(path, ".partial-", 6) && path.ends_with(format!("models/{name}"));
        is_old
            && (is_conversion && path.join("config.json").exists()
                || is_random_after(path, ".tmp", 6) && path.join("gguf_settings.py").exists())
    } else if let Some(process) = writer {
        (is_in_cache(path) || is_unfinished_trace(&start_of(path)?))
            && is_running(process).map_or(is_old, |it| !it)
    } else {
        // A name without capitals is more likely a word.
        let is_output = |start: Vec<u8>| {
            name.contains(char::is_uppercase)
                && (start.starts_with(b"GGUF") || is_unfinished_trace(&start))
        };
        is_random_after(path, ".partial-", 6)
            && (is_in_cache(path) || is_output(start_of(path)?))
            && is_open(path).map_or(is_old, |it| !it)
    })
}

fn is_in_cache(path: &Path) -> bool {
    let cache = crate::cache_dir::default_cache_dir();
    ["models", "panels", "ids", "divergences", "references", "gate/builds"]
        .iter()
        .any(|folder| path.parent() == Some(&cache.join(folder)))
}

fn start_of(path: &Path) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    File::open(path)?.take(4096).read_to_end(&mut start)?;
    Ok(start)
}

/// With its header, or with the zeros that hold its place.
fn is_unfinished_trace(start: &[u8]) -> bool {
    start.get(4..10) == Some(b"\0\0\0\0{\"") || start.iter().all(|&byte| byte == 0)
}

/// `None` on a system that does not tell.
fn is_running(process: u32) -> Option<bool> {
    Path::new("/proc/self").exists().then(|| Path::new(&format!("/proc/{process}")).exists())
}

/// By any process that this one can see; `None` on a system that does not tell.
fn is_open(path: &Path) -> Option<bool> {
    let path = path.canonicalize().ok().filter(|_| Path::new("/proc/self/fd").exists())?;
    let own_mappings = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    if own_mappings.contains(&*path.to_string_lossy()) {
        return Some(true);
    }
    let processes = Path::new("/proc").read_dir().ok()?.flatten();
    let mut handles = processes.flat_map(|it| it.path().join("fd").read_dir()).flatten().flatten();
    Some(handles.any(|handle| handle.path().read_link().is_ok_and(|target| target == path)))
}
