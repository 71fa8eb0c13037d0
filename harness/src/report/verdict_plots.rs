//! The pictures on a verdict's page.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;
use tokscope_trace::order::layer_of;

use super::plot::{self, Canvas, WIDTH, font, label, legend};
use tokscope_verify::verdict::error_map::ErrorMap;
use tokscope_verify::{HookResult, Report, Status};

const LEFT: i32 = 120;
const TOP: i32 = 44;
const ROW: i32 = 20;
const UNJUDGED: RGBColor = RGBColor(190, 190, 190);
/// An error's colour, by the multiple of its limit that it stays under.
const SHADES: [(f64, &str, RGBColor); 6] = [
    (0.03, "under 3% of the limit", RGBColor(232, 241, 250)),
    (0.3, "under 30%", RGBColor(189, 215, 238)),
    (1.0, "within it", RGBColor(107, 166, 214)),
    (10.0, "over it", RGBColor(253, 174, 107)),
    (1000.0, "over 10 times", RGBColor(230, 85, 13)),
    (f64::INFINITY, "over 1,000 times", RGBColor(140, 20, 10)),
];

fn shade(load: f64) -> RGBColor {
    SHADES.iter().find(|(bound, ..)| load <= *bound).map_or(UNJUDGED, |(.., colour)| *colour)
}

/// Named rows of cells, and names for some of the columns.
fn grid(
    rows: &[(String, Vec<Option<RGBColor>>)],
    column_name: impl Fn(usize) -> String,
    axis: &str,
) -> Result<String> {
    let columns = rows.iter().map(|(_, cells)| cells.len()).max().unwrap_or(1);
    let step = (f64::from(WIDTH as i32 - LEFT - 20) / columns as f64).min(60.0);
    let x = |column: f64| LEFT + (column * step) as i32;
    let bottom = TOP + ROW * rows.len() as i32;
    plot::svg(bottom as u32 + 50, |canvas| {
        let mut entries: Vec<_> = SHADES.map(|(_, name, colour)| (name.to_owned(), colour)).into();
        if rows.iter().any(|(_, cells)| cells.contains(&Some(UNJUDGED))) {
            entries.push(("unjudged".into(), UNJUDGED));
        }
        legend(canvas, entries, (12, 16))?;
        for ((name, cells), y) in rows.iter().zip((TOP..).step_by(ROW as usize)) {
            label(canvas, &plot::shortened(name, 16), (LEFT - 8, y + ROW / 2), 15, HPos::Right)?;
            for (column, colour) in cells
                .iter()
                .enumerate()
                .filter_map(|(column, cell)| Some((column as f64, (*cell)?)))
            {
                canvas.draw(&Rectangle::new(
                    [(x(column), y), (x(column + 1.0) - 1, y + ROW - 1)],
                    colour.filled(),
                ))?;
            }
        }
        for column in (0..columns).step_by((40.0 / step).ceil() as usize) {
            label(
                canvas,
                &column_name(column),
                (x(column as f64 + 0.5), bottom + 12),
                15,
                HPos::Center,
            )?;
        }
        label(canvas, axis, (x(columns as f64 / 2.0), bottom + 34), 15, HPos::Center)
    })
}

/// The layer that a hook is drawn at: the embeddings with the first, and the output with the last.
fn depths(report: &Report) -> Vec<(usize, &HookResult)> {
    let layer = |result: &HookResult| layer_of(&result.hook);
    let last = report.hooks().iter().filter_map(layer).max().unwrap_or(0).min(4096);
    report
        .hooks()
        .iter()
        .map(|result| {
            (
                layer(result)
                    .unwrap_or(if result.hook.ends_with("embed") { 0 } else { last })
                    .min(last),
                result,
            )
        })
        .collect()
}

