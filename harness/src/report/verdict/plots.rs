//! The pictures on a verdict's page.

use std::collections::BTreeMap;

use anyhow::Result;
use indexmap::IndexMap;
use itertools::Itertools;
use plotters::prelude::*;
use tokscope_verify::verdict::attention_map::AttentionMap;
use tokscope_verify::verdict::error_map::ErrorMap;
use tokscope_verify::verdict::kinds::Kinds;
use tokscope_verify::verdict::text::number;
use tokscope_verify::{HookResult, Report, Status};

use super::grid::{Cell, Grid, MARK, Row};
use crate::digits::significant;
use crate::report::plot::{self, Canvas, font, legend};

const ROW_HEIGHT: i32 = 20;
/// A number in a name that is larger is not drawn as a layer of its own.
const LAST_LAYER: usize = 4096;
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

fn shades() -> Vec<(String, RGBColor)> {
    SHADES.map(|(_, name, colour)| (name.to_owned(), colour)).into()
}

fn token_text(report: &Report, token: usize) -> Option<&str> {
    report.tokens().get(token)?.text.as_deref()
}

/// Such as `token 3 “ the”`.
pub fn token_name(report: &Report, token: usize) -> String {
    let text = token_text(report, token).map(|text| format!(" “{text}”"));
    format!("token {token}{}", text.unwrap_or_default())
}

/// The tokens that a column stands for.
fn column_name(report: &Report, column: usize, step: usize) -> String {
    let (first, last) = (column * step, ((column + 1) * step).min(report.token_count()) - 1);
    if first == last { token_name(report, first) } else { format!("tokens {first} to {last}") }
}

fn captions(report: &Report, step: usize) -> Vec<String> {
    let texts = report.tokens().iter().filter(|_| step == 1);
    texts.map(|token| token.text.clone().unwrap_or_default()).collect()
}

/// The layer that a hook is drawn at. One outside the layers goes with the last that ran before it.
fn depths(report: &Report) -> impl Iterator<Item = (usize, &HookResult)> {
    report.hooks().iter().scan(0, |reached, result| {
        *reached = result.layer().unwrap_or(*reached).min(LAST_LAYER);
        Some((*reached, result))
    })
}

fn hook_cell(report: &Report, result: &HookResult, load: f64) -> Cell {
    let failure = report.failures().iter().find(|failure| failure.hook == result.hook);
    let name = failure.map_or_else(|| result.hook.clone(), |failure| failure.subject());
    let kernel = result.kernel.as_ref().filter(|_| report.shows_kernels());
    let scores = [("error", result.reference.as_ref()), ("kernel error", kernel)];
    let mut facts = scores.into_iter().filter_map(|(what, score)| {
        let (error, limit, token) = (score?.error(), score?.limit(), score?.token());
        let token = token_name(report, token);
        Some(format!("{what} {}, limit {}, at {token}", number(error), number(limit)))
    });
    let (colour, status) = match result.status {
        // A difference in the files fails a hook whose activations may agree.
        Status::Fail => (shade(load.max(2.0)), "fails"),
        Status::Pass => (shade(load), "passes"),
        _ => (UNJUDGED, "is unjudged"),
    };
    let tooltip = format!("{name} {status}: {}", facts.join("; "));
    Cell { colour, tooltip: tooltip.trim_end_matches(": ").to_owned() }
}

pub fn heat_map(report: &Report) -> Result<String> {
    let (kinds, shows_kernels) = (Kinds::of(report), report.shows_kernels());
    let mut by_kind: IndexMap<String, Vec<Option<&HookResult>>> = IndexMap::new();
    let rank = |result: &HookResult| (result.status == Status::Fail, result.load(shows_kernels));
    for (layer, result) in depths(report) {
        let layers = by_kind.entry(kinds.name(&result.hook)).or_default();
        layers.resize(layers.len().max(layer + 1), None);
        // A layer's experts share a cell.
        if layers[layer].is_none_or(|other| rank(result) > rank(other)) {
            layers[layer] = Some(result);
        }
    }
    let cell = |result: &HookResult| hook_cell(report, result, result.load(shows_kernels));
    let rows = by_kind.into_iter().map(|(name, layers)| Row {
        name,
        is_marked: false,
        cells: layers.into_iter().map(|result| result.map(cell)).collect(),
    });
    let mut legend = shades();
    if report.hooks().iter().any(|result| result.status == Status::Unjudged) {
        legend.push(("unjudged".into(), UNJUDGED));
    }
    let grid = Grid {
        legend,
        rows: rows.collect(),
        row_height: ROW_HEIGHT,
        column_step: 1,
        captions: Vec::new(),
        axis: "layer".into(),
    };
    grid.svg()
}

