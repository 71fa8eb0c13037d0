//! Another trace as the reference.

use anyhow::Result;
use tokscope_trace::Trace;
use tokscope_trace::table::Table;

use super::{Operand, Reference, Step};

/// A trace that stands for its model.
pub struct Recording {
    trace: Trace,
    steps: Vec<Step>,
}

impl Recording {
    pub fn new(trace: &Trace) -> Self {
        let heads = trace.declared_settings().get("heads").and_then(|it| it.as_u64());
        let queries = trace.tables().iter().find(|(name, _)| name.ends_with(".q"));
        let head_size = queries.and_then(|(_, it)| it.width.checked_div(heads? as usize));
        let step = |(index, (name, table)): (usize, (&String, &Table))| {
            let operand = match name.rsplit('.').next() {
                Some("q" | "q_norm" | "q_rope" | "q_proj" | "queries") => Some(Operand::Queries),
                Some("k" | "k_norm" | "k_rope" | "k_proj" | "keys") => Some(Operand::Keys),
                _ => None,
            };
            Step {
                name: name.clone(),
                width: table.width,
                inputs: Vec::from_iter(index.checked_sub(1)),
                head_size: head_size.filter(|&it| it > 0 && table.width.is_multiple_of(it)),
                operand,
                rotated: operand.and(head_size).into_iter().collect(),
                ..Step::default()
            }
        };
        Self { trace: trace.clone(), steps: trace.tables().iter().enumerate().map(step).collect() }
    }
}

impl Reference for Recording {
    fn steps(&self) -> &[Step] {
        &self.steps
    }

    fn replay(&mut self, values: &Trace) -> Result<Trace> {
        anyhow::ensure!(
            values.tokens() == self.trace.tokens(),
            "{} has other tokens than {}, so its values cannot be matched with that; run both on the same ids",
            values.name,
            self.trace.name
        );
        Ok(self.trace.clone())
    }

    fn can_replace(&self) -> bool {
        false
    }
}
