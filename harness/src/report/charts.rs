//! Bar and line charts with error bars, as SVG or PNG.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::plot::{self, Backend, GREY, WIDTH, colour, font, label, shortened};
use crate::table::figure;

const BAR_HEIGHT: i32 = 24;
const PANEL_HEIGHT: u32 = 320;
const TITLE_HEIGHT: u32 = 42;
const GRID: RGBColor = RGBColor(228, 228, 228);
const NOTE_HEIGHT: u32 = 22;
// A chart with more cannot be read.
const MOST_BARS: usize = 120;
const MOST_BARS_IN_GROUP: usize = 30;
const MOST_PANELS: usize = 16;
const MOST_SERIES: usize = 16;
const MOST_POINTS: usize = 64;
/// A ratio over this many times the median one is cut short, so that the others can be read.
const LONGEST_RATIO: f64 = 3.0;
/// A shorter axis would magnify the rounding in KL divergences.
const SHORTEST_AXIS: f64 = 1e-3;

pub struct Chart {
    title: String,
    /// What there was no room for.
    note: Option<String>,
    body: Body,
}

enum Body {
    /// Horizontal bars from zero, in titled groups.
    Bars { unit: &'static str, groups: Vec<(String, Vec<Bar>)>, line_at: Option<f64> },
    /// One above the other, each with its own axes.
    Panels { x_unit: &'static str, y_unit: &'static str, panels: Vec<Panel> },
}

pub struct Bar {
    pub label: String,
    pub value: f64,
    pub range: (f64, f64),
    pub colour: usize,
}

pub struct Panel {
    pub heading: String,
    pub series: Vec<Series>,
}

pub struct Series {
    pub name: String,
    /// Counts through the colours, and then through them again with other marks.
    pub style: usize,
    /// Drawn thin and hollow.
    pub is_peer: bool,
    pub points: Vec<Point>,
}

#[derive(Clone, Copy)]
pub struct Point {
    pub x: f64,
    pub x_error: f64,
    pub y: f64,
    pub y_range: (f64, f64),
}

impl Chart {
    pub fn bars(title: String, unit: &'static str, mut groups: Vec<(String, Vec<Bar>)>) -> Self {
        let count = |groups: &[(_, Vec<Bar>)]| groups.iter().map(|(_, bars)| bars.len()).sum();
        let (total, mut so_far): (usize, _) = (count(&groups), 0);
        if total > MOST_BARS {
            groups.retain_mut(|(_, bars)| {
                bars.truncate(MOST_BARS_IN_GROUP);
                so_far += bars.len();
                so_far <= MOST_BARS
            });
        }
        let note = note(&[(count(&groups), total, "bars")]);
        Self { title, note, body: Body::Bars { unit, groups, line_at: None } }
    }

    /// Bars with a line at 1.
    pub fn ratios(title: String, unit: &'static str, groups: Vec<(String, Vec<Bar>)>) -> Self {
        let mut chart = Self::bars(title, unit, groups);
        if let Body::Bars { line_at, .. } = &mut chart.body {
            *line_at = Some(1.0);
        }
        chart
    }

    pub fn panels(
        title: String,
        x_unit: &'static str,
        y_unit: &'static str,
        mut panels: Vec<Panel>,
    ) -> Self {
        let count = |panels: &[Panel]| {
            let series = panels.iter().map(|panel| panel.series.len()).sum();
            [panels.len(), series, panels.iter().flat_map(Panel::points).count()]
        };
        let total = count(&panels);
        panels.truncate(MOST_PANELS);
        for panel in &mut panels {
            panel.series.truncate(MOST_SERIES);
            panel.series.iter_mut().for_each(Series::thin);
        }
        let shown = count(&panels);
        let note =
            note(&[0, 1, 2].map(|at| (shown[at], total[at], ["panels", "series", "points"][at])));
        Self { title, note, body: Body::Panels { x_unit, y_unit, panels } }
    }

    pub fn title(&self) -> &str {
        &self.title
    }

    pub fn svg(&self) -> Result<String> {
        plot::svg(self.height(), |canvas| self.draw(canvas))
    }

    pub fn png(&self) -> Result<Vec<u8>> {
        plot::png(self.height(), |canvas| self.draw(canvas))
    }

    /// Where the body starts.
    fn top(&self) -> u32 {
        TITLE_HEIGHT + if self.note.is_some() { NOTE_HEIGHT } else { 0 }
    }

    fn height(&self) -> u32 {
        self.top()
            + match &self.body {
                Body::Bars { groups, .. } => {
                    58 + BAR_HEIGHT as u32
                        * groups.iter().map(|(_, bars)| bars.len() as u32 + 1).sum::<u32>()
                }
                Body::Panels { panels, .. } => PANEL_HEIGHT * panels.len() as u32,
            }
    }

