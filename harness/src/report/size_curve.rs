//! Plots the predicted KL divergence of the best file against its size.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;
use tokscope_quantize::Allocation;

use super::costs::{MIB, total};
use super::plot::{self, Backend, colour, font, label, shortened};
use crate::table::figure;

const HEIGHT: u32 = 480;
/// The axis is logarithmic, so smaller divergences are drawn at this one.
const LEAST_KL: f64 = 1e-6;

pub struct SizeCurve<'a> {
    pub model: &'a str,
    pub allocation: &'a Allocation,
    /// The size of the file that was written.
    pub bytes: usize,
}

impl SizeCurve<'_> {
    pub fn svg(&self) -> Result<String> {
        plot::svg(HEIGHT, |canvas| self.draw(canvas))
    }

    pub fn png(&self) -> Result<Vec<u8>> {
        plot::png(HEIGHT, |canvas| self.draw(canvas))
    }

    fn draw(&self, canvas: &DrawingArea<impl Backend, Shift>) -> Result<()> {
        let point = |&(bytes, kl): &(usize, f64)| (bytes as f64 / MIB, kl.max(LEAST_KL));
        let curve: Vec<_> = self.allocation.curve.iter().map(point).collect();
        let file = point(&(self.bytes, total(&self.allocation.tensors)));
        let (left, low) = curve.iter().fold(file, |(x, y), it| (x.min(it.0), y.min(it.1)));
        let (right, high) = curve.iter().fold(file, |(x, y), it| (x.max(it.0), y.max(it.1)));
        label(canvas, "Predicted KL divergence against size", (12, 22), 20, HPos::Left)?;
        label(canvas, &shortened(self.model, 100), (12, 50), 16, HPos::Left)?;
        let mut chart = ChartBuilder::on(canvas)
            .margin(14)
            .margin_top(72)
            .x_label_area_size(46)
            .y_label_area_size(90)
            .build_cartesian_2d(0.97 * left..1.03 * right, (low / 2.0..2.0 * high).log_scale())?;
        let mut mesh = chart.configure_mesh();
        mesh.bold_line_style(BLACK.mix(0.15)).light_line_style(BLACK.mix(0.05));
        mesh.x_max_light_lines(0)
            .label_style(font(15))
            .y_label_formatter(&|kl| format!("{kl:.0e}"));
        mesh.x_desc("file size, MiB").y_desc("sum of the tensors' KL divergences").draw()?;
        chart.draw_series([PathElement::new(curve, colour(0).stroke_width(2))])?;
        chart.draw_series([Circle::new(file, 6, colour(1).filled())])?;
        let (x, y) = chart.backend_coord(&file);
        let text = format!("this file: {} MiB, {}", figure(file.0), figure(file.1));
        let align = if file.0 > (left + right) / 2.0 { HPos::Right } else { HPos::Left };
        label(canvas, &text, (x, y - 20), 15, align)
    }
}
