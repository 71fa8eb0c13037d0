//! Opens a trace file and checks its shape.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, anyhow};
use safetensors::{SafeTensorError, SafeTensors};
use tokscope_engine::internal::Bytes;

use super::table::{RawTensor, Table};
use super::unmatched::{Ignored, Unmatched};
use super::{FORMAT, Sequence, Trace, VERSION};

pub(super) type Metadata = BTreeMap<String, String>;

/// The hooks of a hundred layers take 200 KB.
const LONGEST_HEADER: u64 = 16 << 20;
/// As in NumPy.
const MOST_DIMENSIONS: usize = 64;

impl Trace {
    /// Opens a trace in tokscope's format.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::from_bytes(&path.display().to_string(), Bytes::map(path)?)
    }

    pub(crate) fn from_bytes(name: &str, bytes: Bytes) -> Result<Self> {
        let parse = || {
            let (tensors, metadata) = read_safetensors(&bytes)?;
            check_format(&metadata)?;
            Self::assemble(name, tensors, metadata)
        };
        parse().map_err(|problem| anyhow!("{name}: {problem}"))
    }

    pub(super) fn assemble(
        name: &str,
        mut tensors: Vec<RawTensor>,
        metadata: Metadata,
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
        let (mut hooks, mut others) = (BTreeMap::new(), BTreeMap::new());
        let mut unmatched = Unmatched::default();
        for tensor in tensors {
            match (tensor.name.parse(), Table::new(&tensor, sequence.len())) {
                (Ok(hook), table) => drop(hooks.insert(hook, table?)),
                (Err(_), Ok(table)) => drop(others.insert(tensor.name, table)),
                // Such as an attention mask.
                (Err(_), Err(_)) => unmatched.arrays.push(Ignored::of(&tensor)),
            }
        }
        let name = name.to_owned();
        Ok(Self { name, sequence, hooks, others, unmatched, metadata, precision: None })
    }
}

fn check_format(metadata: &Metadata) -> Result<(), String> {
    let value = |key: &str| metadata.get(key).map(String::as_str);
    match (value("format"), value("version")) {
        (Some(FORMAT), Some(VERSION)) => Ok(()),
        (Some(FORMAT), version) => Err(format!(
            "the trace's version is {:?}, expected {VERSION:?}; use a newer tokscope, or make the trace again",
            version.unwrap_or("missing")
        )),
        _ => Err(format!(
            "found a safetensors file that is not marked as a trace; expected the metadata format = {FORMAT:?} and version = {VERSION:?}; for another engine's dump, give its names with --names"
        )),
    }
}

pub(super) fn check_rank(rank: usize) -> Result<(), String> {
    match rank {
        ..=MOST_DIMENSIONS => Ok(()),
        _ => Err(format!(
            "has {rank} dimensions, expected at most {MOST_DIMENSIONS}; it is damaged, so write it again"
        )),
    }
}

pub(super) fn read_safetensors(bytes: &Bytes) -> Result<(Vec<RawTensor>, Metadata), String> {
    if let Some((stated, [b'{', ..])) = bytes.split_first_chunk()
        && let stated = u64::from_le_bytes(*stated)
        && stated > LONGEST_HEADER
    {
        return Err(format!(
            "the header has {stated} bytes, expected at most {LONGEST_HEADER}; it is damaged, or its metadata is too long, so make the trace again"
        ));
    }
    let (header_len, header) = SafeTensors::read_metadata(bytes).map_err(|cause| match cause {
        _ if bytes.get(8) != Some(&b'{') => format!(
            "found {} bytes that start with \"{}\", expected a safetensors file; check the path, or make the trace again",
            bytes.len(),
            bytes[..bytes.len().min(16)].escape_ascii()
        ),
        SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => {
            format!("the file has {} bytes, which is not what its header says; it is cut short or damaged, so make it again", bytes.len())
        }
        _ => format!("the safetensors header is damaged ({cause}); make the trace again"),
    })?;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        check_rank(info.shape.len()).map_err(|problem| format!("{name:.200?} {problem}"))?;
        let (start, end) = info.data_offsets;
        let data =
            bytes.slice(8 + header_len + start, end - start).expect("the header was checked");
        Ok(RawTensor { name, dtype: info.dtype, shape: info.shape.clone(), data })
    });
    let mut tensors = tensors.collect::<Result<Vec<_>, String>>()?;
    tensors.sort_by(|a, b| a.name.cmp(&b.name));
    Ok((tensors, header.metadata().clone().unwrap_or_default().into_iter().collect()))
}
