//! Writes a sweep's results as JSON, CSV, Markdown, plots and a page.

use std::path::Path;

use anyhow::Result;
use rayon::prelude::*;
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

/// Returns the tables for the terminal.
pub fn write(results: &Results, folder: &Path) -> Result<String> {
    let save = || folder::write(folder, Kind::Sweep, &[json(results)?]);
    let (saved, views) = rayon::join(save, || views(results));
    saved?;
    let (files, summary) = views?;
    folder::write(folder, Kind::Sweep, &files).map(|()| summary)
}

/// The same without `results.json`.
pub fn write_views(results: &Results, folder: &Path) -> Result<String> {
    let (files, summary) = views(results)?;
    folder::write(folder, Kind::Sweep, &files).map(|()| summary)
}

fn json(results: &Results) -> Result<Entry> {
    Ok(entry(store::FILE, serde_json::to_string_pretty(results)? + "\n"))
}

fn views(results: &Results) -> Result<(Vec<Entry>, String)> {
    let tables = || {
        let devices = device_table(&results.rows).to_csv()?;
        anyhow::Ok([entry("results.csv", csv(&results.rows)?), entry("devices.csv", devices)])
    };
    let (pages, tables) = rayon::join(|| pages(results), tables);
    let (pages, summary) = pages?;
    Ok((tables?.into_iter().chain(pages).collect(), summary))
}

fn pages(results: &Results) -> Result<(Vec<Entry>, String)> {
    let (mut files, sections) = (Vec::new(), sections(results));
    let summary = terminal(&sections);
    let method = format!(
        "tokscope {} on {}. Command: {}",
        results.tokscope_version, results.machine, results.command
    );
    let mut markdown = format!("# Speed\n\n{}\n", markdown_text(&method));
    let (mut parts, mut details) = (vec![Part::Text(method)], Vec::new());
    for Section { title, note, table, leads, .. } in sections {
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
    Ok((files, summary))
}

fn terminal(sections: &[Section]) -> String {
    let shown = sections.iter().filter(|section| section.in_terminal);
    let mut texts: Vec<_> = shown.map(|section| section.to_terminal()).collect();
    // The conclusion should be what stays on the screen.
    texts.reverse();
    texts.join("\n\n")
}

fn csv(rows: &[Row]) -> Result<Vec<u8>> {
    let parts = rows.par_chunks(1000).enumerate().map(|(index, rows)| csv_part(rows, index == 0));
    Ok(parts.collect::<Result<Vec<_>>>()?.concat())
}

fn csv_part(rows: &[Row], has_header: bool) -> Result<Vec<u8>> {
    fn cell(value: &Value) -> String {
        match value {
            Value::Null => String::new(),
            Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(";"),
            Value::String(text) => csv_text(text),
            other => other.to_string(),
        }
    }
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (index, mut row) in rows.iter().cloned().enumerate() {
        // They are left out, and would take most of the time.
        (row.figures.profile, row.figures.conditions) = Default::default();
        let Value::Object(mut fields) = serde_json::to_value(row)? else { continue };
        fields.shift_remove("profile");
        fields.shift_remove("conditions");
        if index == 0 && has_header {
            writer.write_record(fields.keys())?;
        }
        writer.write_record(fields.values().map(cell))?;
    }
    Ok(writer.into_inner()?)
}
