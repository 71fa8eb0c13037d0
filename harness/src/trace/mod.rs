//! Traces: the activations of one sequence, hook by hook.

pub(crate) mod foreign;
pub(crate) mod names;
mod npy;
mod precision;
mod reader;
pub(crate) mod record;
pub(crate) mod table;
pub(crate) mod unmatched;
pub(crate) mod weights_id;
mod writer;

use std::collections::BTreeMap;

use tokscope_engine::{Hook, KvType};

pub use precision::Precision;
use table::Table;
pub use writer::TraceWriter;

const FORMAT: &str = "tokscope-trace";
const VERSION: &str = "1";
pub(crate) const KV_TYPE_KEY: &str = "kv_type";

/// The tokens that a trace was made from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Sequence {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
}

impl Sequence {
    /// One more than the furthest position.
    pub fn reach(&self) -> usize {
        self.positions.iter().max().map_or(0, |&last| last as usize + 1)
    }

    pub fn new(tokens: Vec<u32>) -> Self {
        Self { positions: (0..).take(tokens.len()).collect(), tokens }
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether there is one token, or one over and over.
    pub fn is_uniform(&self) -> bool {
        self.tokens.iter().all(|token| *token == self.tokens[0])
    }
}

/// A trace file, mapped rather than loaded.
#[derive(Clone, Debug)]
pub struct Trace {
    pub(crate) name: String,
    pub(crate) sequence: Sequence,
    pub(crate) hooks: BTreeMap<Hook, Table>,
    /// Tensors of the right shape whose names are not among this version's hooks.
    pub(crate) others: BTreeMap<String, Table>,
    pub(crate) unmatched: unmatched::Unmatched,
    pub(crate) metadata: BTreeMap<String, String>,
    precision: Option<Precision>,
}

impl Trace {
    /// The token ids.
    pub fn tokens(&self) -> &[u32] {
        &self.sequence.tokens
    }

    /// The hooks that it holds, in the order of the pass.
    pub fn hooks(&self) -> impl Iterator<Item = Hook> {
        self.hooks.keys().copied()
    }

    /// One token's values at a hook, if the trace has both.
    pub fn row(&self, hook: Hook, token: usize) -> Option<Vec<f32>> {
        self.hooks.get(&hook).filter(|_| token < self.sequence.len()).map(|table| table.row(token))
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
                .map_err(|problem| anyhow::anyhow!("{}: {problem} with --precision", self.name)),
            (None, None) => Ok(self.storage()),
        }
    }

    /// The type of its producer's KV cache if that was compressed, and otherwise f32.
    pub(crate) fn compressed_cache(&self) -> anyhow::Result<KvType> {
        let named = self.metadata.get(KV_TYPE_KEY).map(|name| name.parse::<KvType>()).transpose();
        let named = named.map_err(|problem| anyhow::anyhow!("{}: {problem}", self.name))?;
        Ok(named.filter(|it| it.is_compressed()).unwrap_or(KvType::F32))
    }

    /// The settings that it says it was made with.
    pub(crate) fn declared_settings(&self) -> serde_json::Map<String, serde_json::Value> {
        let settings = self.metadata.get("config").and_then(|text| serde_json::from_str(text).ok());
        settings.unwrap_or_default()
    }

    /// The same trace with only some of the tensors that are no hooks. The rest count as ignored,
    /// so that their types do not widen any limit.
    pub(crate) fn keeping_others(&self, is_kept: impl Fn(&str) -> bool) -> Self {
        let mut trace = self.clone();
        for (name, table) in trace.others.extract_if(.., |name, _| !is_kept(name)) {
            let floats = Some(table.width * self.sequence.len());
            trace.unmatched.arrays.push(unmatched::Ignored { name, floats });
        }
        trace
    }

    /// The coarsest type among the tensors.
    pub(crate) fn storage(&self) -> Precision {
        let types = self.hooks.values().chain(self.others.values()).map(Table::precision);
        types.max_by(|a, b| a.unit().total_cmp(&b.unit())).unwrap_or(Precision::F32)
    }
}