pub fn heat_map(report: &Report) -> Result<String> {
    let mut rows: Vec<(String, Vec<Option<RGBColor>>)> = Vec::new();
    for (layer, result) in depths(report) {
        let index = rows.iter().position(|(kind, _)| kind == result.kind()).unwrap_or_else(|| {
            rows.push((result.kind().into(), Vec::new()));
            rows.len() - 1
        });
        let cells = &mut rows[index].1;
        cells.resize(cells.len().max(layer + 1), None);
        cells[layer] = Some(match result.status {
            // A difference in the files fails a hook whose activations may agree.
            Status::Fail => shade(result.load().max(2.0)),
            Status::Pass => shade(result.load()),
            _ => UNJUDGED,
        });
    }
    grid(&rows, |layer| layer.to_string(), "layer")
}

pub fn by_token_and_head(map: &ErrorMap) -> Result<String> {
    let name = |part: usize| match map.has_heads {
        true => format!("head {part}"),
        false => format!("from {}", part * map.channels_per_part),
    };
    let rows: Vec<_> = map
        .loads
        .iter()
        .enumerate()
        .map(|(part, loads)| (name(part), loads.iter().map(|&load| Some(shade(load))).collect()))
        .collect();
    grid(
        &rows,
        |column| (column * map.tokens_per_column).to_string(),
        &format!("token (of {})", map.tokens),
    )
}

type Series = (&'static str, Vec<(f64, f64)>);

pub fn by_depth(report: &Report) -> Result<String> {
    let worst_by_layer = |read: &dyn Fn(&HookResult) -> Option<f64>| {
        let mut worst = std::collections::BTreeMap::new();
        for (layer, value) in
            depths(report).into_iter().filter_map(|(layer, result)| Some((layer, read(result)?)))
        {
            worst.entry(layer).and_modify(|old: &mut f64| *old = old.max(value)).or_insert(value);
        }
        worst
            .into_iter()
            .map(|(layer, value)| (layer as f64, value.clamp(1e-9, 1e3)))
            .collect::<Vec<_>>()
    };
    let loss = |result: &HookResult| {
        Some(report.quantization()?.layers.iter().find(|loss| loss.hook == result.hook)?.error)
    };
    let mut series: Vec<Series> = vec![
        ("error", worst_by_layer(&|result| Some(result.reference.as_ref()?.largest_error()))),
        ("kernel error", worst_by_layer(&|result| Some(result.kernel.as_ref()?.largest_error()))),
        ("exact drift", worst_by_layer(&|result| result.exact_drift)),
        ("fast drift", worst_by_layer(&|result| result.fast_drift)),
        ("quantization loss", worst_by_layer(&loss)),
    ];
    series.retain(|(_, points)| !points.is_empty());
    plot::svg(380, |canvas| draw_lines(canvas, &series))
}

fn draw_lines(canvas: &Canvas<'_>, series: &[Series]) -> Result<()> {
    let points = || series.iter().flat_map(|(_, points)| points);
    let (last, low, high) = points().fold((1.0, 1e3, 1e-9), |(last, low, high), &(x, y)| {
        (x.max(last), y.min(low), y.max(high))
    });
    legend(
        canvas,
        series.iter().enumerate().map(|(index, (name, _))| (name.to_string(), plot::colour(index))),
        (12, 16),
    )?;
    let mut chart = ChartBuilder::on(canvas)
        .margin_top(TOP)
        .margin_right(20)
        .x_label_area_size(46)
        .y_label_area_size(LEFT - 30)
        .build_cartesian_2d(0.0..last, (low.min(high) / 10.0..high * 10.0).log_scale())?;
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0)
        .bold_line_style(RGBColor(228, 228, 228))
        .label_style(font(15))
        .x_labels((last as usize + 1).min(12));
    mesh.x_label_formatter(&|layer| format!("{layer}"))
        .y_label_formatter(&|error| format!("{error:.0e}"));
    mesh.x_desc("layer").y_desc("worst row's relative error").draw()?;
    for (index, (_, points)) in series.iter().enumerate() {
        let colour = plot::colour(index);
        chart.draw_series([PathElement::new(points.clone(), colour.stroke_width(2))])?;
        chart.draw_series(points.iter().map(|&point| Circle::new(point, 3, colour.filled())))?;
    }
    Ok(())
}
