//! Other engines, each run through a program that takes llama-bench's flags.

pub mod abilities;
pub mod divergence;
pub mod entrant;
pub mod sample;
mod sweep_bench;

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::results::{OURS, PEER};
use crate::console::shell_word;
use crate::process::{self, Finished};

const MOST_SETTINGS: usize = 64;
/// They say what work is timed, so the sweep gives them.
const RESERVED_FLAGS: &str = "-m --model -p --n-prompt -n --n-gen -d --n-depth -pg -gp -t --threads \
    -tgb -r --repetitions -o --output -ctk --cache-type-k -ctv --cache-type-v";
const FLASH_FLAGS: [&str; 2] = ["-fa", "--flash-attn"];

/// One choice among a peer's alternatives, as words of its command line.
pub type Setting = Vec<String>;

#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    /// `None` if only a path was given, which stands for llama.cpp.
    name: Option<String>,
    pub program: Program,
    /// The alternatives for each word.
    flags: Vec<Vec<String>>,
}

/// The words of a command before its first flag, such as `taskset 3 llama-bench`. Never empty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Program(Vec<String>);

impl Program {
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.0[0]);
        command.args(&self.0[1..]);
        command
    }

    /// Another tool of the same build, if this is a llama-bench and has that beside it.
    fn sibling(&self, name: &str) -> Option<Self> {
        let (last, launcher) = self.0.split_last()?;
        let path = match last.contains(std::path::is_separator) {
            true => last.into(),
            false => std::env::split_paths(&std::env::var_os("PATH")?)
                .map(|folder| folder.join(last))
                .find(|path| path.is_file())?,
        };
        let path =
            path.canonicalize().ok().filter(|it| it.file_stem() == Some("llama-bench".as_ref()))?;
        let sibling = path.with_file_name(name).with_extension(std::env::consts::EXE_EXTENSION);
        let word = sibling.to_str().filter(|_| sibling.is_file())?;
        Some(Self([launcher, &[word.into()]].concat()))
    }
}

/// It has no deadline: in a worker, the worker's own time limit ends it.
fn run(command: &mut Command) -> Result<Finished> {
    let mut running = process::start(command)
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    running.input.take();
    running.finish(Duration::MAX)
}

/// The same, for a command that must succeed.
fn run_checked(command: &mut Command) -> Result<Finished> {
    let finished = run(command)?;
    ensure!(finished.status.success(), "{}", finished.failure());
    Ok(finished)
}

/// The tools beside llama-bench write `llama.log` in their working folder, so they get their own.
fn leave_logs_aside(command: &mut Command) -> Result<TempDir> {
    let scratch = tempfile::tempdir()?;
    command.current_dir(&scratch);
    Ok(scratch)
}

impl Peer {
    /// Each text is `PATH` or `NAME=COMMAND`. On this machine, makes sure that each program starts.
    pub fn parse_all(texts: &[String], is_local: bool) -> Result<Vec<Self>> {
        let parse = |text: &String| {
            let peer = Self::parse(text, is_local && Path::new(text).is_file())
                .with_context(|| format!("the peer {text:?}"))?;
            if is_local { peer.found_here() } else { Ok(peer) }
        };
        let peers: Vec<_> = texts.iter().unique().map(parse).try_collect()?;
        if let Some(name) = peers.iter().map(Self::name).duplicates().next() {
            bail!("two peers are called {name:?}; give each its own name, as in --peer NAME=PATH");
        }
        Ok(peers)
    }

    fn parse(text: &str, is_file: bool) -> Result<Self> {
        let is_name = |name: &str| !is_file && !name.contains(['/', '\\']);
        let Some((name, command)) = text.split_once('=').filter(|(name, _)| is_name(name)) else {
            return Ok(Self { name: None, program: Program(vec![text.into()]), flags: Vec::new() });
        };
        let name = name.trim();
        ensure!(!name.is_empty(), "found no name before the `=`; write NAME=COMMAND");
        ensure!(name != OURS, "{OURS:?} names our own rows; choose another name");
        let mut words =
            shlex::split(command).context("a quote or backslash is left open; close it")?;
        let flags = words.split_off(words.iter().take_while(|it| !it.starts_with('-')).count());
        ensure!(!words.is_empty(), "found no program after the `=`; write NAME=COMMAND");
        let is_reserved = |word: &&String| {
            RESERVED_FLAGS.split_whitespace().any(|flag| word.split('=').next() == Some(flag))
        };
        if let Some(flag) = flags.iter().find(is_reserved) {
            bail!(
                "the sweep sets {flag}, so that all engines do the same work; leave it out, or put a launcher that needs it in a script"
            );
        }
        let flags = flags.iter().map(|word| alternatives(word)).collect_vec();
        ensure!(
            flags.iter().fold(1, |count, word| word.len().saturating_mul(count)) <= MOST_SETTINGS,
            "its alternatives make over {MOST_SETTINGS} settings; list fewer"
        );
        Ok(Self { name: Some(name.into()), program: Program(words), flags })
    }

