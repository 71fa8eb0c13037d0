//! Runs another program with a deadline, watching its memory.

use std::fs::File;
use std::io::{Read, Seek};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::linux::Linux;
use crate::shutdown;

const LONGEST_POLL: Duration = Duration::from_millis(50);

/// A child that is killed if it is dropped unfinished.
pub struct Running {
    child: Child,
    /// Stays open until the end unless it is taken, so that the child can tell when we are gone.
    pub input: Option<ChildStdin>,
    output: File,
    errors: File,
}

pub struct Finished {
    pub status: ExitStatus,
    pub output: String,
    errors: String,
    /// As last seen, shortly before the end.
    pub peak_rss_bytes: Option<usize>,
}

pub fn start(command: &mut Command) -> Result<Running> {
    let output = tempfile::tempfile()?;
    let errors = tempfile::tempfile()?;
    command.stdin(Stdio::piped()).stdout(output.try_clone()?).stderr(errors.try_clone()?);
    let mut child = command.spawn()?;
    Ok(Running { input: child.stdin.take(), child, output, errors })
}

impl Running {
    pub fn finish(mut self, limit: Duration) -> Result<Finished> {
        let started = Instant::now();
        let mut peak_rss_bytes = None;
        let mut pause = Duration::from_millis(1);
        let status = loop {
            let status = self.child.try_wait();
            shutdown::wait_if_ending();
            if let Some(status) = status? {
                break status;
            }
            ensure!(started.elapsed() < limit, "timed out after {} s", started.elapsed().as_secs());
            peak_rss_bytes = Linux::default().peak_rss_bytes(self.child.id()).or(peak_rss_bytes);
            std::thread::sleep(pause);
            pause = LONGEST_POLL.min(2 * pause);
        };
        let output = contents(&mut self.output)?;
        let errors = contents(&mut self.errors)?;
        Ok(Finished { status, output, errors, peak_rss_bytes })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        kill(&mut self.child);
    }
}

/// Ends a child, and leaves no zombie.
pub fn kill(child: &mut Child) {
    // Both fail only if it is gone already.
    let _ = child.kill();
    let _ = child.wait();
}

impl Finished {
    /// What ended it, here or behind a shell.
    pub fn signal(&self) -> Option<i32> {
        #[cfg(unix)]
        if let Some(signal) = std::os::unix::process::ExitStatusExt::signal(&self.status) {
            return Some(signal);
        }
        self.status.code().filter(|code| (129..192).contains(code)).map(|code| code - 128)
    }

    /// All that it printed, for a program that reports on either stream.
    pub fn log(&self) -> String {
        format!("{}\n{}", self.output, self.errors)
    }

    pub fn last_words(&self) -> &str {
        self.errors.trim().lines().last().unwrap_or_default().trim()
    }

    /// Why it failed, in its own words if it had any.
    pub fn failure(&self) -> String {
        let stated = self.errors.lines().find_map(|line| line.strip_prefix("error: "));
        let text = match (stated, self.signal()) {
            (Some(message), _) => message.into(),
            _ if self.errors.contains("memory allocation of") => "out of memory".into(),
            (_, Some(signal)) => format!("crashed (signal {signal}) {}", self.last_words()),
            _ => format!("crashed ({}) {}", self.status, self.last_words()),
        };
        text.trim_end().into()
    }
}

fn contents(file: &mut File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
