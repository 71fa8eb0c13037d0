//! Which plots a sweep gets, and what each shows.

use indexmap::IndexSet;
use itertools::Itertools;

use super::charts::{Bar, Chart, Panel, Point, Series};
use super::configurations::{
    Configuration, KernelNames, configurations, engine_name, fastest, gpu_mark, grouped, types,
};
use super::contests::contests;
use super::plot::GREY;
use crate::bench::results::{OURS, Phase, Row};

const UNIT: &str = "tokens a second (median and interval)";

/// Every plot's file name without its ending, and the plot unless it has nothing to compare.
pub fn charts(rows: &[Row]) -> Vec<(String, Option<Chart>)> {
    let all = configurations(rows);
    let has_several_peers = all.iter().map(|it| &it.any().engine).unique().count() > 2;
    let styles = rows.iter().map(style_name).collect();
    let engines = rows.iter().map(|row| &*row.engine).collect();
    let plots =
        Plots { kernel_names: KernelNames::of(&all), all, styles, engines, has_several_peers };
    let mut charts = vec![("load".into(), by_concurrency(rows))];
    for phase in [Phase::Decode, Phase::Prefill] {
        charts.extend([
            (format!("{phase}"), plots.by_quant(phase)),
            (format!("{phase}-by-peer"), plots.by_peer(rows, phase)),
            (format!("{phase}-by-board"), plots.by_board(phase)),
            (format!("{phase}-by-threads"), plots.by_threads(phase)),
            (format!("{phase}-by-depth"), plots.by_depth(phase)),
            (format!("{phase}-by-kl"), plots.by_divergence(phase)),
        ]);
    }
    charts
}

/// A panel for each board, model and length, and in it a series for each quantization and thread count.
fn by_concurrency(rows: &[Row]) -> Option<Chart> {
    let loaded: Vec<_> =
        rows.iter().filter(|row| row.concurrency.and(row.speed()).is_some()).collect();
    let heading = |row: &&Row| {
        format!(
            "{}: {}, {} tokens after a prompt of {}",
            row.board, row.model, row.tokens, row.depth
        )
    };
    let name = |row: &&Row| match row.threads {
        0 => format!("{} {}", row.engine, row.quant),
        _ => format!("{}, {}", types(row), threads(row)),
    };
    let names = IndexSet::<String>::from_iter(loaded.iter().map(name));
    let series = |mut rows: Vec<&Row>| {
        rows.sort_by_key(|row| row.concurrency);
        let name = name(&rows[0]);
        let points = rows.iter().filter_map(|row| point(row, row.concurrency? as f64, 0.0));
        let style = names.get_index_of(&name).unwrap_or(0);
        Series { name, style, is_peer: rows[0].engine != OURS, points: points.collect() }
    };
    let panels = grouped(&loaded, heading).into_iter().map(|rows| Panel {
        heading: heading(&rows[0]),
        series: grouped(&rows, name).into_iter().map(series).collect(),
    });
    of_panels("Total speed under load".into(), "requests at once", panels)
}

/// Leaves out the panels that have nothing to compare.
fn of_panels(
    title: String,
    x_unit: &'static str,
    panels: impl Iterator<Item = Panel>,
) -> Option<Chart> {
    let panels: Vec<_> = panels
        .filter(|panel| panel.points().map(|point| point.x.to_bits()).unique().count() > 1)
        .collect();
    (!panels.is_empty()).then(|| Chart::panels(title, x_unit, "tokens a second", panels))
}

struct Plots<'a> {
    all: Vec<Configuration<'a>>,
    kernel_names: KernelNames<'a>,
    styles: IndexSet<String>,
    engines: IndexSet<&'a str>,
    /// Then each quantization gets its own panels, and a series's colour is its engine's.
    has_several_peers: bool,
}

/// Rows that share it share a colour.
fn style_name(row: &Row) -> String {
    types(row) + gpu_mark(row)
}

fn threads(row: &Row) -> String {
    format!("{} thread{}", row.threads, if row.threads == 1 { "" } else { "s" })
}

/// To follow a peer's name, if its ratio rests on little.
fn doubt(ours: &Row, peer: &Row) -> String {
    match (ours.figures.samples.len().min(peer.figures.samples.len()), peer.figures.clean_turns) {
        (1, _) => ", one turn".into(),
        (turns, Some(clean)) if clean < turns => format!(", {clean} of {turns} clean"),
        _ => String::new(),
    }
}

fn point(row: &Row, x: f64, x_error: f64) -> Option<Point> {
    Some(Point { x, x_error, y: row.speed()?, y_range: row.interval()? })
}

impl<'a> Plots<'a> {
    fn name(&self, row: &Row) -> String {
        if row.engine != OURS {
            return match &row.origin.export {
                // Without the type of its cache, for which a label has no room.
                Some(format) => {
                    let weights = format.split(',').next().unwrap_or_default();
                    format!("{} {weights} for {}", row.engine, row.quant)
                }
                None => format!("{} {}", row.engine, style_name(row)),
            };
        }
        let engine = (self.engines.len() > 1).then(|| OURS.to_owned());
        [engine, Some(types(row)), self.kernel_names.if_several(row)]
            .into_iter()
            .flatten()
            .join(" ")
    }

    fn style(&self, row: &Row) -> usize {
        self.styles.get_index_of(&style_name(row)).unwrap_or(0)
    }

