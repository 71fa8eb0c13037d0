//! How one build's program is started.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use super::git::forget_repository;
use crate::shutdown;

/// Copying a larger program would take longer than a round.
const LARGEST_RENEWED: u64 = 128 << 20;

#[derive(Clone, Debug, Default)]
pub struct Launch {
    /// The build's, such as `the base (main)`.
    pub title: String,
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    pub folder: Option<PathBuf>,
    pub variables: Vec<(&'static str, OsString)>,
    /// The gate's own copy of the source, if the program was built in one.
    pub tree: Option<PathBuf>,
    /// For one run, or one answer.
    pub timeout: Duration,
}

/// The end of one run.
pub struct Ran {
    pub status: ExitStatus,
    pub elapsed: Duration,
    errors: File,
}

impl Launch {
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).envs(self.variables.iter().cloned());
        if let Some(folder) = &self.folder {
            command.current_dir(folder).env("PWD", folder);
        }
        // Git in a side's copy must not find the user's repository, as under a hook or above the cache.
        if let Some(side) = self.tree.as_ref().and_then(|tree| tree.parent()) {
            forget_repository(&mut command);
            command.env("GIT_CEILING_DIRECTORIES", side);
        }
        command
    }

    pub fn with(&self, arguments: impl IntoIterator<Item: Into<OsString>>) -> Self {
        let mut longer = self.clone();
        longer.arguments.extend(arguments.into_iter().map(Into::into));
        longer
    }

    /// Runs it to its end, with no input.
    pub fn run(&self, output: Stdio) -> Result<Ran> {
        let errors = tempfile::tempfile()?;
        let mut command = self.command();
        command.stdin(Stdio::null()).stdout(output).stderr(errors.try_clone()?);
        let (sender, ended) = channel();
        // Polling for the end would blur the time.
        std::thread::spawn(move || {
            let started = Instant::now();
            sender.send(command.status().map(|status| (status, started.elapsed()))).is_ok()
        });
        let ended = ended.recv_timeout(self.timeout).map_err(|_| self.give_up())?;
        shutdown::wait_if_ending();
        let (status, elapsed) =
            ended.with_context(|| format!("cannot run {}", self.program.display()))?;
        Ok(Ran { status, elapsed, errors })
    }

    /// Ends everything that the gate has started, since a shell would leave its children running.
    pub fn give_up(&self) -> anyhow::Error {
        shutdown::end_children();
        let seconds = self.timeout.as_secs_f64().ceil();
        anyhow!("it did not finish in {seconds} s; `timeout_seconds` in gate.toml allows more")
    }

    /// Replaces a program in the gate's tree with a copy of itself. Where its file happens to lie in
    /// memory can change its speed by some percent, and that must not be the same in every round.
    /// It keeps its path, by which it may find its libraries and data.
    pub fn renew(&self) {
        // Other systems inspect a new file at its first start, which would be timed.
        if !cfg!(target_os = "linux") {
            return;
        }
        let is_own = |path: &PathBuf| self.tree.as_ref().is_some_and(|it| path.starts_with(it));
        // A failure only costs precision.
        let _ = self.program.canonicalize().ok().filter(is_own).map(|path| rewrite(&path));
    }
}

fn rewrite(path: &Path) -> std::io::Result<()> {
    let found = path.metadata()?;
    if found.len() > LARGEST_RENEWED {
        return Ok(());
    }
    let mut copy = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    // A file system could make `fs::copy` share the old pages.
    std::io::Write::write_all(&mut copy, &std::fs::read(path)?)?;
    copy.as_file().set_permissions(found.permissions())?;
    // Cargo goes by the time.
    copy.as_file().set_modified(found.modified()?)?;
    Ok(copy.persist(path).map(drop)?)
}

impl Ran {
    pub fn succeeded(self) -> Result<Self> {
        ensure!(self.status.success(), "it ended: {}", last_words(&self.errors, self.status));
        Ok(self)
    }
}

/// The end of what a program wrote to `errors`, and its status.
pub fn last_words(mut errors: &File, status: ExitStatus) -> String {
    let start = errors.metadata().map_or(0, |found| found.len().saturating_sub(1 << 16));
    let mut bytes = Vec::new();
    let _ = errors.seek(SeekFrom::Start(start)).and_then(|_| errors.read_to_end(&mut bytes));
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    // A backtrace or a usage text may follow the reason.
    let reason = lines.iter().position(|it| it.contains("panicked at") || it.starts_with("error"));
    let shown = lines.iter().skip(reason.unwrap_or(lines.len().saturating_sub(2))).take(2);
    let words: String = itertools::join(shown, " ").chars().take(600).collect();
    format!("{words} ({status})").trim().into()
}
