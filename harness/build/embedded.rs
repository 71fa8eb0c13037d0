//! Copies `embedded/`, whose entries are mostly symbolic links, to where the source includes it from.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// Returns the files that were read.
pub fn gather(from: &Path, to: &Path) -> Result<Vec<PathBuf>, String> {
    // A copy from an earlier build would hide a missing file.
    let _ = fs::remove_dir_all(to);
    fs::create_dir_all(to).map_err(|cause| format!("{}: {cause}", to.display()))?;
    let entries = fs::read_dir(from).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut sources = Vec::new();
    for entry in entries.map_err(|cause| format!("{}: {cause}", from.display()))? {
        if entry.file_name().as_encoded_bytes().starts_with(b".") || entry.path().is_dir() {
            continue;
        }
        let (source, bytes) = read(&entry.path()).map_err(|cause| {
            format!(
                "{}: {cause}. It should be a link to a file in reference/ or fixtures/; build from \
                 a whole checkout, made with `git clone -c core.symlinks=true`, or copy that file over it",
                entry.path().display()
            )
        })?;
        let copy = to.join(entry.file_name());
        fs::write(&copy, bytes).map_err(|cause| format!("{}: {cause}", copy.display()))?;
        sources.push(source);
    }
    Ok(sources)
}

/// Where links are not supported, git and unzip write a file that holds the link's target.
fn read(path: &Path) -> io::Result<(PathBuf, Vec<u8>)> {
    let bytes = fs::read(path)?;
    match std::str::from_utf8(&bytes) {
        Ok("") => Err(io::Error::new(ErrorKind::InvalidData, "found an empty file")),
        Ok(target) if target.starts_with("../") && target.lines().count() == 1 => {
            let source = path.with_file_name(target.trim_end());
            let bytes = fs::read(&source).map_err(|cause| {
                io::Error::new(cause.kind(), format!("cannot read {}: {cause}", target.trim_end()))
            })?;
            Ok((source, bytes))
        }
        _ => Ok((path.into(), bytes)),
    }
}
