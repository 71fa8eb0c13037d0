//! The steps that a trace leaves out before each hook that it has.

use std::collections::BTreeSet;

use itertools::Itertools;
use tokscope_trace::Trace;
use tokscope_trace::table::Table;

use crate::reference::Step;

/// The steps whose outputs the trace has, in the order of execution.
pub fn recorded<'a>(
    steps: &'a [Step],
    trace: &'a Trace,
) -> impl Iterator<Item = (usize, &'a Table)> {
    steps.iter().enumerate().filter_map(|(index, step)| Some((index, trace.table(&step.name)?)))
}

pub struct Span {
    pub end: usize,
    /// The nearest recorded steps upstream.
    pub sources: BTreeSet<usize>,
    /// The steps in between.
    pub hidden: BTreeSet<usize>,
}

impl Span {
    pub fn ending_at(end: usize, steps: &[Step], trace: &Trace) -> Self {
        let (mut sources, mut hidden) = (BTreeSet::new(), BTreeSet::new());
        let mut pending = steps[end].inputs.clone();
        while let Some(input) = pending.pop() {
            if trace.has(&steps[input].name) {
                sources.insert(input);
            } else if hidden.insert(input) {
                pending.extend(&steps[input].inputs);
            }
        }
        Self { end, sources, hidden }
    }

    pub fn steps<'a>(&self, all: &'a [Step]) -> impl Iterator<Item = &'a Step> {
        self.hidden.iter().chain([&self.end]).map(|&index| &all[index])
    }

    pub fn mistakes<'a>(&self, all: &'a [Step]) -> impl Iterator<Item = &'a String> {
        self.steps(all).flat_map(|step| &step.mistakes)
    }

    /// The hidden steps that an engine would think of as operations of their own.
    pub fn operations<'a>(&self, all: &'a [Step]) -> Vec<&'a Step> {
        let hidden = self.hidden.iter().map(|&index| &all[index]);
        hidden.filter(|step| step.terms > 1 || !step.mistakes.is_empty()).collect_vec()
    }

    pub fn describe(&self, all: &[Step]) -> Option<String> {
        let operations = self.operations(all);
        let first = &operations.first()?.name;
        Some(match operations.len() {
            1 => format!("the fault may also lie in {first}, which is not recorded"),
            count => format!(
                "the fault may also lie in the {count} unrecorded steps from {first} on; record them to narrow it down"
            ),
        })
    }
}
