//! The gate's copy of a project's source, for one side.
//!
//! It holds that side's files and nothing else, so no product of an earlier build can pass for a
//! new one. Files that are already right keep their times, and cargo keeps its own cache.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};

use crate::gate::git::{bytes, git, with_own_index};
use crate::storage;

/// Each file's path in the tree, and where it is now.
pub type Files = BTreeMap<PathBuf, PathBuf>;

/// What cargo keeps beside its `.cargo-lock`, and checks before it reuses.
const CARGO_CACHE: [&str; 4] = ["deps", "build", ".fingerprint", "incremental"];
const BUILD_FOLDER_MARKERS: [&str; 2] = ["CACHEDIR.TAG", "CMakeCache.txt"];
/// The first bytes of ELF, Mach-O, an archive, and the LLVM bitcode of link-time optimisation.
const COMPILED: [&[u8; 4]; 4] = [b"\x7fELF", b"\xcf\xfa\xed\xfe", b"!<ar", b"BC\xc0\xde"];

fn entries(listing: &[u8]) -> impl Iterator<Item = &[u8]> {
    listing.split(|&byte| byte == 0).filter(|entry| !entry.is_empty())
}

fn path_of(name: &[u8]) -> PathBuf {
    #[cfg(unix)]
    return <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(name).into();
    #[cfg(not(unix))]
    return String::from_utf8_lossy(name).into_owned().into();
}

/// The files of a checkout and its submodules that git does not ignore, but for those in `cache`.
pub fn working_files(root: &Path, cache: &Path) -> Result<Files> {
    let listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"];
    let mut files = Files::new();
    for name in entries(&bytes(git(root).args(listing))?).map(path_of) {
        let path = root.join(&name);
        match path.symlink_metadata() {
            _ if path.starts_with(cache) => {}
            Ok(found) if found.is_dir() && path.join(".git").exists() => {
                let inner = working_files(&path, cache)?;
                files.extend(inner.into_iter().map(|(inner, from)| (name.join(inner), from)));
            }
            Ok(found) if found.is_file() || found.is_symlink() => drop(files.insert(name, path)),
            // Deleted, or a submodule that was never fetched.
            _ => {}
        }
    }
    Ok(files)
}

/// Writes the files of a commit and its submodules into the empty folder `to`.
pub fn export(root: &Path, commit: &str, to: &Path) -> Result<Files> {
    let scratch = storage::temporary_folder()?;
    let index = scratch.path().join("index");
    let run = |arguments: &[&str]| bytes(with_own_index(&mut git(root), &index).args(arguments));
    run(&["read-tree", "--no-recurse-submodules", commit])?;
    run(&["checkout-index", "--all", "--force", &format!("--prefix={}/", to.display())])?;
    let mut files = Files::new();
    // Each entry is `MODE OBJECT STAGE<tab>PATH`.
    for entry in entries(&run(&["ls-files", "-z", "--stage"])?) {
        let mut parts = entry.splitn(2, |&byte| byte == b'\t');
        let facts = String::from_utf8_lossy(parts.next().unwrap_or_default());
        let name = path_of(parts.next().unwrap_or_default());
        match facts.split(' ').collect::<Vec<_>>()[..] {
            ["160000", commit, _] if root.join(&name).join(".git").exists() => {
                let inner =
                    export(&root.join(&name), commit, &to.join(&name)).with_context(|| {
                        format!(
                            "the submodule {} lacks {commit}; run `git fetch` in it",
                            name.display()
                        )
                    })?;
                files.extend(inner.into_iter().map(|(inner, from)| (name.join(inner), from)));
            }
            ["160000", ..] => {}
            _ => drop(files.insert(name.clone(), to.join(name))),
        }
    }
    Ok(files)
}

/// Drops the build folders that git was not told to ignore. CMake's name the checkout's own paths.
pub fn without_build_folders(mut files: Files) -> Files {
    let is_marker = |name: &&PathBuf| BUILD_FOLDER_MARKERS.iter().any(|it| name.ends_with(it));
    // A folder that has the sources too loses only its marker.
    let folder_of =
        |marker: &PathBuf| match files.contains_key(&marker.with_file_name("CMakeLists.txt")) {
            true => Some(marker.clone()),
            false => marker.parent().filter(|it| it.parent().is_some()).map(Path::to_path_buf),
        };
    let folders: Vec<_> = files.keys().filter(is_marker).filter_map(folder_of).collect();
    files.retain(|name, _| !folders.iter().any(|folder| name.starts_with(folder)));
    files
}

