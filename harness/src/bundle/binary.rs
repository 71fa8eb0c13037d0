//! Chooses the binary for a bundle.

use std::hint::black_box;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use tokscope_engine::internal::Bytes;

use super::VERSION;
use super::elf::{Arch, Elf};
use crate::board::binary::Binary;
use crate::console;

/// A binary for another CPU cannot be asked for its version, so this text is looked for in it.
static MARK: &str =
    concat!("tokscope build=", env!("CARGO_PKG_VERSION"), " ", env!("TOKSCOPE_BUILD"), "\n");

/// The binary, stripped. Without a `given` one, a small static build is preferred to this program.
pub fn choose(given: Option<&Path>, arch: Arch) -> Result<Vec<u8>> {
    let alias = if arch == Arch::Aarch64 { "build-pi" } else { "build-x86" };
    let fix = format!("`cargo {alias}` in the source of tokscope {VERSION} makes one");
    if let Some(path) = given {
        return read(path, arch, &fix);
    }
    let built = format!("{arch}-unknown-linux-gnu/release/tokscope");
    let built = target_folders().into_iter().map(|folder| folder.join(&built));
    let mut refusal = None;
    for path in built.chain(near_this_program()).filter(|path| is_for(path, arch)) {
        match read(&path, arch, &fix) {
            Ok(binary) => return Ok(binary),
            Err(cause) => refusal = refusal.or(Some(cause)),
        }
    }
    Err(refusal
        .unwrap_or(anyhow!("found no binary for Linux on {arch}; {fix}, and --binary names it")))
}

fn near_this_program() -> Vec<PathBuf> {
    Binary::candidates(&[]).unwrap_or_default().into_iter().map(|binary| binary.path).collect()
}

/// Where cargo may have put its builds.
pub fn target_folders() -> Vec<PathBuf> {
    let own = near_this_program().first().and_then(|it| it.ancestors().nth(2).map(Path::to_owned));
    let chosen = std::env::var_os("CARGO_TARGET_DIR").map(PathBuf::from);
    [chosen, own, Some("target".into())].into_iter().flatten().collect()
}

fn is_for(path: &Path, arch: Arch) -> bool {
    Bytes::map(path).is_ok_and(|file| Elf::parse(&file).is_some_and(|elf| elf.arch == arch))
}

fn read(path: &Path, arch: Arch, fix: &str) -> Result<Vec<u8>> {
    let (file, name) = (Bytes::map(path)?, path.display());
    let elf = Elf::parse(&file).with_context(|| {
        format!("{name}: expected a whole binary of tokscope for Linux on {arch}; {fix}")
    })?;
    ensure!(
        elf.arch == arch,
        "{name}: found a binary for {0}, expected one for {arch}; {fix}, or pass --arch {0}",
        elf.arch
    );
    let (version, commit) = mark_in(elf.loaded).with_context(|| {
        format!("{name}: found another program, or a tokscope from before bundles; {fix}")
    })?;
    ensure!(version == VERSION, "{name}: found tokscope {version}, expected {VERSION}; {fix}");

    console::note(format_args!("the binary is {name}"));
    if commit != env!("TOKSCOPE_BUILD") {
        let own = env!("TOKSCOPE_BUILD");
        console::warn(format_args!("it is from commit {commit}, but this program from {own}"));
    }
    if elf.is_dynamic {
        console::warn(format_args!(
            "it needs a C library as new as the one it was built with, unlike a static one; {fix}"
        ));
    }
    Ok(elf.stripped())
}

/// The version and the commit.
fn mark_in(binary: &[u8]) -> Option<(&str, &str)> {
    // Without `black_box`, only the part that is searched for might be compiled in.
    let start = black_box(MARK).split_inclusive('=').next()?;
    memchr::memmem::find_iter(binary, start).find_map(|at| {
        let line = binary[at + start.len()..].split(|&byte| byte == b'\n').next()?;
        let is_plain = line.iter().all(|&byte| byte == b' ' || byte.is_ascii_graphic());
        str::from_utf8(line).ok().filter(|_| is_plain && line.len() < 100)?.split_once(' ')
    })
}
