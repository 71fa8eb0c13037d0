//! Writes a report into a folder that may hold the user's files too.
//!
//! A list in the folder has the hash of each file that we wrote, so one that has since been edited
//! or replaced is the user's.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tokscope_engine::internal::{AtomicFile, Partial};
use xxhash_rust::xxh3::xxh3_128;

pub use super::kind::{Kind, RESULTS_FILE};
use super::unlisted::{self, contents};
use crate::{console, inputs};

const LIST: &str = "tokscope-files.txt";
const HEADING: &str =
    "# tokscope wrote these files, and replaces them only while they are unchanged.";

/// A file's name, and its contents or `None` if the report has no such file this time.
pub type Entry = (String, Option<Vec<u8>>);

pub fn entry(name: &str, contents: impl Into<Vec<u8>>) -> Entry {
    (name.into(), Some(contents.into()))
}

/// Makes the folder before the work that would fill it, and refuses one where a file is in the way.
pub fn claim(folder: &Path, kind: Kind) -> Result<()> {
    Partial::file_in(folder).with_context(|| {
        format!("{}: expected a folder that can be written; name another with -o", folder.display())
    })?;
    let list = List::read(folder, kind)?;
    let names = kind.required_files().iter().copied();
    let in_the_way: Vec<_> = names.filter(|name| list.owner(name) == Owner::Other).collect();
    ensure!(
        in_the_way.is_empty(),
        "{}: would replace {}, which this command did not write, or which changed since; move what \
         you want to keep, or name another folder with -o",
        folder.display(),
        in_the_way.join(", ")
    );
    Ok(())
}

/// Writes the files and removes those that are `None`, except where another's is in the way.
pub fn write(folder: &Path, kind: Kind, files: &[Entry]) -> Result<()> {
    let mut list = List::read(folder, kind)?;
    let mut changes = Vec::new();
    let mut outdated = Vec::new();
    for (name, contents) in files {
        match (list.owner(name), contents) {
            (Owner::Other, Some(_)) => console::warn(format_args!(
                "{} is not this command's to replace, so it stays as it is",
                folder.join(name).display()
            )),
            (Owner::Other, None) => {}
            (Owner::Us(hash), _) => {
                outdated.push(list.line(name, hash));
                changes.push((name, contents));
            }
            (Owner::Nobody, _) => changes.push((name, contents)),
        }
    }
    let fresh =
        changes.iter().filter_map(|(name, it)| Some(list.line(name, xxh3_128(it.as_ref()?))));
    let fresh: Vec<_> = fresh.collect();
    // Both versions are listed meanwhile, so that the files stay ours if this is cut short.
    list.lines.extend(outdated.into_iter().chain(fresh.clone()));
    list.save()?;
    for (name, contents) in &changes {
        let path = folder.join(name);
        match contents {
            Some(contents) => AtomicFile::write(&path, contents)?,
            None if path.exists() => {
                std::fs::remove_file(&path).with_context(|| path.display().to_string())?
            }
            None => {}
        }
        list.lines.retain(|line| file_of(line) != Some(name));
    }
    list.lines.extend(fresh);
    list.save()
}

#[derive(PartialEq)]
enum Owner {
    Nobody,
    /// With the file's hash.
    Us(u128),
    Other,
}

struct List<'a> {
    folder: &'a Path,
    kind: Kind,
    /// Each is a file's name, its report's kind and its hash.
    lines: BTreeSet<String>,
}

fn file_of(line: &str) -> Option<&str> {
    line.split(' ').next()
}

impl<'a> List<'a> {
    fn read(folder: &'a Path, kind: Kind) -> Result<Self> {
        let path = folder.join(LIST);
        let mut lines = BTreeSet::new();
        if path.symlink_metadata().is_ok() {
            let bytes = contents(&path).filter(|bytes| bytes.starts_with(HEADING.as_bytes()));
            let bytes = bytes.with_context(|| {
                format!(
                    "{}: expected tokscope's list of the files that it wrote; move it, or name \
                     another folder with -o",
                    path.display()
                )
            })?;
            lines.extend(String::from_utf8_lossy(&bytes).lines().skip(1).map(str::to_owned));
        }
        Ok(Self { folder, kind, lines })
    }

    fn save(&self) -> Result<()> {
        let lines = [HEADING].into_iter().chain(self.lines.iter().map(String::as_str));
        let text: String = lines.flat_map(|line| [line, "\n"]).collect();
        Ok(AtomicFile::write(&self.folder.join(LIST), text)?)
    }

    fn line(&self, name: &str, hash: u128) -> String {
        format!("{name} {} {hash:032x}", self.kind.name())
    }

    fn owner(&self, name: &str) -> Owner {
        let path = self.folder.join(name);
        if path.symlink_metadata().is_err() {
            return Owner::Nobody;
        }
        let Some(bytes) = contents(&path) else { return Owner::Other };
        let hash = xxh3_128(&bytes);
        let is_unchanged = self.lines.contains(&self.line(name, hash));
        let is_recognised = || unlisted::is_ours(self.folder, self.kind, name, &bytes);
        let is_ours = if name == RESULTS_FILE {
            // A sweep reads its results, edited or not, and keeps a copy before it drops a row.
            is_unchanged || is_recognised()
        } else {
            let is_listed = self.lines.iter().any(|line| file_of(line) == Some(name));
            (is_unchanged || !is_listed && is_recognised()) && !inputs::contains(&path)
        };
        if is_ours { Owner::Us(hash) } else { Owner::Other }
    }
}
