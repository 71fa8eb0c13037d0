//! Turns a revision of tokscope, or its working tree, into a binary.
//!
//! Revisions are checked out into one folder of the cache through an index of its own, so the
//! user's files, index and list of worktrees stay as they are, and cargo rebuilds only what differs.

use std::fs::{DirEntry, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use tokscope_engine::internal::{AtomicFile, Checksum};
use tokscope_gate::protocol::COMMAND;

use super::binaries::Build;
use super::git::{git, output, with_own_index};
use super::source::{Origin, Source};
use crate::{console, storage};

/// The binaries that a folder of builds keeps.
const KEPT: usize = 12;

#[derive(Clone, Copy, Debug)]
pub enum Target {
    ThisMachine,
    /// The same, with the feature `gpu`.
    WithGpu,
    /// What `cargo build-pi` makes.
    Arm,
}

/// Whether a checkout is tokscope's own source.
pub fn is_tokscope(root: &Path) -> bool {
    root.join("engine/Cargo.toml").exists() && has_protocol(root, None)
}

fn has_protocol(root: &Path, commit: Option<&str>) -> bool {
    let search = ["grep", "--quiet", "--fixed-strings", COMMAND];
    output(git(root).args(search).args(commit).args(["--", "*.rs"])).is_ok()
}

impl Source {
    /// Refuses a revision from before the gate, without building it.
    pub fn check(&self) -> Result<()> {
        let Origin::Revision { root, commit } = &self.origin else { return Ok(()) };
        ensure!(
            has_protocol(root, Some(commit)),
            "{} has no sampling protocol; compare revisions that have `tokscope gate`",
            self.title
        );
        Ok(())
    }

    pub fn build(&self, target: Target) -> Result<Build> {
        let program = match &self.origin {
            Origin::Binary(path) => Ok(path.clone()),
            Origin::Revision { root, commit } => self.of_revision(root, commit, target),
            Origin::WorkingTree(root) => {
                console::note(format_args!("building {}", console::printable(&self.title)));
                // A copy, since the user may build again while the gate runs.
                compile(&mut cargo(root, target))
                    .and_then(|built| keep(&built, &kept_build(&storage::hash_file(&built)?)?))
            }
        };
        let program = program.with_context(|| format!("cannot build {}", self.title))?;
        Ok(Build { title: self.title.clone(), program })
    }

    fn of_revision(&self, root: &Path, commit: &str, target: Target) -> Result<PathBuf> {
        let folder = storage::cache_dir()?.join("gate");
        let tree = folder.join("tree");
        let kept = kept_build(&build_id(root, commit, target))?;
        std::fs::create_dir_all(&tree).with_context(|| tree.display().to_string())?;
        let lock = File::create(folder.join("lock"))?;
        // Some file systems have no locks, which is no reason to stop.
        let _ = lock.lock();
        if kept.verified().is_some_and(|file| file.set_modified(SystemTime::now()).is_ok()) {
            return Ok(kept.path().into());
        }
        console::note(format_args!("building {}, once", console::printable(&self.title)));
        // An interrupted checkout leaves this, and we hold the real lock.
        let _ = std::fs::remove_file(folder.join("index.lock"));
        let git_folder = output(git(root).args(["rev-parse", "--absolute-git-dir"]))?;
        let in_tree = || {
            let mut command = git(&tree);
            command.env("GIT_DIR", &git_folder).env("GIT_WORK_TREE", &tree);
            with_own_index(&mut command, &folder.join("index"));
            command
        };
        output(in_tree().args(["read-tree", "--reset", "-u", "--no-recurse-submodules", commit]))?;
        output(in_tree().args(["clean", "-fdxq"]))?;
        let mut command = cargo(&tree, target);
        command
            .arg("--target-dir")
            .arg(folder.join("target"))
            .env("TOKSCOPE_COMMIT", &commit[..12]);
        keep(&compile(&mut command)?, &kept)
    }
}

fn kept_build(id: &str) -> Result<Checksum> {
    Ok(Checksum::of(storage::cache_dir()?, &format!("gate/builds/{id}")))
}

/// Changes with whatever else shapes the code, so that a new compiler is not taken for a slowdown.
fn build_id(root: &Path, commit: &str, target: Target) -> String {
    let compiler = output(Command::new("rustc").arg("-vV").current_dir(root)).unwrap_or_default();
    let shapes_code = |name: &str| {
        name.contains("RUSTFLAGS")
            || ["CARGO_PROFILE_", "CARGO_BUILD_"].iter().any(|it| name.starts_with(it))
    };
    let variables = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(shapes_code));
    let mut variables: Vec<_> =
        variables.map(|(name, value)| format!("{}={}", name.display(), value.display())).collect();
    variables.sort();
    let home = std::env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(std::env::home_dir()?.join(".cargo"))).unwrap_or_default();
    let settings = std::fs::read(home.join("config.toml")).unwrap_or_default();
    format!("{commit}-{}", toolchain_id(target, &compiler, &variables, &settings))
}

