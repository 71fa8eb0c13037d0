//! Runs a measuring program, watching its memory.

use std::fs::File;
use std::io::{Read, Seek};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Result, bail};

use super::machine;

const LONGEST_POLL: Duration = Duration::from_millis(50);

/// A child that is killed if it is dropped unfinished.
pub struct Running {
    child: Child,
    output: File,
    errors: File,
}

pub struct Finished {
    pub output: Vec<u8>,
    /// As last seen, shortly before the end.
    pub peak_rss_bytes: Option<usize>,
}

pub fn start(command: &mut Command) -> Result<Running> {
    let (output, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(errors.try_clone()?);
    Ok(Running { child: command.spawn()?, output, errors })
}

impl Running {
    /// Waits for the end. A failure is an error in the program's own words.
    pub fn finish(mut self) -> Result<Finished> {
        let (mut peak_rss_bytes, mut pause) = (None, Duration::from_millis(1));
        let status = loop {
            if let Some(status) = self.child.try_wait()? {
                break status;
            }
            peak_rss_bytes = machine::peak_rss_bytes(self.child.id()).or(peak_rss_bytes);
            std::thread::sleep(pause);
            pause = LONGEST_POLL.min(2 * pause);
        };
        if status.success() {
            return Ok(Finished { output: contents(&mut self.output)?, peak_rss_bytes });
        }
        let errors = String::from_utf8_lossy(&contents(&mut self.errors)?).into_owned();
        match errors.lines().find_map(|line| line.strip_prefix("error: ")) {
            Some(message) => bail!("{message}"),
            None => {
                bail!("crashed ({status}) {}", errors.trim().lines().last().unwrap_or_default())
            }
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Both fail only if it is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn contents(file: &mut File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}
