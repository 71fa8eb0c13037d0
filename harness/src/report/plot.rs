//! What all plots share: canvases, colours and text.

use std::sync::Once;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::console::printable;
use crate::embedded::{Embedded, embed};

pub const WIDTH: u32 = 900;
const FONT: &str = "sans-serif";
/// Six of Okabe and Ito's colours, which colour-blind readers can tell apart, and then darker ones.
const COLOURS: [RGBColor; 12] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(51, 34, 136),
    RGBColor(153, 153, 51),
    RGBColor(136, 34, 85),
    RGBColor(0, 90, 50),
    RGBColor(130, 80, 20),
    RGBColor(150, 90, 230),
];
const GREY: RGBColor = RGBColor(120, 120, 120);

pub type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Grey past the last, so that no colour is given twice.
pub fn colour(index: usize) -> RGBColor {
    COLOURS.get(index).copied().unwrap_or(GREY)
}

pub trait Backend: DrawingBackend<ErrorType: 'static> {}

impl<B: DrawingBackend<ErrorType: 'static>> Backend for B {}

/// Gives `draw` a white canvas, and returns the SVG.
pub fn svg(height: u32, draw: impl FnOnce(&Canvas<'_>) -> Result<()>) -> Result<String> {
    svg_of_size((WIDTH, height), draw)
}

pub fn svg_of_size(
    size: (u32, u32),
    draw: impl FnOnce(&Canvas<'_>) -> Result<()>,
) -> Result<String> {
    let mut text = String::new();
    paint(SVGBackend::with_string(&mut text, size), draw)?;
    Ok(text)
}

pub fn png(
    height: u32,
    draw: impl FnOnce(&DrawingArea<BitMapBackend<'_>, Shift>) -> Result<()>,
) -> Result<Vec<u8>> {
    let mut pixels = vec![0; 3 * (WIDTH * height) as usize];
    let mut file = Vec::new();
    paint(BitMapBackend::with_buffer(&mut pixels, (WIDTH, height)), draw)?;
    let mut encoder = png::Encoder::new(&mut file, WIDTH, height);
    encoder.set_color(png::ColorType::Rgb);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&pixels)?;
    writer.finish()?;
    Ok(file)
}

fn paint<B: Backend>(
    backend: B,
    draw: impl FnOnce(&DrawingArea<B, Shift>) -> Result<()>,
) -> Result<()> {
    // DejaVu Sans, cut down to Latin, Greek, Cyrillic and symbols. The file holds its licence.
    static FONT_FILE: Embedded = embed!("font.ttf");
    static FONT_READY: Once = Once::new();
    FONT_READY.call_once(|| {
        let registered = plotters::style::register_font(FONT, FontStyle::Normal, FONT_FILE.bytes());
        assert!(registered.is_ok(), "the font ships with the program");
    });
    let canvas = backend.into_drawing_area();
    canvas.fill(&WHITE)?;
    draw(&canvas)?;
    Ok(canvas.present()?)
}

pub fn font(size: u32) -> TextStyle<'static> {
    (FONT, size).into_font().color(&BLACK)
}

/// Writes `text` with its middle at height `at.1`.
pub fn label(
    canvas: &DrawingArea<impl Backend, Shift>,
    text: &str,
    at: (i32, i32),
    size: u32,
    align: HPos,
) -> Result<()> {
    let style = font(size).pos(Pos::new(align, VPos::Center));
    Ok(canvas.draw(&Text::new(printable(text), at, style))?)
}

/// Writes `text` so that it reads upwards and ends at `at`.
pub fn upright_label(canvas: &Canvas<'_>, text: &str, at: (i32, i32), size: u32) -> Result<()> {
    let style =
        font(size).transform(FontTransform::Rotate270).pos(Pos::new(HPos::Right, VPos::Center));
    Ok(canvas.draw(&Text::new(printable(text), at, style))?)
}

/// The last `limit` characters, where the differences between paths are.
pub fn shortened(text: &str, limit: usize) -> String {
    let text = printable(text);
    match text.chars().count().checked_sub(limit) {
        Some(extra @ 1..) => format!("…{}", text.chars().skip(extra + 1).collect::<String>()),
        _ => text,
    }
}

/// Roughly, in pixels: a browser draws with a font of its own.
pub fn text_width(text: &str, size: u32) -> i32 {
    (text.chars().count() * size as usize * 47 / 100) as i32
}

/// Broken at spaces into lines of at most `width` pixels.
pub fn wrapped(text: &str, size: u32, width: u32) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for word in text.split_inclusive(' ') {
        match lines.last_mut() {
            Some(line) if text_width(line, size) + text_width(word, size) <= width as i32 => {
                *line += word
            }
            _ => lines.push(word.into()),
        }
    }
    lines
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
        at.0 += 40 + canvas.estimate_text_size(&printable(&name), &font(16))?.0 as i32;
    }
    Ok(())
}
