//! A script that keeps running, and answers each line of JSON with another.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Stdio};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;

use super::Script;
use crate::{process, shutdown};

pub struct Dialogue {
    child: Child,
    answers: BufReader<ChildStdout>,
    script: Script,
}

impl Dialogue {
    pub fn start(name: &str, arguments: Vec<OsString>, threads: Option<usize>) -> Result<Self> {
        let script = Script::unpack(name)?;
        let mut command = script.command();
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
        command.envs(threads.map(|count| ("OMP_NUM_THREADS", count.to_string())));
        shutdown::end_with_this_process(&mut command);
        let mut child = command.spawn().with_context(|| script.cannot_run())?;
        let answers = BufReader::new(child.stdout.take().expect("it is piped"));
        Ok(Self { child, answers, script })
    }

    /// For files that both sides use. It is removed at the end.
    pub fn folder(&self) -> &Path {
        self.script.folder.path()
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &serde_json::Value) -> Result<T> {
        let requests = self.child.stdin.as_mut().expect("it is piped");
        let mut answer = String::new();
        let sent = requests.write_all(format!("{request}\n").as_bytes());
        if sent.and_then(|()| self.answers.read_line(&mut answer)).is_ok_and(|len| len > 0) {
            return serde_json::from_str(&answer).context("PyTorch's answer cannot be read");
        }
        let status = self.child.wait()?;
        shutdown::wait_if_ending();
        bail!(self.script.failure(status))
    }
}

impl Drop for Dialogue {
    /// PyTorch takes a second to end by itself, and has nothing to save.
    fn drop(&mut self) {
        process::kill(&mut self.child);
    }
}
