//! A reward that a Python function gives.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::json;
use tokscope_engine::Error;
use tokscope_reason::{Attempt, Reward};

use crate::{python, shutdown, storage};

/// In place of a file, it stands for the process that started this one: the package's `train`.
const CALLER: &str = "-";

struct Function {
    name: String,
    /// A hash of its file. The caller puts one into the name.
    version: String,
    /// `None` for the caller, which reads requests from standard error.
    child: Option<Child>,
    answers: Box<dyn BufRead>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Answer {
    Scores(Vec<f64>),
    Failure(String),
}

/// From `FILE.py:FUNCTION`. It runs in $TOKSCOPE_PYTHON, or else in the `python3` on PATH.
pub fn open(argument: &str) -> Result<Box<dyn Reward>> {
    let parts = argument
        .rsplit_once(':')
        .filter(|(_, name)| name.chars().all(|c| c.is_alphanumeric() || c == '_'));
    let (file, name) = parts
        .with_context(|| format!("found python:{argument}, expected python:FILE.py:FUNCTION"))?;
    if file == CALLER {
        let answers = Box::new(BufReader::new(std::io::stdin()));
        return Ok(Box::new(Function {
            name: name.into(),
            version: String::new(),
            child: None,
            answers,
        }));
    }
    ensure!(
        Path::new(file).is_file(),
        "{file}: there is no such file; expected python:FILE.py:FUNCTION"
    );
    let version = storage::hash_file(Path::new(file))?;
    let python =
        python::chosen_by_user().unwrap_or(if cfg!(windows) { "python" } else { "python3" }.into());
    let mut command = Command::new(&python);
    command
        .args(["-c", include_str!("reward_bridge.py"), file, name])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    shutdown::end_with_this_process(&mut command);
    let mut child = command.spawn().with_context(|| {
        format!("cannot start {}; install Python, or set TOKSCOPE_PYTHON", python.display())
    })?;
    let answers = Box::new(BufReader::new(child.stdout.take().expect("it is piped")));
    let mut function = Function { name: argument.into(), version, child: Some(child), answers };
    // It answers once when the file has loaded.
    function.answer()?;
    Ok(Box::new(function))
}

impl Function {
    fn answer(&mut self) -> Result<Vec<f64>> {
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        match serde_json::from_str(&line) {
            Ok(Answer::Scores(scores)) => Ok(scores),
            Ok(Answer::Failure(cause)) => Err(anyhow!(
                "{}: {cause}; expected a function of (prompts, completions, **columns) that returns a finite number for each completion",
                self.name
            )),
            Err(_) => Err(anyhow!("{}: Python ended without an answer", self.name)),
        }
    }

    fn call(&mut self, attempts: &[Attempt<'_>]) -> Result<Vec<f64>> {
        let keywords = json!(Attempt::keywords(attempts));
        // A failure to write means that Python has ended, which the answer will show.
        let _ = match self.child.as_mut().and_then(|it| it.stdin.as_mut()) {
            Some(requests) => requests.write_all(format!("{keywords}\n").as_bytes()),
            None => std::io::stderr()
                .write_all(format!("reward: {} {keywords}\n", self.name).as_bytes()),
        };
        self.answer()
    }
}

impl Reward for Function {
    fn score(&mut self, attempts: &[Attempt<'_>]) -> tokscope_engine::Result<Vec<f64>> {
        self.call(attempts).map_err(|cause| Error::Argument(format!("{cause:#}")))
    }

    fn version(&self) -> String {
        self.version.clone()
    }
}

impl Drop for Function {
    /// With its input closed it ends by itself, and writes out any files of its own.
    fn drop(&mut self) {
        let _ = self.child.as_mut().map(Child::wait);
    }
}