fn toolchain_id(target: Target, compiler: &str, variables: &[String], settings: &[u8]) -> String {
    let target = match target {
        Target::ThisMachine => "this machine",
        Target::WithGpu => "with gpu",
        Target::Arm => "arm",
    };
    let all = serde_json::json!([target, compiler, variables, settings]).to_string();
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(all.as_bytes()))
}

fn cargo(folder: &Path, target: Target) -> Command {
    let mut command = Command::new("cargo");
    command.current_dir(folder).args(match target {
        Target::ThisMachine => &["build", "--release"][..],
        Target::WithGpu => &["build", "--release", "--package", "tokscope", "--features", "gpu"],
        Target::Arm => &["build-pi"],
    });
    // What `cargo run` set for this program would make some dependencies build again.
    for (name, _) in std::env::vars_os() {
        let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR", "TOKSCOPE_COMMIT"];
        if name.to_str().is_some_and(|name| prefixes.iter().any(|it| name.starts_with(it))) {
            command.env_remove(name);
        }
    }
    command
}

/// Returns the binary.
fn compile(cargo: &mut Command) -> Result<PathBuf> {
    let messages =
        output(cargo.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit()))?;
    let executable = |line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"]
            .as_str()
            .filter(|_| message["target"]["name"] == "tokscope")
            .map(PathBuf::from)
    };
    messages.lines().find_map(executable).context("cargo made no `tokscope` binary")
}

fn keep(built: &Path, kept: &Checksum) -> Result<PathBuf> {
    let copy = AtomicFile::create(kept.path())?;
    let mut original = File::open(built)?;
    std::io::copy(&mut original, &mut copy.file())
        .and_then(|_| copy.file().set_permissions(original.metadata()?.permissions()))
        .with_context(|| kept.path().display().to_string())?;
    copy.commit()?;
    kept.record()?;
    kept.path().parent().into_iter().for_each(prune);
    Ok(kept.path().into())
}

/// Deletes all but the newest builds.
pub fn prune(folder: &Path) {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let is_build = |it: &DirEntry| {
        let name = it.file_name().to_string_lossy().into_owned();
        name.get(..32).is_some_and(|start| storage::is_hex(start, 32))
    };
    let mut builds: Vec<_> = entries
        .filter(is_build)
        .filter_map(|it| Some((it.metadata().ok()?.modified().ok()?, it.path())))
        .collect();
    builds.sort();
    builds.iter().rev().skip(KEPT).for_each(|(_, path)| drop(std::fs::remove_file(path)));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hash is Python's `xxhash.xxh3_64_hexdigest` of `["arm","rustc",["A=b"],[99]]`.
    #[test]
    fn a_builds_id_is_pinned() {
        assert_eq!(toolchain_id(Target::Arm, "rustc", &["A=b".into()], b"c"), "4f40a03bce7fb758");
    }
}
