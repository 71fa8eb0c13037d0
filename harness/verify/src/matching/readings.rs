//! Every way in which each array of a dump could be read as each step.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use itertools::Itertools;
use rayon::prelude::*;
use tokscope_trace::dump::Dump;
use tokscope_trace::table::{RawTensor, Table, rows_in};
use tokscope_trace::view::{Change, Gather, Selection, View};

use super::layouts::{Kind, UNTILE};
use super::probe::{Grid, Probe};
use crate::reference::Step;

/// A view of arrays of one shape.
#[derive(Debug)]
pub struct Layout {
    pub view: View,
    gather: Gather,
    pub rows: usize,
    width: usize,
    /// Where the values of each of the grid's rows lie in the array.
    places: Vec<Option<Vec<usize>>>,
    /// How much it assumes: 0 takes the whole array in some order of its axes.
    pub assumptions: usize,
    /// It takes at most half of the array, unlike one that only drops padding from each row.
    pub cuts_rows: bool,
}

impl Layout {
    fn new(view: View, shape: &[usize], tokens: usize, width: usize, grid: &Grid) -> Option<Self> {
        let gather = view.on(shape).ok()?;
        let (rows, len) = (rows_in(&gather.shape, tokens)?, gather.shape.iter().product::<usize>());
        let is_change = |it: &&Change| match it {
            Change::Transpose(order) => *order == UNTILE,
            _ => matches!(it, Change::Reorder(_) | Change::Divide(_)),
        };
        let changes = view.changes().iter().filter(is_change).count();
        let is_whole = len == shape.iter().product::<usize>();
        let places = grid.tokens.iter().map(|token| {
            let row = token.checked_sub(tokens - rows)?;
            Some(grid.columns.iter().map(|at| gather.source(row * width + at)).collect())
        });
        let places = (len == rows * width).then(|| places.collect())?;
        let moves_axes = view.changes().iter().any(|it| matches!(it, Change::Transpose(_)));
        let is_needless =
            is_whole && changes == 0 && !moves_axes && rows_in(shape, tokens) == Some(rows);
        let view = if is_needless && rows == tokens { View::default() } else { view };
        let assumptions = changes + usize::from(!is_whole) + usize::from(rows < tokens);
        let cuts = |it: &Change| matches!(it, Change::Select(all) if all.len() > 1 && all[0] == Selection::ALL);
        let cuts_rows = 2 * len <= shape.iter().product() && view.changes().iter().any(cuts);
        Some(Self { view, gather, rows, width, places, assumptions, cuts_rows })
    }

    fn last_row(&self) -> impl Iterator<Item = usize> {
        (0..self.width).map(|at| self.gather.source((self.rows - 1) * self.width + at))
    }
}

/// One array under one view.
#[derive(Debug)]
pub struct Reading {
    pub array: usize,
    pub layout: Arc<Layout>,
    pub probe: Probe,
    table: OnceLock<Table>,
}

impl Reading {
    /// Whether they share values, so that they cannot be two steps.
    pub fn overlaps(&self, other: &Self) -> bool {
        let by_columns = || {
            let taken: HashSet<_> = self.layout.last_row().collect();
            other.layout.last_row().any(|place| taken.contains(&place))
        };
        let is_whole = self.layout.assumptions == 0 || other.layout.assumptions == 0;
        self.array == other.array && (is_whole || by_columns())
    }
}

pub struct Readings<'a> {
    /// The dump's arrays of floats.
    pub arrays: Vec<&'a RawTensor>,
    tokens: usize,
    kinds: Vec<(Grid, Vec<Arc<Reading>>)>,
    kind_of_step: Vec<usize>,
}

