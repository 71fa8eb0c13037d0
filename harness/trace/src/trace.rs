//! A trace, however it was made.

use std::collections::BTreeMap;

use indexmap::{IndexMap, IndexSet};
use tokscope_base::Hook;

use crate::format::recorded_order;
use crate::needs::Setting;
use crate::table::Table;
use crate::unmatched::{Ignored, Unmatched};
use crate::{Precision, Sequence, order};

/// The activations of one sequence: a `[tokens, width]` array for each hook, by its name.
///
/// A file is mapped rather than loaded. Cloning copies no activations.
#[derive(Clone, Debug)]
pub struct Trace {
    #[doc(hidden)]
    pub name: String,
    #[doc(hidden)]
    pub sequence: Sequence,
    #[doc(hidden)]
    pub unmatched: Unmatched,
    /// What each hook's array is called in the dump, where that is known to differ.
    #[doc(hidden)]
    pub origins: BTreeMap<String, String>,
    /// Hooks that have rows for the last tokens only. They count once [filled](Self::fill_tails).
    pub(crate) tails: BTreeMap<String, Table>,
    /// In the order of the pass.
    pub(crate) tables: IndexMap<String, Table>,
    metadata: BTreeMap<String, String>,
    precision: Option<Precision>,
}

impl Trace {
    #[doc(hidden)]
    pub fn new(
        name: &str,
        sequence: Sequence,
        tables: impl IntoIterator<Item = (String, Table)>,
        metadata: BTreeMap<String, String>,
    ) -> Self {
        let mut trace = Self {
            name: name.to_owned(),
            sequence,
            unmatched: Unmatched::default(),
            origins: BTreeMap::new(),
            tails: BTreeMap::new(),
            tables: IndexMap::new(),
            metadata,
            precision: None,
        };
        trace.insert(tables);
        trace
    }

    pub(crate) fn insert(&mut self, tables: impl IntoIterator<Item = (String, Table)>) {
        for (name, table) in tables {
            match table.rows() < self.sequence.len() {
                true => self.tails.insert(name, table),
                false => self.tables.insert(name, table),
            };
        }
        let by_names = order::in_pass_order(self.names()).into_iter().map(|(it, _)| it.to_owned());
        let order = self.recorded_order().unwrap_or_else(|| by_names.collect());
        self.tables.sort_by_cached_key(|name, _| order.get_index_of(name));
    }

    /// The token ids.
    pub fn tokens(&self) -> &[u32] {
        &self.sequence.tokens
    }

    /// Each token's position.
    pub fn positions(&self) -> &[u32] {
        &self.sequence.positions
    }

    /// The producer's notes, such as `prompt`.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// The names of all its arrays, in the order of the pass as recorded, or as far as names tell it.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tables.keys().map(String::as_str)
    }

    /// How many values each token has under a name, if the trace has that name.
    pub fn width(&self, name: &str) -> Option<usize> {
        self.tables.get(name).map(|table| table.width)
    }

    /// A copy of the whole `[tokens, width]` array, row after row, if the trace has that name.
    pub fn rows(&self, name: &str) -> Option<Vec<f32>> {
        let table = self.tables.get(name)?;
        let mut rows = vec![0.0; self.sequence.len() * table.width];
        table.read(0, &mut rows);
        Some(rows)
    }

    /// One token's values under a name, if the trace has both.
    pub fn row_named(&self, name: &str, token: usize) -> Option<Vec<f32>> {
        self.tables.get(name).filter(|_| token < self.sequence.len()).map(|table| table.row(token))
    }

    /// Those of its [names](Self::names) that are a [`Hook`], in the order of the pass.
    pub fn hooks(&self) -> impl Iterator<Item = Hook> {
        self.names().filter_map(|name| name.parse().ok())
    }

    /// One token's values at a hook, if the trace has both.
    pub fn row(&self, hook: Hook, token: usize) -> Option<Vec<f32>> {
        self.row_named(&hook.to_string(), token)
    }

    /// Sets what reports and errors call the trace, which for a file is its path.
    pub fn with_title(self, title: &str) -> Self {
        Self { name: title.to_owned(), ..self }
    }

    /// Overrides what the file says, or fails to say, about its producer's rounding.
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision: Some(precision), ..self }
    }

    /// The producer's rounding: as given, or as the metadata says, or else that of the coarsest tensor.
    pub fn precision(&self) -> anyhow::Result<Precision> {
        match (self.precision, self.metadata.get("precision")) {
            (Some(given), _) => Ok(given),
            (None, Some(name)) => name
                .parse()
                .map_err(|problem| Setting::Precision.needed(format!("{}: {problem}", self.name))),
            (None, None) => Ok(self.storage()),
        }
    }
}

