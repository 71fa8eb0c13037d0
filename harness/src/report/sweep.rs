//! Writes a sweep's results as JSON, CSV, Markdown, plots and a page.

use std::path::Path;

use anyhow::Result;

use super::page::{self, Part};
use super::sweep_plots::charts;
use super::sweep_tables::{Section, device_table, sections};
use crate::bench::export;
use crate::bench::results::Results;
use crate::outputs::folder::{self, Entry, Kind, entry};
use crate::table::markdown_text;

/// Returns the tables for the terminal.
pub fn write(results: &Results, folder: &Path) -> Result<String> {
    let save = || folder::write(folder, Kind::Sweep, &[export::json(results)?]);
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

fn views(results: &Results) -> Result<(Vec<Entry>, String)> {
    let tables = || {
        let devices = device_table(&results.rows).to_csv()?;
        anyhow::Ok([export::csv(results)?, entry("devices.csv", devices)])
    };
    let (pages, tables) = rayon::join(|| pages(results), tables);
    let (pages, summary) = pages?;
    Ok((tables?.into_iter().chain(pages).collect(), summary))
}

fn pages(results: &Results) -> Result<(Vec<Entry>, String)> {
    let mut files = Vec::new();
    let sections = sections(results);
    let summary = terminal(&sections);
    let method = format!(
        "tokscope {} on {}. Command: {}",
        results.tokscope_version, results.machine, results.command
    );
    let mut markdown = format!("# Speed\n\n{}\n", markdown_text(&method));
    let mut parts = vec![Part::Text(method)];
    let mut details = Vec::new();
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
