//! The gate's end of the protocol: one running build.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::cases::Case;
use super::memory_file::MemoryFile;
use super::pinning::Pin;
use super::protocol::{Ask, COMMAND, Catalogue, Setup, Timed, VERSION};

const GREETING_TIME: Duration = Duration::from_secs(20);
/// Enough to lay a large model out on a small board.
const ANSWER_TIME: Duration = Duration::from_secs(600);
const LONGEST_ANSWER: u64 = 64 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Build {
    /// Such as `the base (main)`.
    pub title: String,
    pub program: PathBuf,
}

pub struct Side<'a> {
    build: &'a Build,
    child: Child,
    input: ChildStdin,
    answers: Receiver<Vec<u8>>,
    errors: File,
    /// The case that is prepared.
    case: String,
}

impl Build {
    pub fn start(&self, setup: &Setup) -> Result<(Side<'_>, Catalogue)> {
        self.start_with(Command::new(&self.program), setup)
    }

    /// Starts a new copy of the program. Where its file happens to lie in memory can change a
    /// kernel's speed by some percent, and that must not be the same in every round.
    pub fn start_afresh(&self, setup: &Setup) -> Result<Side<'_>> {
        let copy = MemoryFile::with(|copy| {
            let mut program = File::open(&self.program)?;
            let mut magic = [0; 4];
            program.read_exact(&mut magic)?;
            // A script may look for files beside itself.
            if &magic != b"\x7fELF" {
                return Err(std::io::ErrorKind::Unsupported.into());
            }
            std::io::copy(&mut magic.chain(program), copy).map(drop)
        });
        let copied = copy.and_then(|copy| self.start_with(Command::new(&copy.path), setup).ok());
        Ok(copied.map_or_else(|| self.start(setup), Ok)?.0)
    }

    /// `command` runs this build's program, perhaps through another.
    pub fn start_with(&self, mut command: Command, setup: &Setup) -> Result<(Side<'_>, Catalogue)> {
        let errors = tempfile::tempfile()?;
        command.arg(COMMAND).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.stderr(errors.try_clone()?).spawn().with_context(|| {
            format!("cannot run {}; expected a tokscope binary for this machine", self.title)
        })?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        let (sender, answers) = sync_channel(1);
        let cpu = setup.cpu;
        std::thread::spawn(move || {
            // Woken on another core, this thread would let the timed one fall idle.
            let _pin = Pin::to(cpu);
            let mut output = BufReader::new(output);
            loop {
                let mut line = Vec::new();
                let read = output.by_ref().take(LONGEST_ANSWER).read_until(b'\n', &mut line);
                if !matches!(read, Ok(1..)) || sender.send(line).is_err() {
                    break;
                }
            }
        });
        let mut side = Side { build: self, child, input, answers, errors, case: String::new() };
        let catalogue = side.greet(setup).with_context(|| {
            format!(
                "{} does not speak version {VERSION} of the sampling protocol; compare builds that \
                 have `tokscope gate`",
                self.title
            )
        })?;
        Ok((side, catalogue))
    }
}

impl Side<'_> {
    fn greet(&mut self, setup: &Setup) -> Result<Catalogue> {
        let greeting: serde_json::Value = self.exchange(setup, GREETING_TIME)?;
        ensure!(greeting["protocol"] == VERSION, "it speaks version {}", greeting["protocol"]);
        serde_json::from_value(greeting).context("its answer is not a list of cases")
    }

    /// Returns the output if it is wanted.
    pub fn prepare(&mut self, case: &Case, output: bool) -> Result<Vec<f32>> {
        self.case.clone_from(&case.name);
        let ask = Ask::Prepare { set: case.set.clone(), case: case.info.name.clone(), output };
        let values: Vec<Option<f32>> = self.ask(&ask)?;
        Ok(values.into_iter().map(|value| value.unwrap_or(f32::NAN)).collect())
    }

    /// Nanoseconds for one run, over `times`. Moves the `position` in the pool on.
    pub fn time(&mut self, warm: u64, times: u64, position: &mut usize) -> Result<f64> {
        let timed: Timed = self.ask(&Ask::Time { warm, times, position: *position })?;
        *position = timed.position;
        Ok(timed.nanoseconds.max(1) as f64 / times as f64)
    }

    fn ask<T: DeserializeOwned>(&mut self, ask: &Ask) -> Result<T> {
        let answer = self.exchange(ask, ANSWER_TIME);
        answer.with_context(|| format!("{} failed in {}", self.build.title, self.case))
    }

    fn exchange<T: DeserializeOwned>(
        &mut self,
        ask: &impl Serialize,
        limit: Duration,
    ) -> Result<T> {
        // If the pipe breaks, the exit status says why.
        let _ = self.input.write_all((serde_json::to_string(ask)? + "\n").as_bytes());
        match self.answers.recv_timeout(limit) {
            Ok(line) => serde_json::from_slice(&line).map_err(|_| {
                anyhow!(
                    "it answered \"{}\"",
                    line.trim_ascii().iter().take(60).copied().collect::<Vec<_>>().escape_ascii()
                )
            }),
            Err(RecvTimeoutError::Timeout) => bail!("it gave no answer in {} s", limit.as_secs()),
            Err(RecvTimeoutError::Disconnected) => bail!("it ended: {}", self.last_words()?),
        }
    }

    fn last_words(&mut self) -> Result<String> {
        // Its output closes a moment before it exits.
        std::thread::sleep(Duration::from_millis(50));
        let _ = self.child.kill();
        let status = self.child.wait()?;
        let mut bytes = Vec::new();
        self.errors.rewind()?;
        (&self.errors).take(600).read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let lines = text.trim().lines().take_while(|line| !line.is_empty()).take(2);
        Ok(format!("{} ({status})", lines.collect::<Vec<_>>().join(" ")).trim().into())
    }
}

impl Drop for Side<'_> {
    fn drop(&mut self) {
        // Both fail only if it is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