/// For the verifier.
#[doc(hidden)]
impl Trace {
    /// In the order of the pass.
    pub fn tables(&self) -> &IndexMap<String, Table> {
        &self.tables
    }

    pub fn table(&self, name: &str) -> Option<&Table> {
        self.tables.get(name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.tables.contains_key(name)
    }

    /// The order of execution, if the metadata gives it for all names and they do not tell it.
    pub fn recorded_order(&self) -> Option<IndexSet<String>> {
        let order = recorded_order(&self.metadata)?;
        let is_needed = !self.names().all(order::is_own_name);
        (is_needed && self.names().all(|name| order.contains(name))).then_some(order)
    }

    /// The same trace without some hooks, and with no remark on them.
    pub fn without(&self, is_dropped: impl Fn(&str) -> bool) -> Self {
        let mut trace = self.clone();
        trace.tables.retain(|name, _| !is_dropped(name));
        trace.tails.retain(|name, _| !is_dropped(name));
        trace
    }

    pub fn tails(&self) -> &BTreeMap<String, Table> {
        &self.tails
    }

    /// Takes the rows that its tails lack from a reference. A tail that the reference lacks is dropped.
    pub fn fill_tails(&mut self, reference: &Trace) -> anyhow::Result<()> {
        for (name, tail) in std::mem::take(&mut self.tails) {
            let (Some(width), Some(all)) = (reference.width(&name), reference.rows(&name)) else {
                continue;
            };
            anyhow::ensure!(
                tail.width == width,
                "{}: {name} is {} wide, expected {width}; use a trace of this model",
                self.name,
                tail.width
            );
            self.insert([(name, tail.ending(&all))]);
        }
        Ok(())
    }

    /// Puts zeros before its tails, for a reader that heeds [`Table::first_recorded`].
    pub fn pad_tails(&mut self) {
        for (name, tail) in std::mem::take(&mut self.tails) {
            let zeros = vec![0.0; self.sequence.len() * tail.width];
            self.insert([(name, tail.ending(&zeros))]);
        }
    }

    /// The settings that it says it was made with.
    pub fn declared_settings(&self) -> serde_json::Map<String, serde_json::Value> {
        let settings = self.metadata.get("config").and_then(|text| serde_json::from_str(text).ok());
        settings.unwrap_or_default()
    }

    /// The same trace with only some of its names. The rest count as ignored, so that their types
    /// do not widen any limit.
    pub fn keeping(&self, is_kept: impl Fn(&str) -> bool) -> Self {
        let mut trace = self.clone();
        let dropped: BTreeMap<_, _> =
            trace.tables.extract_if(.., |name, _| !is_kept(name)).collect();
        for (name, table) in dropped {
            let floats = Some(table.width * self.sequence.len());
            trace.unmatched.arrays.push(Ignored { name, floats });
        }
        trace
    }

    /// The coarsest type among the tensors.
    pub fn storage(&self) -> Precision {
        let types = self.tables.values().map(Table::precision);
        types.max_by(|a, b| a.unit().total_cmp(&b.unit())).unwrap_or(Precision::F32)
    }
}

/// The table of a hook that the trace is known to have.
#[doc(hidden)]
impl<Name: AsRef<str>> std::ops::Index<Name> for Trace {
    type Output = Table;

    fn index(&self, hook: Name) -> &Table {
        let hook = hook.as_ref();
        self.table(hook).unwrap_or_else(|| panic!("{} has no {hook}", self.name))
    }
}
