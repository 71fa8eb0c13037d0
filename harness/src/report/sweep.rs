//! Writes a sweep's results as JSON, CSV, Markdown, plots and a page.

use std::path::Path;

use anyhow::Result;
use tokscope_engine::AtomicFile;

use super::page::{self, Part};
use super::plot::{self, Bar};
use super::sweep_tables::{Section, sections};
use super::table::markdown_text;
use crate::bench::results::{OURS, Phase, Results, Row};

pub fn write(results: &Results, folder: &Path) -> Result<()> {
    AtomicFile::write(&folder.join("results.json"), serde_json::to_string_pretty(results)? + "\n")?;
    AtomicFile::write(&folder.join("results.csv"), csv(&results.rows)?)?;

    let method = method(results);
    let mut markdown = format!("# Speed\n\n{}\n", markdown_text(&method));
    let mut parts = vec![Part::Text(method)];
    for Section { title, note, table } in sections(results) {
        markdown += &format!("\n## {title}\n\n{}\n\n{}", markdown_text(&note), table.to_markdown());
        parts.extend([Part::Heading(title.into()), Part::Text(note), Part::Table(table)]);
    }
    for phase in [Phase::Prefill, Phase::Decode] {
        let path = folder.join(format!("{phase}.svg"));
        let Some(svg) = chart(&results.rows, phase)? else {
            // It would be an earlier sweep's.
            let _ = std::fs::remove_file(path);
            continue;
        };
        AtomicFile::write(&path, &svg)?;
        markdown += &format!("\n![Speed of {phase}]({phase}.svg)\n");
        parts.push(Part::Figure(svg));
    }
    AtomicFile::write(&folder.join("results.md"), markdown)?;
    Ok(AtomicFile::write(&folder.join("index.html"), page::render("Speed", &parts)?)?)
}

fn method(results: &Results) -> String {
    let Results { tokscope_version, machine, command, .. } = results;
    format!("tokscope {tokscope_version} on {machine}. Command: {command}")
}

pub fn terminal(results: &Results) -> String {
    let sections = sections(results).into_iter();
    let texts =
        sections.map(|section| format!("{}\n{}", section.title, section.table.to_terminal()));
    texts.collect::<Vec<_>>().join("\n\n")
}

fn csv(rows: &[Row]) -> Result<Vec<u8>> {
    use serde_json::Value;
    fn cell(value: &Value) -> String {
        match value {
            Value::Null => String::new(),
            Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(";"),
            // A spreadsheet would run these as formulas.
            Value::String(text) if text.starts_with(['=', '+', '-', '@', '\t', '\r']) => {
                format!("'{text}")
            }
            Value::String(text) => text.clone(),
            other => other.to_string(),
        }
    }
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (index, row) in rows.iter().enumerate() {
        let Value::Object(mut fields) = serde_json::to_value(row)? else { continue };
        fields.shift_remove("profile");
        if index == 0 {
            writer.write_record(fields.keys())?;
        }
        writer.write_record(fields.values().map(cell))?;
    }
    Ok(writer.into_inner()?)
}

fn chart(rows: &[Row], phase: Phase) -> Result<Option<String>> {
    let mut groups: Vec<(String, Vec<Bar>)> = Vec::new();
    let mut quants = Vec::new();
    for row in rows.iter().filter(|row| row.phase == phase) {
        let (Some(value), Some(range)) = (row.tok_s, row.range()) else { continue };
        let heading = format!("{}, {} tokens at depth {}", row.model, row.tokens, row.depth);
        let label = format!(
            "{}{}, {} thread{}",
            if row.engine == OURS { String::new() } else { format!("{} ", row.engine) },
            row.quant,
            row.threads,
            if row.threads == 1 { "" } else { "s" }
        );
        if !quants.contains(&&row.quant) {
            quants.push(&row.quant);
        }
        let bar = Bar {
            label,
            value,
            range,
            colour: match quants.iter().position(|quant| *quant == &row.quant) {
                Some(index) if row.engine == OURS => index % plot::GREY,
                _ => plot::GREY,
            },
        };
        match groups.iter_mut().find(|(other, _)| *other == heading) {
            Some((_, bars)) => bars.push(bar),
            None => groups.push((heading, vec![bar])),
        }
    }
    let title = format!("Speed of {phase}");
    (!groups.is_empty())
        .then(|| plot::bars(&title, "tokens a second (median and range)", &groups))
        .transpose()
}