/// Makes `tree` hold exactly these files.
pub fn mirror(files: &Files, tree: &Path) -> Result<()> {
    let folders = files.keys().flat_map(|name| name.ancestors().skip(1)).collect();
    fs::create_dir_all(tree).with_context(|| tree.display().to_string())?;
    sweep(tree, Path::new(""), files, &folders)?;
    // One time for all, or make would see some sources as newer than the files generated from them.
    let now = SystemTime::now();
    // Git's index may still list files in a folder that is now a link, which may lead anywhere.
    let is_behind_link = |name: &Path| name.ancestors().skip(1).any(|it| files.contains_key(it));
    for (name, from) in files.iter().filter(|(name, _)| !is_behind_link(name)) {
        copy(from, &tree.join(name), now)
            .with_context(|| format!("cannot copy {}", from.display()))?;
    }
    Ok(())
}

/// Deletes all in `tree/folder` that is not wanted.
fn sweep(tree: &Path, folder: &Path, files: &Files, folders: &HashSet<&Path>) -> Result<()> {
    let is_cargos = tree.join(folder).join(".cargo-lock").exists();
    for path in storage::children(&tree.join(folder)) {
        let file_name = path.file_name().unwrap_or_default();
        let name = folder.join(file_name);
        if !path.symlink_metadata()?.is_dir() {
            // Without its lock, cargo's cache would go next time.
            if !files.contains_key(&name) && file_name != ".cargo-lock" {
                fs::remove_file(&path).with_context(|| path.display().to_string())?;
            }
        } else if !(is_cargos && CARGO_CACHE.iter().any(|it| file_name == *it)) {
            sweep(tree, &name, files, folders)?;
            // It stays if cargo's cache is in it.
            let _ = (!folders.contains(&*name)).then(|| fs::remove_dir(&path));
        }
    }
    Ok(())
}

fn copy(from: &Path, to: &Path, now: SystemTime) -> Result<()> {
    let found = from.symlink_metadata()?;
    if found.is_symlink() {
        return link(&from.read_link()?, to);
    }
    let is_alike = |old: fs::Metadata| {
        old.is_file() && old.len() == found.len() && old.permissions() == found.permissions()
    };
    if !(to.symlink_metadata().is_ok_and(is_alike) && has_same_bytes(from, to)?) {
        make_room(to)?;
        fs::copy(from, to)?;
        fs::File::open(to)?.set_modified(now)?;
    }
    Ok(())
}

/// Makes the programs and object files of the user's last build look out of date to make.
pub fn backdate_products(files: &Files, tree: &Path) -> Result<()> {
    let is_plain =
        |path: &PathBuf| path.is_file() && path.canonicalize().is_ok_and(|it| it == *path);
    for path in files.keys().map(|name| tree.join(name)).filter(is_plain) {
        if is_compiled(&path) {
            fs::File::open(path)?.set_modified(UNIX_EPOCH + Duration::from_secs(24 * 3600))?;
        }
    }
    Ok(())
}

pub fn is_compiled(path: &Path) -> bool {
    let mut magic = [0; 4];
    fs::File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && COMPILED.contains(&&magic)
}

fn has_same_bytes(first: &Path, second: &Path) -> Result<bool> {
    let mut first = BufReader::new(fs::File::open(first)?);
    let mut second = fs::File::open(second)?;
    let mut other = Vec::new();
    while let piece @ [_, ..] = first.fill_buf()? {
        other.resize(piece.len(), 0);
        if second.read_exact(&mut other).is_err() || piece != other {
            return Ok(false);
        }
        first.consume(other.len());
    }
    Ok(true)
}

fn make_room(path: &Path) -> Result<()> {
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    Ok(path.parent().map_or(Ok(()), fs::create_dir_all)?)
}

/// Puts a symbolic link in place of whatever is at `path`.
pub fn link(target: &Path, path: &Path) -> Result<()> {
    make_room(path)?;
    #[cfg(unix)]
    return Ok(std::os::unix::fs::symlink(target, path)?);
    #[cfg(not(unix))]
    anyhow::bail!("a link to {} needs a Unix system", target.display())
}
