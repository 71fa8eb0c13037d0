//! Writes a sweep's results as JSON, CSV, Markdown, plots and a page.

use std::path::Path;

use anyhow::Result;
use tokscope_engine::AtomicFile;

use super::page::{self, Part};
use super::plot::{self, Bar};
use super::table::{Table, markdown_text};
use crate::bench::results::{Phase, Results, Row};
use crate::console;

pub fn write(results: &Results, folder: &Path) -> Result<()> {
    AtomicFile::write(&folder.join("results.json"), serde_json::to_string_pretty(results)? + "\n")?;
    AtomicFile::write(&folder.join("results.csv"), csv(&results.rows)?)?;

    let (table, method) = (table(&results.rows), method(results));
    let mut markdown = format!("# Speed\n\n{}\n\n{}", markdown_text(&method), table.to_markdown());
    let mut parts = vec![Part::Text(method), Part::Table(table)];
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
    format!(
        "tokscope {} on {}. Each figure is the median of its samples, after a warm-up, with their range beside it. Command: {}",
        results.tokscope_version, results.machine, results.command
    )
}

pub fn table(rows: &[Row]) -> Table {
    let mut table = Table::new([
        "model",
        "quant",
        "kernels",
        "threads",
        "phase",
        "tokens",
        "depth",
        "tok/s",
        "range",
        "peak memory",
        "remarks",
    ]);
    for row in rows {
        let problem = Some(&row.status).filter(|_| !row.is_ok());
        table.push([
            row.model.clone(),
            row.quant.clone(),
            row.kernels.clone(),
            row.threads.to_string(),
            row.phase.to_string(),
            row.tokens.to_string(),
            row.depth.to_string(),
            row.tok_s.map(|speed| format!("{speed:.1}")).unwrap_or_default(),
            row.range().map(|(low, high)| format!("{low:.1} to {high:.1}")).unwrap_or_default(),
            row.peak_rss_bytes.map(console::size).unwrap_or_default(),
            problem.into_iter().chain(&row.warnings).cloned().collect::<Vec<_>>().join("; "),
        ]);
    }
    table.without_empty_columns()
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
        let Value::Object(fields) = serde_json::to_value(row)? else { continue };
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
            "{}, {} thread{}",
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
            colour: quants.iter().position(|quant| *quant == &row.quant).unwrap_or(0),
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
