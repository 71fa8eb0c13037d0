//! A machine that runs workers: this one, or one reached through SSH.

pub mod binary;
mod deadline;
pub mod files;
pub mod job;
pub mod machine;
pub mod ssh;

use std::cell::{Cell, OnceCell};
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::console;
use crate::process::{self, Running};
use binary::Binary;
pub use deadline::{Deadlines, timed_out};
use files::{Held, Item, Parcel, Receive};
use job::{Job, Order, REPLY};
use machine::{Describe, Machine};
use ssh::{Lost, Ssh};

pub const LOCAL: &str = "local";
/// Tries for one job, over lost connections or damaged copies.
const ATTEMPTS: usize = 3;

#[derive(Clone, Debug)]
pub struct Board {
    pub name: String,
    /// `None` for this machine.
    pub ssh: Option<Ssh>,
    /// In order of preference.
    pub binaries: Vec<Binary>,
    /// Words to put before the binary, such as an emulator's. With them the first binary is used,
    /// whatever the board's own CPU.
    pub launcher: Vec<String>,
    /// How long a board that dropped off has to come back.
    pub reconnect_timeout: Duration,
    pub deadlines: Deadlines,
}

impl Board {
    pub const RECONNECT_SECONDS: u64 = 60;

    /// `host` is [`LOCAL`], or what `ssh` takes.
    pub fn at(host: &str, binaries: Vec<Binary>) -> Result<Self> {
        let deadlines = Deadlines(Duration::from_secs(Deadlines::DEFAULT_SECONDS));
        let ssh = (host != LOCAL).then(|| Ssh::new(host, &[], None, deadlines)).transpose()?;
        let reconnect_timeout = Duration::from_secs(Self::RECONNECT_SECONDS);
        Ok(Self {
            name: host.into(),
            ssh,
            binaries,
            launcher: Vec::new(),
            reconnect_timeout,
            deadlines,
        })
    }

    /// Makes sure that the board has the right binary, and that it runs.
    pub fn connect(&self) -> Result<(Link<'_>, Machine)> {
        let binary = match &self.ssh {
            Some(_) => {
                let system = self.system()?;
                if self.launcher.is_empty() {
                    binary::choose(&self.binaries, &system)?
                } else {
                    &self.binaries[0]
                }
            }
            None => &self.binaries[0],
        };
        let link = Link {
            board: self,
            binary,
            drops: Cell::new(0),
            gone: OnceCell::new(),
            kills: Cell::new(None),
        };
        let mut machine = match (link.ask(&Describe), &self.ssh) {
            (Ok(machine), _) if machine.binary_hash == binary.hash => machine,
            (_, Some(ssh)) => {
                link.with_retries(|| {
                    let file = File::open(&binary.path)?;
                    let bytes = file.metadata()?.len();
                    ssh.require_space(bytes)?;
                    console::note(format_args!("{}: copying tokscope", self.title()));
                    ssh.install(file, bytes, &link.program())
                })?;
                let advice =
                    "tokscope does not start on the board; give --board-binary one built for it";
                link.ask(&Describe).context(advice)?
            }
            (described, None) => described?,
        };
        link.kills.set(machine.out_of_memory_kills);
        machine.emulated |= self.launcher.iter().any(|word| word.contains("qemu"));
        Ok((link, machine))
    }

    /// What a remote board runs: see [`Ssh::system`].
    pub fn system(&self) -> Result<[String; 3]> {
        let ssh = self.ssh.as_ref().context("the board is this machine")?;
        let system = ssh.system().map_err(|cause| {
            anyhow!("{cause:#}; make sure that `ssh {} true` works without a prompt", ssh.host())
        })?;
        binary::refuse_32_bit(&system)?;
        Ok(system)
    }

    pub fn title(&self) -> String {
        console::printable(&self.name)
    }
}

/// A board that has its binary.
pub struct Link<'a> {
    board: &'a Board,
    binary: &'a Binary,
    /// Connections lost so far.
    pub drops: Cell<usize>,
    /// Why the board was given up.
    gone: OnceCell<String>,
    kills: Cell<Option<u64>>,
}

