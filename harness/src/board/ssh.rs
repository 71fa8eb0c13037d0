//! Shell scripts on a board, through the system's OpenSSH.

use std::fs::File;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::deadline::{self, Deadlines};
use super::job::REPLY;
use crate::process::{self, Finished, Running};

/// Nobody is there to type a password, and a dead network must not hang the sweep. OpenSSH keeps an
/// option's first value, so a plan's `ssh_options` win over these.
const OPTIONS: [&str; 6] = [
    "BatchMode=yes",
    "ConnectTimeout=20",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=8",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
];

/// The connection failed, rather than the job.
#[derive(Debug)]
pub struct Lost(String);

impl std::fmt::Display for Lost {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "no connection to the board: {}", self.0)
    }
}

impl std::error::Error for Lost {}

#[derive(Clone, Debug)]
pub struct Ssh {
    host: String,
    options: Vec<String>,
    folder: String,
    deadlines: Deadlines,
}

impl Ssh {
    pub fn new(
        host: &str,
        options: &[String],
        folder: Option<&str>,
        deadlines: Deadlines,
    ) -> Result<Self> {
        let is_odd = |c: char| c.is_whitespace() || c.is_control();
        ensure!(
            !host.is_empty() && !host.starts_with('-') && !host.contains(is_odd),
            "found the board {host:?}, expected user@host, ssh://user@host:port, or a Host of your ssh config"
        );
        let folder = match folder.unwrap_or("~/.cache/tokscope/board") {
            absolute if absolute.starts_with('/') => absolute.into(),
            "~" => ".".into(),
            relative => format!("./{}", relative.strip_prefix("~/").unwrap_or(relative)),
        };
        Ok(Self { host: host.into(), options: options.into(), folder, deadlines })
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    /// Runs `script` in the board's folder. Users' text goes in `arguments`, and stays text.
    pub fn start_in_folder(&self, script: &str, arguments: &[String]) -> Result<Running> {
        let script = format!(r#"mkdir -p "$1" && cd "$1" && shift && {{ {script}; }}"#);
        self.start(&script, &[std::slice::from_ref(&self.folder), arguments].concat())
    }

    fn start(&self, script: &str, arguments: &[String]) -> Result<Running> {
        // The login shell may be any shell, so all it is asked to do is start `sh`.
        let words =
            ["sh", "-c", script, "sh"].into_iter().chain(arguments.iter().map(String::as_str));
        let mut command = Command::new("ssh");
        command.args(&self.options).args(OPTIONS.iter().flat_map(|option| ["-o", option]));
        command.args(["-T", "--", &self.host, &words.map(quoted).collect::<Vec<_>>().join(" ")]);
        process::start(&mut command).context("cannot run ssh; install the OpenSSH client")
    }

    pub fn finish(running: Running, limit: Duration) -> Result<Finished> {
        let finished = deadline::finish(running, limit)?;
        match (finished.status.code(), finished.last_words()) {
            (Some(255) | None, "") => bail!(Lost("it dropped".into())),
            (Some(255) | None, words) => bail!(Lost(words.into())),
            _ => Ok(finished),
        }
    }

    fn reply(&self, running: Running) -> Result<String> {
        let finished = Self::finish(running, self.deadlines.question())?;
        ensure!(
            finished.status.success(),
            "a command failed on the board: {}",
            finished.last_words()
        );
        Ok(finished.output.rsplit_once(REPLY).unwrap_or_default().1.trim().into())
    }

    /// The system's name, the kernel's CPU, and the width of its programs. It changes nothing.
    pub fn system(&self) -> Result<[String; 3]> {
        let script = format!(r#"echo "{REPLY}$(uname -s) $(uname -m) $(getconf LONG_BIT)""#);
        let reply = self.reply(self.start(&script, &[])?)?;
        let mut words = reply.split_whitespace();
        let [system, cpu, bits] = std::array::from_fn(|_| words.next().unwrap_or_default());
        // Only a 64-bit kernel calls itself so, when it is asked to pass for a 32-bit one.
        let cpu = if cpu == "armv8l" { "aarch64" } else { cpu };
        Ok([system, cpu, bits].map(str::to_owned))
    }

    pub fn memory_bytes(&self) -> Result<Option<usize>> {
        let reply = self
            .reply(self.start(&format!(r#"echo "{REPLY}$(grep MemTotal /proc/meminfo)""#), &[])?)?;
        Ok(reply
            .split_whitespace()
            .find_map(|word| word.parse::<usize>().ok())
            .map(|kib| kib << 10))
    }

    pub fn require_space(&self, bytes: u64) -> Result<()> {
        let reply =
            self.reply(self.start_in_folder(&format!(r#"echo "{REPLY}$(df -Pk .)""#), &[])?)?;
        let size = |bytes| crate::console::size(bytes as usize);
        match free_bytes(&reply) {
            Some(free) if free < bytes => bail!(
                "{} on the board has {} of disk space free, but {} is needed; delete something, or give the board another `folder` in a plan",
                self.folder,
                size(free),
                size(bytes)
            ),
            _ => Ok(()),
        }
    }

    /// Copies a program without the help of a worker. A cut copy leaves nothing.
    pub fn install(&self, program: File, bytes: u64, name: &str) -> Result<()> {
        let script = r#"part="$1.$$"; cat > "$part" && [ $(wc -c < "$part") -eq "$2" ] && chmod +x "$part" && mv -f "$part" "$1" || { rm -f "$part"; exit 1; }"#;
        let mut running = self.start_in_folder(script, &[name.into(), bytes.to_string()])?;
        self.deadlines.feed(&mut running, program)?;
        self.reply(running).map(drop)
    }
}

/// One word for sh, bash, zsh, fish or csh: the characters that some treat specially inside single
/// quotes are escaped outside them.
fn quoted(word: &str) -> String {
    let escape = |c: char| if "'\\!".contains(c) { format!("'\\{c}'") } else { c.into() };
    format!("'{}'", word.chars().map(escape).collect::<String>())
}

/// The figure before the percentage, since names may hold spaces.
fn free_bytes(df: &str) -> Option<u64> {
    let words: Vec<&str> = df.lines().last()?.split_whitespace().collect();
    let free = words.windows(2).find(|pair| pair[1].ends_with('%'))?[0];
    Some(free.parse::<u64>().ok()? << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(unix)]
    fn a_quoted_word_passes_through_a_shell() {
        let word = "a b'c\"d\\e!f $(exit 1) `g` *;\n~";
        let script = format!("printf %s {}", quoted(word));
        assert_eq!(
            Command::new("sh").args(["-c", &script]).output().unwrap().stdout,
            word.as_bytes()
        );
    }

    #[test]
    fn free_space_is_found_whatever_the_names() {
        let df = "Filesystem 1024-blocks Used Available Capacity Mounted on\nmy disk 900 700 150 83% /media/a b";
        assert_eq!(free_bytes(df), Some(150 << 10));
    }
}
