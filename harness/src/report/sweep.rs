//! Writes a sweep's results as JSON, CSV, Markdown, plots and a page.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::page::{self, Part};
use super::sweep_plots::charts;
use super::sweep_tables::{Section, device_table, sections};
use super::table::{csv_text, markdown_text};
use crate::bench::results::{Results, Row};
use crate::bench::store;
use crate::outputs::folder::{self, Entry, Kind, entry};

pub fn write_data(results: &Results, folder: &Path) -> Result<()> {
    folder::write(folder, Kind::Sweep, &[json(results)?, entry("results.csv", csv(&results.rows)?)])
}

pub fn write(results: &Results, folder: &Path) -> Result<()> {
    folder::write(folder, Kind::Sweep, &[json(results)?])?;
    write_views(results, folder)
}

fn json(results: &Results) -> Result<Entry> {
    Ok(entry(store::FILE, serde_json::to_string_pretty(results)? + "\n"))
}

/// All but `results.json`.
pub fn write_views(results: &Results, folder: &Path) -> Result<()> {
    let mut files = vec![
        entry("results.csv", csv(&results.rows)?),
        entry("devices.csv", device_table(&results.rows).to_csv()?),
    ];
    let method = format!(
        "tokscope {} on {}. Command: {}",
        results.tokscope_version, results.machine, results.command
    );
    let mut markdown = format!("# Speed\n\n{}\n", markdown_text(&method));
    let (mut parts, mut details) = (vec![Part::Text(method)], Vec::new());
    for Section { title, note, table, leads, .. } in sections(results) {
        markdown += &format!("\n## {title}\n\n{}\n\n{}", markdown_text(&note), table.to_markdown());
        let place = if leads { &mut parts } else { &mut details };
        place.extend([Part::Heading(title.into()), Part::Text(note), Part::Table(table)]);
    }
    for (name, chart) in charts(&results.rows) {
        let svg = chart.as_ref().map(|chart| chart.svg()).transpose()?;
        let png = chart.as_ref().map(|chart| chart.png()).transpose()?;
        files.push((format!("{name}.svg"), svg.clone().map(String::into_bytes)));
        files.push((format!("{name}.png"), png));
        markdown.extend(chart.map(|chart| format!("\n![{}]({name}.svg)\n", chart.title())));
        parts.extend(svg.map(Part::Figure));
    }
    parts.append(&mut details);
    files.extend([
        entry("results.md", markdown),
        entry("index.html", page::render("Speed", &parts)?),
    ]);
    folder::write(folder, Kind::Sweep, &files)
}

pub fn terminal(results: &Results) -> String {
    let shown = sections(results).into_iter().filter(|section| section.in_terminal);
    let mut texts: Vec<_> = shown.map(|section| section.to_terminal()).collect();
    // The conclusion should be what stays on the screen.
    texts.reverse();
    texts.join("\n\n")
}

fn csv(rows: &[Row]) -> Result<Vec<u8>> {
    fn cell(value: &Value) -> String {
        match value {
            Value::Null => String::new(),
            Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(";"),
            Value::String(text) => csv_text(text),
            other => other.to_string(),
        }
    }
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (index, row) in rows.iter().enumerate() {
        let Value::Object(mut fields) = serde_json::to_value(row)? else { continue };
        fields.retain(|name, _| name != "profile" && name != "conditions");
        if index == 0 {
            writer.write_record(fields.keys())?;
        }
        writer.write_record(fields.values().map(cell))?;
    }
    Ok(writer.into_inner()?)
}
