//! Writes the outcome of `diff` or `verify` to a folder.

use std::path::Path;

use anyhow::Result;
use tokscope_engine::AtomicFile;

use super::page::{self, Part};
use crate::verdict::Report;

pub fn write(report: &Report, folder: &Path) -> Result<()> {
    AtomicFile::write(&folder.join("report.json"), serde_json::to_string_pretty(report)? + "\n")?;
    let mut parts =
        vec![Part::Text(report.setting()), Part::Banner(report.headline(), report.passed())];
    parts.extend(report.failures().iter().map(|failure| Part::Text(failure.to_string())));
    parts.extend([
        Part::Heading("Each operation's worst layer".into()),
        Part::Table(report.summary()),
    ]);
    parts.push(Part::Folded("All hooks".into(), report.table(&report.hooks)));
    Ok(AtomicFile::write(&folder.join("index.html"), page::render(&report.title, &parts)?)?)
}
