//! Where each node's matrices lie in the file, and which type the user wants for a tensor.

use std::collections::HashMap;
use std::str::FromStr;

use globset::{Glob, GlobSet};
use itertools::Itertools;
use tokscope_base::{Error, Result};
use tokscope_engine::internal::{FileTensor, fitting};
use tokscope_engine::{DType, Graph, Node, NodeId};

use crate::stream::owner_of;

/// A matrix's place in the file.
#[derive(Clone, Copy)]
pub struct Slot {
    pub tensor: usize,
    pub part: usize,
    pub dtype: DType,
}

/// The matrices that may be quantized, by node and expert.
pub struct Layout<'a> {
    graph: &'a Graph,
    slots: HashMap<(NodeId, usize), Slot>,
}

impl<'a> Layout<'a> {
    pub fn new(graph: &'a Graph, tensors: &[FileTensor]) -> Self {
        let mut slots = HashMap::new();
        for (tensor, it) in tensors.iter().enumerate().filter(|(_, it)| it.may_be_quantized) {
            for (part, owner) in it.parts.iter().map(|part| part.owner).enumerate() {
                slots.extend(owner.map(|owner| (owner, Slot { tensor, part, dtype: it.dtype })));
            }
        }
        Self { graph, slots }
    }

    pub fn slot(&self, node: &Node, expert: usize) -> Option<Slot> {
        self.slots.get(&(owner_of(self.graph, node), expert)).copied()
    }

    /// Its slot, if that has a quantized type, and not the one that the matrix has already.
    pub fn to_fit(&self, node: &Node, expert: usize) -> Option<Slot> {
        let is_new = |slot: &Slot| slot.dtype != node.weights[expert].dtype();
        self.slot(node, expert).filter(|slot| slot.dtype.scheme().is_some() && is_new(slot))
    }
}

pub fn weights_in(nodes: &[Node]) -> usize {
    nodes.iter().flat_map(|node| &node.weights).map(|it| it.rows() * it.columns()).sum()
}

/// A type for the matrices whose names in GGUF contain a glob. Parse it from `GLOB=TYPE`.
#[derive(Clone, Debug)]
pub struct TensorType {
    pattern: String,
    glob: GlobSet,
    dtype: DType,
}

impl FromStr for TensorType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (pattern, name) =
            text.rsplit_once('=').filter(|it| !it.0.is_empty()).ok_or_else(|| {
                Error::Argument(format!(
                    "found {text:.200?}, expected GLOB=TYPE, such as attn_v=q8_0"
                ))
            })?;
        let mut types = DType::ALL.into_iter().filter(|&it| it != DType::Q8_K);
        let dtype = types.clone().find(|it| it.to_string().eq_ignore_ascii_case(name));
        let dtype = dtype.ok_or_else(|| {
            Error::Argument(format!(
                "found the type {name:.200?}; choose from: {}",
                types.join(", ")
            ))
        })?;
        let invalid = |cause: globset::Error| Error::Argument(cause.to_string());
        let anywhere = Glob::new(&format!("*{}*", pattern.trim_matches('*'))).map_err(invalid)?;
        Ok(Self {
            pattern: pattern.into(),
            glob: GlobSet::new([anywhere]).map_err(invalid)?,
            dtype,
        })
    }
}

/// Gives each matrix the type of the first override that matches it. Returns the indices of those
/// tensors.
pub fn apply(
    overrides: &[TensorType],
    tensors: &mut [FileTensor],
    warnings: &mut Vec<String>,
) -> Result<Vec<usize>> {
    let mut changed = Vec::new();
    for TensorType { pattern, glob, dtype } in overrides {
        let is_match = |it: &FileTensor| it.may_be_quantized && glob.is_match(&it.name);
        let matching: Vec<_> = tensors.iter().positions(is_match).collect();
        if matching.is_empty() {
            let matrices = tensors.iter().filter(|it| it.may_be_quantized);
            let mut kinds = matrices.map(|it| &it.name).unique_by(|name| name.rsplit('.').nth(1));
            return Err(Error::Argument(format!(
                "the glob {pattern:.200?} matches no matrix; this model has names such as {}",
                kinds.join(", ")
            )));
        }
        let new: Vec<_> = matching.into_iter().filter(|index| !changed.contains(index)).collect();
        if new.is_empty() {
            warnings.push(format!("{pattern:?} changes nothing: earlier globs match its matrices"));
        }
        for &index in &new {
            tensors[index].dtype = fitting(*dtype, tensors[index].columns());
        }
        if let Some(unfit) = new.iter().map(|&index| &tensors[index]).find(|it| it.dtype != *dtype)
        {
            warnings.push(format!(
                "{dtype} needs rows of a multiple of {}, so {} ({} wide) and its like are {}",
                dtype.block_len(),
                unfit.name,
                unfit.columns(),
                unfit.dtype
            ));
        }
        changed.extend(new);
    }
    Ok(changed)
}
