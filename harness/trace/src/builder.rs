//! Makes a trace from arrays in memory.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use safetensors::Dtype;

use crate::format::check_hook_name;
use crate::table::{RawTensor, Table};
use crate::{Precision, Sequence, Trace};

/// Makes a [`Trace`] from arrays in memory, with no file.
///
/// ```
/// use tokscope_trace::{Point, Precision, TraceBuilder};
///
/// let mut builder = TraceBuilder::new(&[15, 7], Precision::F32)?;
/// builder.insert("layers.0.q", &[2, 3], &[0.5, 1.0, 2.0, 3.0, 4.0, 5.0])?;
/// builder.insert("token_embed", &[2, 1], &[8.0, 9.0])?;
/// let trace = builder.build();
///
/// assert!(trace.names().eq(["token_embed", "layers.0.q"]));
/// assert_eq!(trace.rows("token_embed"), Some(vec![8.0, 9.0]));
/// assert_eq!(trace.row(Point::Q.at(0), 1), Some(vec![3.0, 4.0, 5.0]));
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct TraceBuilder {
    sequence: Sequence,
    metadata: BTreeMap<String, String>,
    tables: BTreeMap<String, Table>,
}

impl TraceBuilder {
    /// Starts a trace of `tokens` from an engine that computes at `precision`.
    pub fn new(tokens: &[u32], precision: Precision) -> Result<Self> {
        ensure!(!tokens.is_empty(), "a trace needs at least one token");
        Ok(Self {
            sequence: Sequence::new(tokens.to_vec()),
            metadata: [("precision".to_owned(), precision.to_string())].into(),
            tables: BTreeMap::new(),
        })
    }

    /// Gives each token's position, if they are not 0, 1, 2 and so on.
    pub fn set_positions(&mut self, positions: &[u32]) -> Result<()> {
        self.sequence.set_positions(positions)
    }

    /// Adds a note, such as `producer` or `prompt`.
    pub fn set_metadata(&mut self, key: &str, value: &str) {
        self.metadata.insert(key.to_owned(), value.to_owned());
    }

    /// Copies a hook's array. `shape` is `[tokens, width]` or `[1, tokens, width]`, and `values`
    /// are in row-major order. Hooks may come in any order, each once.
    pub fn insert(&mut self, name: &str, shape: &[usize], values: &[f32]) -> Result<()> {
        check_hook_name(name)?;
        ensure!(!self.tables.contains_key(name), "{name:?} was given twice; give each hook once");
        let needed = shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
        ensure!(
            values.len() == needed,
            "{name:?} has {} values, but its shape {shape:?} needs {needed}",
            values.len()
        );
        let tensor = RawTensor {
            name: name.to_owned(),
            dtype: Dtype::F32,
            shape: shape.to_vec(),
            data: bytemuck::cast_slice(values).to_vec().into(),
        };
        let table = Table::new(&tensor, self.sequence.len()).map_err(anyhow::Error::msg)?;
        self.tables.insert(tensor.name, table);
        Ok(())
    }

    /// The trace. Reports call it "the trace in memory", unless it gets [a title](Trace::with_title).
    pub fn build(self) -> Trace {
        Trace::new("the trace in memory", self.sequence, self.tables, self.metadata)
    }
}
