//! Which plots a sweep gets, and what each shows.

pub mod accuracy;
pub mod choice;
pub mod history;
pub mod memory;
pub mod speeds;

use indexmap::IndexSet;
use plotters::style::RGBColor;
use tokscope_verify::verdict::text::counted;

use super::charts::{Axis, Look, Mark, Point, Scale};
use super::plot;
use crate::advice::trust::Trust;
use crate::bench::configurations::{short_name, types};
use crate::bench::results::Row;

const SPEED: Axis = Axis { title: "tokens a second", scale: Scale::FromZero };
const DOUBTFUL: (Look, &str) = (Look::Doubtful, "doubtful");

/// In every plot, a colour is one quantization with one type of cache, whichever engine ran it.
pub struct Style<'a> {
    types: IndexSet<String>,
    trust: &'a Trust<'a>,
}

impl<'a> Style<'a> {
    pub fn of(rows: &[&Row], trust: &'a Trust<'a>) -> Self {
        Self { types: rows.iter().map(|row| types(row)).collect(), trust }
    }

    /// Grey for a peer's own export, and once the colours are used up.
    fn colour(&self, row: &Row) -> RGBColor {
        let index = self.types.get_index_of(&types(row)).filter(|_| row.origin.export.is_none());
        plot::colour(index.unwrap_or(usize::MAX))
    }

    fn is_doubtful(&self, row: &Row) -> bool {
        self.trust.doubt(row).is_some()
    }

    fn mark(&self, row: &Row, shape: usize) -> Mark {
        let look = if self.is_doubtful(row) { Look::Doubtful } else { Look::Plain };
        Mark { colour: self.colour(row), shape, look }
    }

    /// A row's speed with its interval.
    fn point(&self, row: &Row, x: f64, shape: usize) -> Option<Point> {
        Some(Point {
            y_range: row.interval(),
            ..Point::at(x, row.speed()?).marked(self.mark(row, shape))
        })
    }
}

fn threads(row: &Row) -> String {
    counted(row.threads, "thread")
}

/// The name of the model that a row's file was made from.
fn original_name(row: &Row) -> &str {
    let base = row.origin.base.as_ref().filter(|base| !row.model.starts_with(*base));
    short_name(base.unwrap_or(&row.model))
}