    fn engine_style(&self, row: &Row) -> usize {
        self.engines.get_index_of(&*row.engine).unwrap_or(0)
    }

    fn by_peer(&self, rows: &[Row], phase: Phase) -> Option<Chart> {
        let groups =
            contests(rows).into_iter().filter(|it| it.ours.phase == phase).map(|contest| {
                let Row { board, model, tokens, depth, .. } = contest.ours;
                let cell = format!("{}, {}", types(contest.ours), threads(contest.ours));
                let bars = contest.peers.iter().map(|peer| Bar {
                    label: engine_name(peer.row) + &doubt(contest.ours, peer.row),
                    value: peer.ratio,
                    range: peer.interval,
                    colour: self.engine_style(peer.row) % GREY,
                });
                (
                    format!("{board}: {model} {cell}, {tokens} tokens at depth {depth}"),
                    bars.collect(),
                )
            });
        let groups: Vec<_> = groups.collect();
        let title = format!("Speed of {phase} against each peer: past the line, {OURS} is faster");
        let unit = "our speed over the peer's (median and interval)";
        (!groups.is_empty()).then(|| Chart::ratios(title, unit, groups))
    }

    fn bars(
        &self,
        title: String,
        phase: Phase,
        heading: impl Fn(&Row) -> String,
        label: impl Fn(&Row) -> String,
    ) -> Option<Chart> {
        let best: Vec<_> = self.all.iter().filter_map(|it| it.best(phase)).collect();
        let bar = |row: &&Row| {
            let colour = if row.engine == OURS { self.style(row) % GREY } else { GREY };
            Some(Bar {
                label: format!("{}, {}", label(row), threads(row)),
                value: row.speed()?,
                range: row.interval()?,
                colour,
            })
        };
        let groups = grouped(&best, |row| heading(row)).into_iter();
        let groups: Vec<_> =
            groups.map(|rows| (heading(rows[0]), rows.iter().filter_map(bar).collect())).collect();
        (!groups.is_empty()).then(|| Chart::bars(title, UNIT, groups))
    }

    fn by_quant(&self, phase: Phase) -> Option<Chart> {
        let heading = |row: &Row| {
            format!("{}: {}, {} tokens at depth {}", row.board, row.model, row.tokens, row.depth)
        };
        self.bars(format!("Speed of {phase} by quantization"), phase, heading, |row| self.name(row))
    }

    fn by_board(&self, phase: Phase) -> Option<Chart> {
        let heading = |row: &Row| {
            format!(
                "{}, {}, {} tokens at depth {}",
                row.model,
                self.name(row),
                row.tokens,
                row.depth
            )
        };
        let first = &self.all.first()?.any().board;
        self.all.iter().find(|it| it.any().board != *first)?;
        self.bars(format!("Speed of {phase} by board"), phase, heading, |row| row.board.clone())
    }

    /// A panel for each board and model, and in it a series for each quantization.
    fn panels(
        &self,
        title: String,
        x_unit: &'static str,
        points: impl Fn(&Configuration<'a>) -> Vec<Point>,
    ) -> Option<Chart> {
        let series = |it: &Configuration<'a>| {
            let mut points = points(it);
            let any = it.any();
            points.sort_by(|a, b| a.x.total_cmp(&b.x));
            let (name, style) = match self.has_several_peers {
                true => {
                    let kernels = self.kernel_names.if_several(any).map(|it| format!(" {it}"));
                    (engine_name(any) + &kernels.unwrap_or_default(), self.engine_style(any))
                }
                false => (self.name(any), self.style(any)),
            };
            (!points.is_empty()).then_some(Series {
                name,
                style,
                is_peer: any.engine != OURS,
                points,
            })
        };
        let heading = |it: &Configuration<'a>| {
            let any = it.any();
            let quant =
                if self.has_several_peers { format!(" {}", types(any)) } else { String::new() };
            format!("{}: {}{quant}", any.board, any.model)
        };
        let panels = grouped(&self.all, heading).into_iter().map(|group| Panel {
            heading: heading(&group[0]),
            series: group.iter().filter_map(series).collect(),
        });
        of_panels(title, x_unit, panels)
    }

    fn by_threads(&self, phase: Phase) -> Option<Chart> {
        self.panels(format!("Speed of {phase} by threads"), "threads", |it| {
            let groups = grouped(&it.shallowest(phase), |row| row.threads);
            groups
                .iter()
                .filter_map(|rows| point(fastest(rows)?, rows[0].threads as f64, 0.0))
                .collect()
        })
    }

    fn by_depth(&self, phase: Phase) -> Option<Chart> {
        self.panels(
            format!("Speed of {phase} by depth, at the best thread count"),
            "tokens in the cache",
            |it| {
                let groups = grouped(&it.of_phase(phase), |row| row.depth);
                groups
                    .iter()
                    .filter_map(|rows| point(fastest(rows)?, rows[0].depth as f64, 0.0))
                    .collect()
            },
        )
    }

    fn by_divergence(&self, phase: Phase) -> Option<Chart> {
        let title = format!("Speed of {phase} against accuracy: up and left is better");
        self.panels(
            title,
            "KL divergence from the unquantized model (mean and standard error)",
            |it| {
                Vec::from_iter(it.best(phase).and_then(|row| {
                    let (mean, error) = row.divergence()?;
                    point(row, mean, error)
                }))
            },
        )
    }
}