    fn found_here(mut self) -> Result<Self> {
        let given = self.program.0[0].clone();
        // A bare name is looked up in PATH, unless it is a file here.
        if Path::new(&given).is_file() {
            self.program.0[0] = std::path::absolute(&given)?.to_string_lossy().into();
        }
        let advice = match self.name.is_none() && given.contains(" -") {
            true => "to give it flags, name it, as in --peer 'NAME=PATH FLAGS'",
            false => "scripts/setup/install_peer.sh builds one",
        };
        process::start(self.program.command().arg("--help")).with_context(|| {
            format!("{given}: expected llama-bench, or a program that takes its flags; {advice}")
        })?;
        Ok(self)
    }

    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(PEER)
    }

    /// Its part in a cell's id.
    pub fn key(&self) -> String {
        match &self.name {
            None => self.program.0[0].clone(),
            Some(name) => serde_json::json!([name, self.program, self.flags]).to_string(),
        }
    }

    /// Every combination of its alternatives with each value of `-fa` in `flash`, unless it has its own.
    fn settings(&self, flash: &[&str]) -> Vec<Setting> {
        let mut words = self.flags.clone();
        let has_own = words.iter().flatten().any(|word| FLASH_FLAGS.contains(&&**word));
        if !has_own && !flash.is_empty() {
            words.extend([vec!["-fa".into()], flash.iter().map(|&it| it.into()).collect()]);
        }
        let combinations = words.into_iter().multi_cartesian_product();
        combinations.map(|words| words.into_iter().filter(|it| !it.is_empty()).collect()).collect()
    }
}

/// Commas part them, and `,,` is a comma. An empty one leaves the word out.
fn alternatives(word: &str) -> Vec<String> {
    // No argument of a program can hold a NUL.
    word.replace(",,", "\0").split(',').map(|part| part.replace('\0', ",")).unique().collect()
}

pub fn describe(setting: &Setting) -> String {
    setting.iter().map(|word| shell_word(word)).join(" ")
}

/// A setting of llama-bench, as the other tools of its build spell it.
fn for_sibling(setting: &Setting) -> Vec<&str> {
    const SWITCHES: &str = "-rtr --run-time-repack -mqkv --merge-qkv -muge --merge-up-gate-experts \
        -rcache --rope-cache -thp --transparent-huge-pages";
    let mut words = Vec::new();
    let mut rest = setting.iter().map(String::as_str).peekable();
    while let Some(word) = rest.next() {
        let is_switch = SWITCHES.split_whitespace().any(|switch| switch == word);
        match rest.next_if(|value| is_switch && ["0", "1"].contains(value)) {
            Some("0") => {}
            _ => words.push(word),
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_a_board(text: &str) -> Result<Peer> {
        Ok(Peer::parse_all(&[text.into()], false)?.remove(0))
    }

    #[test]
    fn a_path_is_taken_whole_and_is_its_own_key() {
        for path in ["llama-bench", "/my tools/a=b/llama-bench -x", "./a=b", "it's"] {
            let peer = on_a_board(path).unwrap();
            assert_eq!((peer.name(), peer.key().as_str()), ("llama.cpp", path));
            assert_eq!(peer.program.0, [path]);
        }
    }

    #[test]
    fn alternatives_multiply() {
        let settings = |text, flash| {
            Vec::from_iter(on_a_board(text).unwrap().settings(flash).iter().map(describe))
        };
        assert_eq!(
            settings("ik=env A=1 '/a b/bench' -rtr 0,1", &["0", "1"]),
            ["-rtr 0 -fa 0", "-rtr 0 -fa 1", "-rtr 1 -fa 0", "-rtr 1 -fa 1"]
        );
        assert_eq!(settings("a=b -fa 1 -ser 6,,1", &["0", "1"]), ["-fa 1 -ser 6,1"]);
        assert_eq!(settings("a=b --fast,", &[]), ["--fast", ""]);
        assert_eq!(settings("a=b", &[]), [""]);
    }

    #[test]
    fn switches_lose_their_values_for_other_tools() {
        let peer = on_a_board("a=b -rtr 1 -mqkv 0 -ub 1 -thp").unwrap();
        assert_eq!(
            for_sibling(&peer.settings(&["0"])[0]),
            ["-rtr", "-ub", "1", "-thp", "-fa", "0"]
        );
    }

    #[test]
    fn mistakes_name_their_fix() {
        for (text, expected) in [
            ("=bench", "no name"),
            ("a= -rtr 1", "no program"),
            ("a=bench 'x", "left open"),
            ("tokscope=bench", "another name"),
            ("a=bench -t 4", "sets -t,"),
            ("a=bench --n-gen=4", "sets --n-gen=4,"),
            (&format!("a=bench{}", " -x 0,1".repeat(70)), "list fewer"),
        ] {
            let message = format!("{:#}", on_a_board(text).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
        let twice = Peer::parse_all(&["a".into(), "b".into()], false).unwrap_err();
        assert!(twice.to_string().contains("NAME=PATH"));
    }
}
