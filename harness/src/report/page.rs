//! One self-contained HTML page, made of sections. The template escapes all text.

use anyhow::Result;
use minijinja::value::Serde;
use serde::Serialize;

use crate::console::printable;
use crate::table::Table;

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Heading(String),
    Subheading(String),
    Text(String),
    /// Short pieces of text that run on like words.
    Chips(Vec<Chip>),
    /// A highlighted line.
    Banner(String, Tone),
    Table(Table),
    /// A table whose columns have one width, so that several line up.
    Values(Table),
    /// A table behind a summary that opens it.
    Folded(String, Table),
    /// SVG from the plotting code, which has escaped its own text.
    Figure(String),
}

#[derive(Serialize)]
pub struct Chip {
    pub text: String,
    pub tooltip: String,
    pub is_marked: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Tone {
    Good,
    Caution,
    Bad,
}

pub fn render(title: &str, parts: &[Part]) -> Result<String> {
    let mut environment = minijinja::Environment::new();
    environment.add_filter("printable", printable);
    environment.add_template("page.html", include_str!("page.html"))?;
    Ok(environment
        .get_template("page.html")?
        .render(minijinja::context!(title, parts => Serde(parts)))?)
}
