//! A map of coloured cells, each with a tooltip.

use std::fmt::Write;

use anyhow::Result;
use minijinja::HtmlEscape;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use crate::console::printable;
use crate::report::plot::{self, WIDTH, label, legend, shortened};

const TOP: i32 = 44;
const LONGEST_NAME: usize = 36;
const LONGEST_CAPTION: usize = 12;
/// A little over the mean at the size of the labels.
const CHARACTER_WIDTH: i32 = 7;
const TEXT_HEIGHT: i32 = 12;
pub const MARK: RGBColor = RGBColor(198, 40, 40);

#[derive(Clone)]
pub struct Cell {
    pub colour: RGBColor,
    pub tooltip: String,
}

pub struct Row {
    pub name: String,
    pub is_marked: bool,
    pub cells: Vec<Option<Cell>>,
}

pub struct Grid {
    pub legend: Vec<(String, RGBColor)>,
    pub rows: Vec<Row>,
    pub row_height: i32,
    /// What each column adds to the number on the axis.
    pub column_step: usize,
    /// Text to write under each column where there is room; it may be empty.
    pub captions: Vec<String>,
    pub axis: String,
}

fn text_width<'a>(texts: impl Iterator<Item = &'a String>, most: usize) -> i32 {
    let longest = texts.map(|text| shortened(text, most).chars().count()).max();
    CHARACTER_WIDTH * longest.unwrap_or(0) as i32
}

impl Grid {
    pub fn svg(&self) -> Result<String> {
        let columns = self.rows.iter().map(|row| row.cells.len()).max().unwrap_or(1).max(1);
        let left = (text_width(self.rows.iter().map(|row| &row.name), LONGEST_NAME) + 30).max(120);
        let step = (f64::from(WIDTH as i32 - left - 20) / columns as f64).min(60.0);
        let x = |column: f64| left + (column * step) as i32;
        let y = |row: usize| TOP + self.row_height * row as i32;
        let bottom = y(self.rows.len());
        let captions = if step >= 10.0 { &self.captions[..] } else { &[] };
        let axis_at = bottom + 36 + text_width(captions.iter(), LONGEST_CAPTION);

        let frame = plot::svg(axis_at as u32 + 16, |canvas| {
            legend(canvas, self.legend.clone(), (12, 16))?;
            let size = if self.row_height > TEXT_HEIGHT { 15 } else { 13 };
            for (index, row) in self.rows.iter().enumerate() {
                let middle = y(index) + self.row_height / 2;
                label(
                    canvas,
                    &shortened(&row.name, LONGEST_NAME),
                    (left - 12, middle),
                    size,
                    HPos::Right,
                )?;
                if row.is_marked {
                    let corners = [(left - 8, y(index)), (left - 3, y(index + 1) - 1)];
                    canvas.draw(&Rectangle::new(corners, MARK.filled()))?;
                }
            }
            for column in (0..columns).step_by((40.0 / step).ceil() as usize) {
                let at = (x(column as f64 + 0.5), bottom + 12);
                label(canvas, &(column * self.column_step).to_string(), at, 15, HPos::Center)?;
            }
            for (column, caption) in captions.iter().enumerate() {
                let at = (x(column as f64 + 0.5), bottom + 24);
                plot::upright_label(canvas, &shortened(caption, LONGEST_CAPTION), at, 13)?;
            }
            label(canvas, &self.axis, (x(columns as f64 / 2.0), axis_at), 15, HPos::Center)
        })?;

        // Plotters has no tooltips, so the cells are written here.
        let mut svg = frame.trim_end().trim_end_matches("</svg>").to_owned();
        for (index, row) in self.rows.iter().enumerate() {
            for (column, cell) in row.cells.iter().enumerate() {
                let Some(Cell { colour: RGBColor(r, g, b), tooltip }) = cell else { continue };
                let (start, end) = (x(column as f64), x(column as f64 + 1.0));
                writeln!(
                    svg,
                    r##"<rect x="{start}" y="{}" width="{}" height="{}" fill="#{r:02x}{g:02x}{b:02x}"><title>{}</title></rect>"##,
                    y(index),
                    (end - start - 1).max(1),
                    self.row_height - 1,
                    HtmlEscape(&printable(tooltip))
                )?;
            }
        }
        Ok(svg + "</svg>\n")
    }
}