    fn draw(&self, canvas: &DrawingArea<impl Backend, Shift>) -> Result<()> {
        label(canvas, &self.title, (12, 20), 20, HPos::Left)?;
        if let Some(note) = &self.note {
            label(canvas, note, (12, TITLE_HEIGHT as i32 + 2), 15, HPos::Left)?;
        }
        match &self.body {
            Body::Bars { unit, groups, line_at } => {
                draw_bars(canvas, self.top(), unit, groups, *line_at)
            }
            Body::Panels { x_unit, y_unit, panels } => {
                (0..).zip(panels).try_for_each(|(index, panel)| {
                    panel.draw(canvas, self.top() + index * PANEL_HEIGHT, [x_unit, y_unit])
                })
            }
        }
    }
}

/// From how many of each thing are shown, and how many there are.
fn note(counts: &[(usize, usize, &str)]) -> Option<String> {
    let short = counts.iter().filter(|(shown, total, _)| shown < total);
    let parts =
        Vec::from_iter(short.map(|(shown, total, what)| format!("{shown} of {total} {what}")));
    (!parts.is_empty()).then(|| format!("This shows {}; results.csv has all.", parts.join(", ")))
}

/// Without the noise that sums of decimal steps have.
fn tick(value: &f64) -> String {
    ((value * 1e9).round() / 1e9 + 0.0).to_string()
}

fn whisker(from: (i32, i32), to: (i32, i32)) -> [(i32, i32); 6] {
    let across = |(x, y): (i32, i32), side: i32| {
        if from.1 == to.1 && from.0 != to.0 { (x, y + side) } else { (x + side, y) }
    };
    [across(from, -4), across(from, 4), from, to, across(to, -4), across(to, 4)]
}

fn draw_bars(
    canvas: &DrawingArea<impl Backend, Shift>,
    top: u32,
    unit: &str,
    groups: &[(String, Vec<Bar>)],
    line_at: Option<f64>,
) -> Result<()> {
    // The labels' column widens for long ones.
    let labels = groups.iter().flat_map(|(_, bars)| bars).map(|bar| bar.label.chars().count());
    let longest = labels.max().unwrap_or(0).clamp(32, 48);
    let left = 250 * longest as i32 / 32;
    let bars = || groups.iter().flat_map(|(_, bars)| bars);
    let mut values = Vec::from_iter(bars().map(|bar| bar.value));
    values.sort_by(f64::total_cmp);
    let median = values.get(values.len() / 2).filter(|_| line_at.is_some());
    let cut = median.map_or(f64::INFINITY, |median| LONGEST_RATIO * median.max(1.0));
    let largest = bars()
        .map(|bar| if bar.value > cut { cut } else { bar.range.1.max(bar.value) })
        .fold(line_at.unwrap_or(1e-9), f64::max);
    let mut chart = ChartBuilder::on(canvas)
        .margin_top(top)
        .margin_left(left)
        .margin_right(20)
        .x_label_area_size(50)
        .build_cartesian_2d(0.0..largest.min(1e12) * 1.12, 0.0..1.0)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_y_mesh().max_light_lines(0).bold_line_style(GRID);
    mesh.x_label_formatter(&tick).label_style(font(15)).x_desc(unit).draw()?;
    let x = |value: f64| chart.backend_coord(&(value.clamp(0.0, largest.min(1e12)), 0.0)).0;
    let mut middles = (0..).map(|row| top as i32 + BAR_HEIGHT / 2 + BAR_HEIGHT * row);
    for (heading, bars) in groups {
        label(canvas, &shortened(heading, 100), (12, middles.next().unwrap_or(0)), 16, HPos::Left)?;
        for (bar, y) in bars.iter().zip(&mut middles) {
            let (low, high) = (x(bar.range.0), x(bar.range.1));
            label(canvas, &shortened(&bar.label, longest), (left - 8, y), 15, HPos::Right)?;
            canvas.draw(&Rectangle::new(
                [(x(0.0), y - 9), (x(bar.value), y + 9)],
                colour(bar.colour).filled(),
            ))?;
            if let Some(at) = line_at.map(x) {
                let ends = [(at, y - BAR_HEIGHT / 2), (at, y + BAR_HEIGHT / 2)];
                canvas.draw(&PathElement::new(ends, BLACK))?;
            }
            if bar.value > largest {
                let end = x(bar.value);
                let tip = [(end, y - 9), (end + 10, y), (end, y + 9)];
                canvas.draw(&Polygon::new(tip, colour(bar.colour).filled()))?;
                label(canvas, &figure(bar.value), (end + 16, y), 15, HPos::Left)?;
                continue;
            }
            canvas.draw(&PathElement::new(whisker((low, y), (high.max(low + 1), y)), BLACK))?;
            // A figure stays clear of the line.
            let end = line_at.map(x).filter(|at| (high..high + 56).contains(at)).unwrap_or(high);
            label(canvas, &figure(bar.value), (end + 6, y), 15, HPos::Left)?;
        }
    }
    Ok(())
}

impl Series {
    /// Keeps both ends, and evenly spaced points between them.
    fn thin(&mut self) {
        if self.points.len() > MOST_POINTS {
            let last = self.points.len() - 1;
            let kept = (0..MOST_POINTS).map(|step| self.points[step * last / (MOST_POINTS - 1)]);
            self.points = kept.collect();
        }
    }

