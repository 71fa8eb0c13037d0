//! Gathers the files that the program carries, and tells it which commit it is built from.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

#[path = "build/compress.rs"]
mod compress;
#[path = "build/embedded.rs"]
mod embedded;

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").arg("--no-optional-locks").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// The `src` folders of the crate at `root`, and of the crates directly inside it.
fn source_folders(root: &Path) -> Vec<String> {
    let children = root.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let sources = children.chain([root.to_owned()]).map(|folder| folder.join("src"));
    sources.filter(|path| path.is_dir()).map(|path| path.display().to_string()).collect()
}

fn from_checkout() -> Option<String> {
    // An unpacked package may lie inside someone else's repository.
    git(&["ls-files", "--error-unmatch", "build.rs", "../engine/Cargo.toml"])?;
    let history = git(&["rev-parse", "--git-path", "logs/HEAD"])?;
    let sources = [source_folders(Path::new(".")), source_folders(Path::new("../engine"))].concat();
    for path in sources.iter().chain([&history]).filter(|path| Path::new(path).exists()) {
        println!("cargo::rerun-if-changed={path}");
    }
    let mut status = vec!["status", "--porcelain"];
    status.extend(sources.iter().map(String::as_str));
    let is_clean = git(&status)?.is_empty();
    Some(git(&["rev-parse", "--short=12", "HEAD"])? + if is_clean { "" } else { "-modified" })
}

fn from_package() -> Option<String> {
    let text = std::fs::read_to_string(".cargo_vcs_info.json").ok()?;
    Some(text.split_once("\"sha1\": \"")?.1.get(..12)?.to_owned())
}

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=embedded");
    let output = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    match embedded::gather(Path::new("embedded"), &output.join("embedded")) {
        Ok(sources) => {
            sources.iter().for_each(|path| println!("cargo::rerun-if-changed={}", path.display()));
        }
        Err(problem) => {
            println!("cargo::error={problem}");
            return ExitCode::FAILURE;
        }
    }
    if let Err(cause) = compress::compress_all(&output.join("embedded")) {
        println!("cargo::error={}: {cause}", output.display());
        return ExitCode::FAILURE;
    }
    let commit = from_package().or_else(from_checkout);
    println!("cargo::rustc-env=TOKSCOPE_BUILD={}", commit.as_deref().unwrap_or("unknown"));
    if let Some(commit) = commit {
        println!("cargo::rustc-env=TOKSCOPE_COMMIT={commit}");
    }
    ExitCode::SUCCESS
}