impl Link<'_> {
    fn program(&self) -> String {
        format!("./tokscope-{}", self.binary.hash)
    }

    /// Fails if the board was given up.
    pub fn check(&self) -> Result<()> {
        self.gone.get().map_or(Ok(()), |reason| Err(anyhow!("{reason}")))
    }

    pub fn ask<J: Job>(&self, job: &J) -> Result<J::Reply> {
        self.with_retries(|| self.answer(self.start(job)?, job))
    }

    fn start(&self, job: &impl Job) -> Result<Running> {
        let launcher = &self.board.launcher;
        let mut running = match &self.board.ssh {
            // The shell stays, to turn a signal into an exit status.
            Some(ssh) => ssh.start_in_folder(
                r#"TOKSCOPE_CACHE=cache "$@" worker; exit $?"#,
                &[launcher, &[self.program()][..]].concat(),
            )?,
            None => {
                let mut words = launcher.iter().map(AsRef::as_ref).chain(self.binary.command());
                let program = words.next().unwrap_or_default();
                process::start(Command::new(program).args(words).arg("worker"))
                    .with_context(|| format!("cannot run {}", program.display()))?
            }
        };
        let order = Order::new(job, self.board.ssh.is_some())?;
        let line = serde_json::to_string(&order)? + "\n";
        // If the pipe breaks, the exit status says why.
        let _ = running.input.as_mut().map(|input| input.write_all(line.as_bytes()));
        Ok(running)
    }

    fn answer<J: Job>(&self, running: Running, job: &J) -> Result<J::Reply> {
        let limit = job.deadline(self.board.deadlines);
        let finished = if self.board.ssh.is_some() {
            Ssh::finish(running, limit)
        } else {
            deadline::finish(running, limit)
        }?;
        if finished.signal() == Some(9) && J::NAME != Describe::NAME {
            let kills = self.ask(&Describe)?.out_of_memory_kills;
            ensure!(
                self.kills.replace(kills) >= kills,
                "out of memory: the system killed the process"
            );
        }
        ensure!(finished.status.success(), "{}", finished.failure());
        let reply = finished.output.lines().rev().find_map(|line| line.strip_prefix(REPLY));
        Ok(serde_json::from_str(reply.context("the worker gave no answer")?)?)
    }

    /// Does `work` again after a lost connection, if the board comes back in time.
    fn with_retries<T>(&self, work: impl Fn() -> Result<T>) -> Result<T> {
        for attempt in 1.. {
            self.check()?;
            let (cause, ssh) = match (work(), &self.board.ssh) {
                (Err(cause), Some(ssh)) if cause.is::<Lost>() && attempt < ATTEMPTS => (cause, ssh),
                (outcome, _) => return outcome,
            };
            self.drops.set(self.drops.get() + 1);
            let reason = console::printable(&cause.to_string());
            console::warn(format_args!("{}: {reason}; trying again", self.board.title()));
            let started = Instant::now();
            while ssh.system().is_err() {
                if started.elapsed() >= self.board.reconnect_timeout {
                    self.gone.get_or_init(|| cause.to_string());
                    break;
                }
                std::thread::sleep(Duration::from_secs(2));
            }
        }
        unreachable!("the last attempt returns")
    }

    /// Copies what the board lacks, or has only in part.
    pub fn deliver(&self, parcel: &Parcel, title: &str) -> Result<()> {
        let Some(ssh) = &self.board.ssh else { return Ok(()) };
        let items: Vec<Item> = parcel.items.iter().map(|(_, item)| item.clone()).collect();
        let ask = Held(items);
        let copy_missing = || {
            let held: Vec<Option<u64>> = self.answer(self.start(&ask)?, &ask)?;
            let missing: Vec<_> = parcel
                .items
                .iter()
                .zip(held)
                .filter_map(|(pair, held)| Some((pair, held?)))
                .collect();
            if missing.is_empty() {
                return Ok(true);
            }
            let bytes: u64 =
                missing.iter().map(|((_, item), held)| item.bytes.saturating_sub(*held)).sum();
            ssh.require_space(bytes + parcel.working_bytes)?;
            let verb = if missing.iter().any(|(_, held)| *held > 0) {
                "resuming the copy of"
            } else {
                "copying"
            };
            console::note(format_args!(
                "{}: {verb} {title} ({})",
                self.board.title(),
                console::size(bytes as usize)
            ));
            let mut sound = true;
            for ((source, item), offset) in missing {
                let mut file = File::open(source)?;
                let request = Receive { item: item.clone(), offset };
                file.seek(SeekFrom::Start(offset))?;
                let mut running = self.start(&request)?;
                self.board.deadlines.feed(&mut running, file)?;
                sound &= self.answer(running, &request)?;
            }
            Ok(sound)
        };
        for _ in 0..ATTEMPTS {
            if self.with_retries(copy_missing)? {
                return Ok(());
            }
        }
        bail!("{title} arrived damaged {ATTEMPTS} times; check the board's storage")
    }
}