impl<'a> Readings<'a> {
    pub fn new(dump: &'a Dump, names: &[&str], steps: &[Step], tokens: usize) -> Self {
        let arrays = names.iter().filter_map(|name| dump.array(name));
        let arrays = arrays.filter(|it| it.float_count() > Some(0)).collect_vec();
        let last_layer = steps.iter().filter_map(|step| step.role().1).max();
        let end = steps.iter().position(|step| step.role().1 == last_layer).unwrap_or(0);
        let mut distinct: Vec<Kind> = Vec::new();
        let kind_of_step = steps.iter().enumerate().map(|(index, step)| {
            let mut later = steps[index..].iter().take_while(|it| it.role().1 == step.role().1);
            let is_narrow = step.operand.is_some()
                && later.any(|it| it.operand == step.operand && it.head_size > step.head_size);
            let kind = Kind::of(step, index >= end && step.head_size.is_none(), is_narrow);
            distinct.iter().position(|it| *it == kind).unwrap_or_else(|| {
                distinct.push(kind);
                distinct.len() - 1
            })
        });
        let kind_of_step = kind_of_step.collect();
        let kinds = distinct.par_iter().map(|kind| read_all(kind, &arrays, tokens)).collect();
        Self { arrays, tokens, kinds, kind_of_step }
    }

    pub fn grid(&self, step: usize) -> &Grid {
        &self.kinds[self.kind_of_step[step]].0
    }

    /// Sorted by array, and then by how much they assume.
    pub fn of_step(&self, step: usize) -> &[Arc<Reading>] {
        &self.kinds[self.kind_of_step[step]].1
    }

    pub fn of_array(&self, step: usize, array: usize) -> &[Arc<Reading>] {
        let all = self.of_step(step);
        let start = all.partition_point(|it| it.array < array);
        &all[start..all.partition_point(|it| it.array <= array)]
    }

    pub fn with_view(&self, step: usize, array: usize, view: &View) -> Option<Arc<Reading>> {
        self.of_array(step, array).iter().find(|it| it.layout.view == *view).cloned()
    }

    pub fn table<'r>(&self, reading: &'r Reading) -> &'r Table {
        reading.table.get_or_init(|| {
            let table = self.arrays[reading.array].rows_in_view(&reading.layout.view, self.tokens);
            table.expect("the view was made for this shape")
        })
    }

    /// Whether its last row is probabilities or their logarithms, and so not logits.
    pub fn is_normalised(&self, reading: &Reading) -> bool {
        let flat = self.arrays[reading.array].flat().expect("it holds floats");
        let row = reading.layout.last_row().map(|place| f64::from(flat.at(place))).collect_vec();
        let is_one = |sum: f64| (sum - 1.0).abs() < 0.03;
        is_one(row.iter().map(|it| it.exp()).sum())
            || (row.iter().all(|&it| it >= 0.0) && is_one(row.iter().sum()))
    }
}

fn read_all(kind: &Kind, arrays: &[&RawTensor], tokens: usize) -> (Grid, Vec<Arc<Reading>>) {
    let grid = Grid::new(tokens, kind.width);
    let mut by_shape: HashMap<&[usize], Vec<Arc<Layout>>> = HashMap::new();
    let mut readings = Vec::new();
    for (array, tensor) in arrays.iter().enumerate() {
        let layouts = by_shape.entry(&tensor.shape).or_insert_with(|| {
            let views = kind.views(&tensor.shape, tokens).into_iter();
            let fitted = |view| Layout::new(view, &tensor.shape, tokens, kind.width, &grid);
            views.filter_map(fitted).sorted_by_key(|it| it.assumptions).map(Arc::new).collect()
        });
        let flat = tensor.flat().expect("it holds floats");
        for layout in layouts {
            let value = |&place: &usize| flat.at(place) / layout.gather.divisor as f32;
            let rows =
                layout.places.iter().map(|it| Some(it.as_ref()?.iter().map(value).collect()));
            let (layout, probe) = (layout.clone(), Probe::of(rows));
            readings.push(Arc::new(Reading { array, layout, probe, table: OnceLock::new() }));
        }
    }
    (grid, readings)
}