    fn ink(&self) -> RGBColor {
        colour(self.style % GREY)
    }

    fn mark(
        &self,
        canvas: &DrawingArea<impl Backend, Shift>,
        (x, y): (i32, i32),
        size: i32,
    ) -> Result<()> {
        let ink = if self.is_peer { self.ink().stroke_width(1) } else { self.ink().filled() };
        Ok(match self.style / GREY % 3 {
            0 => canvas.draw(&Circle::new((x, y), size, ink)),
            1 => canvas.draw(&Rectangle::new([(x - size, y - size), (x + size, y + size)], ink)),
            _ => canvas.draw(&TriangleMarker::new((x, y), size + 2, ink)),
        }?)
    }
}

impl Panel {
    pub fn points(&self) -> impl Iterator<Item = &Point> {
        self.series.iter().flat_map(|series| &series.points)
    }

    fn draw(
        &self,
        canvas: &DrawingArea<impl Backend, Shift>,
        top: u32,
        [x_unit, y_unit]: [&str; 2],
    ) -> Result<()> {
        // The legend widens for long names.
        let names = self.series.iter().map(|series| series.name.chars().count());
        let longest = names.max().unwrap_or(0).clamp(20, 32);
        let legend = 30 + 8 * longest as u32;
        label(canvas, &shortened(&self.heading, 100), (12, top as i32 + 12), 16, HPos::Left)?;
        let largest =
            |read: fn(&Point) -> f64| self.points().map(read).fold(1e-9, f64::max).min(1e12);
        let right = largest(|point| point.x + point.x_error).max(SHORTEST_AXIS);
        let highest = largest(|point| point.y_range.1.max(point.y));
        let area = canvas.clone().shrink((0, top + 30), (WIDTH - legend, PANEL_HEIGHT - 36));
        let mut chart = ChartBuilder::on(&area)
            .margin_left(14)
            .x_label_area_size(46)
            .y_label_area_size(80)
            .build_cartesian_2d(-0.03 * right..1.06 * right, 0.0..1.1 * highest)?;
        let is_whole = self.points().all(|point| point.x.fract() == 0.0);
        let x_tick = |value: &f64| {
            Some(tick(value)).filter(|text| !(is_whole && text.contains('.'))).unwrap_or_default()
        };
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).bold_line_style(GRID).label_style(font(15)).y_labels(6);
        mesh.x_labels(8)
            .x_label_formatter(&x_tick)
            .y_label_formatter(&tick)
            .x_desc(x_unit)
            .y_desc(y_unit)
            .draw()?;
        let at =
            |x: f64, y: f64| chart.backend_coord(&(x.clamp(0.0, right), y.clamp(0.0, highest)));
        let spacing = 22.min((PANEL_HEIGHT as usize - 60) / self.series.len().max(1)) as i32;
        for (index, series) in (0..).zip(&self.series) {
            let line = series.points.iter().map(|point| at(point.x, point.y));
            let ink = series.ink();
            canvas.draw(&PathElement::new(
                line.collect::<Vec<_>>(),
                ink.stroke_width(if series.is_peer { 1 } else { 2 }),
            ))?;
            for &Point { x, x_error, y, y_range: (low, high) } in &series.points {
                canvas.draw(&PathElement::new(whisker(at(x, low), at(x, high)), ink))?;
                if x_error > 0.0 {
                    canvas.draw(&PathElement::new(
                        whisker(at(x - x_error, y), at(x + x_error, y)),
                        ink,
                    ))?;
                }
                series.mark(canvas, at(x, y), 4)?;
            }
            let (x, y) = ((WIDTH - legend) as i32 + 20, top as i32 + 44 + index * spacing);
            series.mark(canvas, (x, y), 5)?;
            label(canvas, &shortened(&series.name, longest), (x + 12, y), 15, HPos::Left)?;
        }
        Ok(())
    }
}
