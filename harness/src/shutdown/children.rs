//! Ends the programs that this one has started, and those that they have.
//!
//! They are found in the system's list of processes. In groups of their own they would be easier
//! to end, but would miss Ctrl-Z and could not ask at the terminal.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use libc::pid_t;

/// How long they get between SIGTERM and SIGKILL, and again after that.
const GRACE: Duration = Duration::from_secs(1);

/// Children of the shell that this process replaced, such as `tee` in `> >(tee log)`.
static INHERITED: OnceLock<Vec<pid_t>> = OnceLock::new();

struct Process {
    id: pid_t,
    parent: pid_t,
}

fn this_process() -> pid_t {
    std::process::id() as pid_t
}

fn has_children() -> bool {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: the pointer is to a `siginfo_t`, for which zeros are valid.
    unsafe { libc::waitid(libc::P_ALL, 0, &mut std::mem::zeroed(), flags) == 0 }
}

pub fn note_inherited() {
    if has_children() {
        let children = running().into_iter().filter(|it| it.parent == this_process());
        INHERITED.get_or_init(|| children.map(|it| it.id).collect());
    }
}

pub fn end_all() {
    // Orphans then become our children, and are found and reaped like the others.
    #[cfg(target_os = "linux")]
    set_option(libc::PR_SET_CHILD_SUBREAPER, 1);
    let started = Instant::now();
    let mut signalled = BTreeSet::new();
    while has_children() && started.elapsed() < 2 * GRACE {
        let left = descendants(&signalled);
        for &id in &left {
            let is_late = started.elapsed() > GRACE;
            if signalled.insert(id) || is_late {
                // SAFETY: it takes no pointers.
                unsafe { libc::kill(id, if is_late { libc::SIGKILL } else { libc::SIGTERM }) };
            }
        }
        // SAFETY: a null pointer asks for no status.
        while unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::WNOHANG) } > 0 {}
        if left.is_empty() {
            break;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The descendants that still run. `known` ones count even if their parent is gone.
fn descendants(known: &BTreeSet<pid_t>) -> Vec<pid_t> {
    let mut others = running();
    others.retain(|it| !INHERITED.get().is_some_and(|inherited| inherited.contains(&it.id)));
    let mut found = Vec::new();
    while let Some(index) = others.iter().position(|it| {
        it.parent == this_process() || found.contains(&it.parent) || known.contains(&it.id)
    }) {
        found.push(others.swap_remove(index).id);
    }
    found
}

#[cfg(target_os = "linux")]
fn running() -> Vec<Process> {
    let read = |folder: std::path::PathBuf| {
        let id = folder.file_name()?.to_str()?.parse().ok()?;
        let stat = std::fs::read(folder.join("stat")).ok()?;
        // The program's name comes before these fields, and may hold anything.
        let stat = String::from_utf8_lossy(&stat);
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        fields.next().filter(|state| *state != "Z")?;
        Some(Process { id, parent: fields.next()?.parse().ok()? })
    };
    crate::storage::children("/proc".as_ref()).into_iter().filter_map(read).collect()
}

#[cfg(not(target_os = "linux"))]
fn running() -> Vec<Process> {
    let mut ps = Command::new("ps");
    ps.args(["-A", "-o", "pid=", "-o", "ppid=", "-o", "stat="])
        .stdout(std::process::Stdio::piped());
    let Ok(ps) = ps.spawn() else { return Vec::new() };
    let itself = ps.id() as pid_t;
    let listing = ps.wait_with_output().map(|it| it.stdout).unwrap_or_default();
    let read = |line: &str| {
        let [id, parent, state] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let process = Process { id: id.parse().ok()?, parent: parent.parse().ok()? };
        (process.id != itself && !state.starts_with('Z')).then_some(process)
    };
    String::from_utf8_lossy(&listing).lines().filter_map(read).collect()
}

/// Has Linux end the child even if this process is killed outright. The thread that starts the
/// child must wait for it.
pub fn end_with_this_process(command: &mut Command) {
    let ask = || {
        #[cfg(target_os = "linux")]
        set_option(libc::PR_SET_PDEATHSIG, libc::SIGTERM);
        Ok(())
    };
    // SAFETY: between fork and exec this makes one system call, and allocates nothing.
    unsafe { std::os::unix::process::CommandExt::pre_exec(command, ask) };
}

/// A refusal costs only what the option would have added.
#[cfg(target_os = "linux")]
fn set_option(option: libc::c_int, value: libc::c_int) {
    // SAFETY: both options that are set here take one number.
    unsafe { libc::prctl(option, value as libc::c_ulong) };
}
