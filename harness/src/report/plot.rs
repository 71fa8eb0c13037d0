//! Charts as SVG.

use std::sync::Once;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::console::printable;

pub const WIDTH: u32 = 900;
const FONT: &str = "sans-serif";
/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(120, 120, 120),
];

/// The last of the colours.
pub const GREY: usize = COLOURS.len() - 1;

pub type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub fn colour(index: usize) -> RGBColor {
    COLOURS[index % COLOURS.len()]
}

/// Gives `draw` a white canvas, and returns the SVG.
pub fn svg(height: u32, draw: impl FnOnce(&Canvas<'_>) -> Result<()>) -> Result<String> {
    static FONT_READY: Once = Once::new();
    FONT_READY.call_once(|| {
        let registered =
            plotters::style::register_font(FONT, FontStyle::Normal, dejavu::sans::regular());
        assert!(registered.is_ok(), "the font ships with the program");
    });
    let mut text = String::new();
    {
        let canvas = SVGBackend::with_string(&mut text, (WIDTH, height)).into_drawing_area();
        canvas.fill(&WHITE)?;
        draw(&canvas)?;
        canvas.present()?;
    }
    Ok(text)
}

pub fn font(size: u32) -> TextStyle<'static> {
    (FONT, size).into_font().color(&BLACK)
}

/// Writes `text` with its middle at height `at.1`.
pub fn label(
    canvas: &Canvas<'_>,
    text: &str,
    at: (i32, i32),
    size: u32,
    align: HPos,
) -> Result<()> {
    let style = font(size).pos(Pos::new(align, VPos::Center));
    Ok(canvas.draw(&Text::new(printable(text), at, style))?)
}

/// The last `limit` characters, where the differences between paths are.
pub fn shortened(text: &str, limit: usize) -> String {
    match text.chars().count().checked_sub(limit) {
        Some(extra @ 1..) => format!("…{}", text.chars().skip(extra + 1).collect::<String>()),
        _ => text.to_owned(),
    }
}

/// A row of coloured squares with their names.
pub fn legend(
    canvas: &Canvas<'_>,
    entries: impl IntoIterator<Item = (String, RGBColor)>,
    mut at: (i32, i32),
) -> Result<()> {
    for (name, colour) in entries {
        canvas.draw(&Rectangle::new([(at.0, at.1 - 6), (at.0 + 12, at.1 + 6)], colour.filled()))?;
        label(canvas, &name, (at.0 + 17, at.1), 16, HPos::Left)?;
        at.0 += 40 + canvas.estimate_text_size(&name, &font(16))?.0 as i32;
    }
    Ok(())
}

pub struct Bar {
    pub label: String,
    pub value: f64,
    pub range: (f64, f64),
    pub colour: usize,
}

/// Horizontal bars from zero, in titled groups, each with a whisker and its value.
pub fn bars(title: &str, unit: &str, groups: &[(String, Vec<Bar>)]) -> Result<String> {
    const ROW: i32 = 24;
    const LEFT: i32 = 250;
    let rows: usize = groups.iter().map(|(_, bars)| bars.len() + 1).sum();
    let largest =
        groups.iter().flat_map(|(_, bars)| bars).map(|bar| bar.range.1).fold(1e-9, f64::max);
    svg(100 + ROW as u32 * rows as u32, |canvas| {
        label(canvas, title, (12, 20), 20, HPos::Left)?;
        let mut chart = ChartBuilder::on(canvas)
            .margin_top(42)
            .margin_left(LEFT)
            .margin_right(20)
            .x_label_area_size(50)
            .build_cartesian_2d(0.0..largest * 1.12, 0.0..1.0)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_y_mesh().max_light_lines(0).bold_line_style(RGBColor(228, 228, 228));
        mesh.x_label_formatter(&|value| format!("{value}"))
            .label_style(font(15))
            .x_desc(unit)
            .draw()?;
        let x = |value: f64| chart.backend_coord(&(value, 0.0)).0;
        let mut middles = (0..).map(|row| 54 + ROW * row);
        for (heading, bars) in groups {
            label(
                canvas,
                &shortened(heading, 100),
                (12, middles.next().unwrap_or(0)),
                16,
                HPos::Left,
            )?;
            for (bar, y) in bars.iter().zip(&mut middles) {
                let (low, high) = (x(bar.range.0), x(bar.range.1));
                label(canvas, &shortened(&bar.label, 32), (LEFT - 8, y), 15, HPos::Right)?;
                canvas.draw(&Rectangle::new(
                    [(x(0.0), y - 9), (x(bar.value), y + 9)],
                    colour(bar.colour).filled(),
                ))?;
                let whisker =
                    [(low, y - 4), (low, y + 4), (low, y), (high, y), (high, y - 4), (high, y + 4)];
                canvas.draw(&PathElement::new(whisker, BLACK))?;
                label(canvas, &format!("{:.1}", bar.value), (high + 6, y), 15, HPos::Left)?;
            }
        }
        Ok(())
    })
}
