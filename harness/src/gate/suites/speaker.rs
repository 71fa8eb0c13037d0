//! The gate's end of the sampling protocol: one running program.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokscope_gate::protocol::{Ask, COMMAND, Catalogue, Setup, Timed, VERSION};

use super::program::Case;
use crate::gate::launch::{Launch, last_words};
use crate::gate::memory_file::MemoryFile;
use crate::gate::pinning::Pin;
use crate::{process, shutdown};

/// For a binary that was named on the command line, and may be anything.
const GREETING_TIME: Duration = Duration::from_secs(20);
const LONGEST_ANSWER: u64 = 64 << 20;

pub struct Speaker {
    launch: Launch,
    child: Child,
    input: ChildStdin,
    answers: Receiver<Vec<u8>>,
    errors: File,
    /// The case that is prepared.
    case: String,
    cpu: Option<usize>,
    pin: Option<Pin>,
}

impl Speaker {
    /// Starts a new copy of a lone binary, for the reason that [`Launch::renew`] gives.
    pub fn start_afresh(launch: &Launch, setup: &Setup) -> Result<Self> {
        let copy = MemoryFile::with(|copy| {
            let mut program = File::open(&launch.program)?;
            let mut magic = [0; 4];
            program.read_exact(&mut magic)?;
            // A script, or a project's program, may look for files beside itself.
            if &magic != b"\x7fELF" || launch.tree.is_some() {
                return Err(std::io::ErrorKind::Unsupported.into());
            }
            std::io::copy(&mut magic.chain(program), copy).map(drop)
        });
        let copied = copy.and_then(|copy| {
            Self::start(&Launch { program: copy.path.clone(), ..launch.clone() }, setup).ok()
        });
        Ok(copied.map_or_else(|| Self::start(launch, setup), Ok)?.0)
    }

    pub fn start(launch: &Launch, setup: &Setup) -> Result<(Self, Catalogue)> {
        let title = &launch.title;
        let errors = tempfile::tempfile()?;
        let mut command = launch.command();
        command.arg(COMMAND).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child =
            command.stderr(errors.try_clone()?).spawn().with_context(|| match launch.tree {
                Some(_) => format!(
                    "cannot run {} in {title}; `program` in gate.toml must name what `build` makes. \
                     If it is newer than the base, list its source in `share`",
                    launch.program.display()
                ),
                None => format!("cannot run {title}; expected a tokscope binary for this machine"),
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
        let case = String::new();
        let mut speaker =
            Self { launch: launch.clone(), child, input, answers, errors, case, cpu, pin: None };
        let catalogue = speaker.greet(setup).with_context(|| {
            let advice = match launch.tree {
                Some(_) => "a program that only does its work belongs in gate.toml's [[commands]]",
                None => "compare builds that have `tokscope gate`",
            };
            format!("{title} does not speak version {VERSION} of the sampling protocol; {advice}")
        })?;
        Ok((speaker, catalogue))
    }

    fn greet(&mut self, setup: &Setup) -> Result<Catalogue> {
        let limit = if self.launch.tree.is_some() { self.launch.timeout } else { GREETING_TIME };
        let greeting: serde_json::Value = self.exchange(setup, limit)?;
        ensure!(greeting["protocol"] == VERSION, "it speaks version {}", greeting["protocol"]);
        serde_json::from_value(greeting).context("its answer is not a list of cases")
    }

    /// Returns the output if it is wanted.
    pub fn prepare(&mut self, case: &Case, output: bool) -> Result<Vec<f32>> {
        self.case.clone_from(&case.name);
        // Threads that the case starts must not inherit the pin.
        self.pin = None;
        let ask = Ask::Prepare { set: case.set.clone(), case: case.info.name.clone(), output };
        let values: Vec<Option<f32>> = self.ask(&ask)?;
        // From here, so that a program need not do it.
        self.pin = Some(Pin::process(self.child.id(), self.cpu.filter(|_| !case.info.threaded)));
        Ok(values.into_iter().map(|value| value.unwrap_or(f32::NAN)).collect())
    }

    /// Nanoseconds for one run, over `times`. Moves the `position` in the pool on.
    pub fn time(&mut self, warm: u64, times: u64, position: &mut usize) -> Result<f64> {
        let timed: Timed = self.ask(&Ask::Time { warm, times, position: *position })?;
        *position = timed.position;
        Ok(timed.nanoseconds as f64 / times as f64)
    }

    fn ask<T: DeserializeOwned>(&mut self, ask: &Ask) -> Result<T> {
        let answer = self.exchange(ask, self.launch.timeout);
        answer.with_context(|| format!("{} failed in {}", self.launch.title, self.case))
    }

    fn exchange<T: DeserializeOwned>(
        &mut self,
        ask: &impl Serialize,
        limit: Duration,
    ) -> Result<T> {
        // If the pipe breaks, the exit status says why.
        let _ = self.input.write_all((serde_json::to_string(ask)? + "\n").as_bytes());
        match self.answers.recv_timeout(limit) {
            Ok(line) => serde_json::from_slice(&line).map_err(|cause| {
                anyhow!(
                    "it answered \"{}\" ({cause}); standard output is only for the protocol's JSON",
                    line.trim_ascii().iter().take(60).copied().collect::<Vec<_>>().escape_ascii()
                )
            }),
            Err(RecvTimeoutError::Timeout) if self.launch.tree.is_some() => {
                Err(self.launch.give_up().context("no answer came; is each line flushed?"))
            }
            Err(RecvTimeoutError::Timeout) => bail!("it gave no answer in {} s", limit.as_secs()),
            Err(RecvTimeoutError::Disconnected) => {
                // Its output closes a moment before it exits.
                std::thread::sleep(Duration::from_millis(50));
                shutdown::wait_if_ending();
                let _ = self.child.kill();
                bail!("it ended: {}", last_words(&self.errors, self.child.wait()?))
            }
        }
    }
}

impl Drop for Speaker {
    fn drop(&mut self) {
        // While the id is still this process's.
        self.pin = None;
        process::kill(&mut self.child);
    }
}
