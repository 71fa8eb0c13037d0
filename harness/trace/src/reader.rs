//! Opens a trace file and checks its shape.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, anyhow};
use tokscope_base::Hook;
use tokscope_base::bytes::Bytes;

use crate::dump::Dump;
use crate::format::{FORMAT, Metadata, VERSION};
use crate::needs::Setting;
use crate::safetensors_file::read_safetensors;
use crate::table::{RawTensor, Table};
use crate::unmatched::Ignored;
use crate::view::View;
use crate::{Sequence, Trace};

impl Trace {
    /// Opens a trace in tokscope's format.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::from_bytes(&path.display().to_string(), Bytes::map(path)?)
    }

    #[doc(hidden)]
    pub fn from_bytes(name: &str, bytes: Bytes) -> Result<Self> {
        let in_file = |problem: String| anyhow!("{name}: {problem}");
        let (tensors, metadata) = read_safetensors(&bytes).map_err(in_file)?;
        check_format(name, &metadata)?;
        Self::assemble(name, tensors, metadata, |name| name.parse::<Hook>().is_ok())
            .map_err(in_file)
    }

    /// As [`open`](Self::open), but the logits may be for the last tokens only.
    #[doc(hidden)]
    pub fn of_own_dump(dump: &Dump) -> Result<Self> {
        let name = &dump.name;
        check_format(name, &dump.metadata)?;
        let count = dump.shape("tokens").map_or(0, |shape| shape.iter().product());
        let (tails, tensors): (Vec<_>, _) =
            dump.arrays.values().flatten().cloned().partition(|it| it.is_tail(&it.name, count));
        let in_file = |problem: String| anyhow!("{name}: {problem}");
        let is_hook = |name: &str| name.parse::<Hook>().is_ok();
        let mut trace =
            Self::assemble(name, tensors, dump.metadata.clone(), is_hook).map_err(in_file)?;
        for tail in tails {
            let table = tail.rows_in_view(&View::default(), count).map_err(in_file)?;
            trace.insert([(tail.name, table)]);
        }
        Ok(trace)
    }

    /// A tensor of the wrong shape or type is an error if it `is_hook`, and is otherwise ignored.
    pub(crate) fn assemble(
        name: &str,
        mut tensors: Vec<RawTensor>,
        metadata: Metadata,
        is_hook: impl Fn(&str) -> bool,
    ) -> Result<Self, String> {
        let mut integers = |wanted: &str| {
            let index = tensors.iter().position(|tensor| tensor.name == wanted);
            index.map(|index| tensors.remove(index).integers()).transpose()
        };
        let tokens =
            integers("tokens")?.ok_or("found no `tokens` tensor; add the token ids as I64 [T]")?;
        let mut sequence = Sequence::new(tokens);
        if let Some(positions) = integers("positions")? {
            if positions.len() != sequence.len() {
                return Err(format!(
                    "found {} positions, expected one for each of the {} tokens",
                    positions.len(),
                    sequence.len()
                ));
            }
            sequence.positions = positions;
        }
        let mut tables = BTreeMap::new();
        let mut ignored = Vec::new();
        for tensor in tensors {
            match Table::new(&tensor, sequence.len()) {
                Ok(table) => drop(tables.insert(tensor.name, table)),
                Err(problem) if is_hook(&tensor.name) => return Err(problem),
                // Such as an attention mask.
                Err(_) => ignored.push(Ignored::of(&tensor)),
            }
        }
        let mut trace = Self::new(name, sequence, tables, metadata);
        trace.unmatched.arrays = ignored;
        Ok(trace)
    }
}

fn check_format(name: &str, metadata: &Metadata) -> Result<()> {
    let value = |key: &str| metadata.get(key).map(String::as_str);
    match (value("format"), value("version")) {
        (Some(FORMAT), Some(VERSION)) => Ok(()),
        (Some(FORMAT), version) => Err(anyhow!(
            "{name}: the trace's version is {:?}, expected {VERSION:?}; use a newer tokscope, or make the trace again",
            version.unwrap_or("missing")
        )),
        _ => Err(Setting::Names.needed(format!(
            "{name}: found a safetensors file that is not marked as a trace; expected the metadata format = {FORMAT:?} and version = {VERSION:?}; for another engine's dump, give its names"
        ))),
    }
}