pub fn by_token_and_head(report: &Report, map: &ErrorMap) -> Result<String> {
    let row = |(part, loads): (usize, &Vec<f64>)| {
        let first = part * map.channels_per_part;
        let last = (first + map.channels_per_part).min(map.width) - 1;
        let name = if map.has_heads {
            format!("head {part}")
        } else {
            format!("channels {first} to {last}")
        };
        let cell = |(column, &load): (usize, &f64)| {
            let size = match load {
                f64::MAX => "not finite".into(),
                _ => format!("{} times the limit", significant(load, 2)),
            };
            let tokens = column_name(report, column, map.tokens_per_column);
            Some(Cell { colour: shade(load), tooltip: format!("{tokens}, {name}: {size}") })
        };
        Row { cells: loads.iter().enumerate().map(cell).collect(), name, is_marked: false }
    };
    let grid = Grid {
        legend: shades(),
        rows: map.loads.iter().enumerate().map(row).collect(),
        row_height: ROW_HEIGHT,
        column_step: map.tokens_per_column,
        captions: captions(report, map.tokens_per_column),
        axis: format!("token (of {})", map.tokens),
    };
    grid.svg()
}

/// By the square root, or else one attention sink would leave the rest of its row blank.
fn weight_colour(weight: f64) -> RGBColor {
    let mix = |light: f64, dark: f64| (light + (dark - light) * weight.sqrt()) as u8;
    if weight.is_nan() {
        UNJUDGED
    } else {
        RGBColor(mix(238.0, 8.0), mix(244.0, 48.0), mix(251.0, 107.0))
    }
}

pub fn attention(report: &Report, map: &AttentionMap) -> Result<String> {
    let rows = map.rows.iter().map(|query| {
        let from = token_name(report, query.token);
        let cell = |(column, weight): (usize, &Option<f64>)| {
            let (weight, to) = ((*weight)?, column_name(report, column, map.keys_per_column));
            let tooltip = format!("{from} gives {to} a weight of {}", significant(weight, 3));
            Some(Cell { colour: weight_colour(weight), tooltip })
        };
        let text = token_text(report, query.token).unwrap_or_default();
        Row {
            name: format!("{} {}", plot::shortened(text, 16), query.token),
            is_marked: query.fails,
            cells: query.weights.iter().enumerate().map(cell).collect(),
        }
    });
    let weights = [0.01, 0.1, 0.5, 1.0].map(|it| (format!("weight {it}"), weight_colour(it)));
    let grid = Grid {
        legend: weights.into_iter().chain([("failing query".into(), MARK)]).collect(),
        rows: rows.collect(),
        row_height: if map.rows.len() > 32 { 12 } else { 16 },
        column_step: map.keys_per_column,
        captions: captions(report, map.keys_per_column),
        axis: "key".into(),
    };
    grid.svg()
}

type Series = (&'static str, Vec<(f64, f64)>);

pub fn by_depth(report: &Report) -> Result<String> {
    let worst_by_layer = |read: &dyn Fn(&HookResult) -> Option<f64>| {
        let mut worst = BTreeMap::new();
        for (layer, value) in
            depths(report).filter_map(|(layer, result)| Some((layer, read(result)?)))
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
    if !report.shows_kernels() {
        series.retain(|(name, _)| !["kernel error", "fast drift"].contains(name));
    }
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
        .margin_top(44)
        .margin_right(20)
        .x_label_area_size(46)
        .y_label_area_size(90)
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
