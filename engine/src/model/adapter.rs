//! Gives a model's matmuls the matrices of a PEFT LoRA adapter.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokscope_base::error::InFile;
use tokscope_base::{Error, Result};
use xxhash_rust::xxh3::Xxh3;

use super::{Contents, HfPlace, Model};
use crate::arch::tensors::Slot;
use crate::format::adapter_config::{ADAPTER_WEIGHTS, AdapterConfig, MERGE};
use crate::format::safetensors;
use crate::format::stored::StoredTensor;
use crate::format::tensor::Tensor;
use crate::graph::{Lora, Node, Op};

/// Quantization moves a row by less than this, and other weights by more.
const SAME_WEIGHTS: f32 = 0.5;

#[derive(Clone)]
pub(super) struct Adapter {
    pub folder: PathBuf,
    /// A hash of its matrices and scales.
    pub id: u128,
}

/// What a file holds for one of transformers' modules.
#[derive(Default)]
struct Module<'a> {
    name: &'a str,
    a: Option<&'a StoredTensor>,
    b: Option<&'a StoredTensor>,
    /// PEFT saves the output matrix beside its adapter.
    base: Option<&'a StoredTensor>,
    is_claimed: bool,
}

impl Model {
    /// The same model with the LoRA adapter that PEFT or `tokscope train` saved in `folder`.
    ///
    /// The weights are shared and stay as they are, so they may be quantized. Each adapted matmul
    /// adds its two small products, in f32. An adapter of another shape, or one that uses something
    /// that is not implemented, is an error. So is a second adapter.
    pub fn with_adapter(&self, folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        if let Some(first) = self.adapter() {
            let first = first.display();
            let problem = format!("the model already has the adapter {first}; name its base model");
            return Err(Error::file(folder, problem));
        }
        let (config, path) = (AdapterConfig::read(folder)?, folder.join(ADAPTER_WEIGHTS));
        if !path.exists() && path.with_extension("bin").exists() {
            let problem = "found PyTorch's format; load it in PEFT and save it again, which writes safetensors";
            return Err(Error::file(&path.with_extension("bin"), problem));
        }
        let stored = safetensors::read_adapter(&path)?;
        let mut modules = BTreeMap::<_, Module<'_>>::new();
        for tensor in stored.iter() {
            self.file_under_module(tensor, &mut modules).in_file(&path)?;
        }
        let (mut graph, mut hasher) = (self.graph().clone(), Xxh3::new());
        for node in graph.nodes.iter_mut().filter(|node| matches!(node.op, Op::Matmul { .. })) {
            let places = self.hf_places(node, Slot::Weights(0));
            let Some(place) = places.iter().find(|it| modules.contains_key(it.key())) else {
                continue;
            };
            let module = modules.get_mut(place.key()).expect("it was found");
            module.is_claimed = true;
            node.lora = module.lora(node, place, &config).in_file(&path)?;
            if let Some(Lora { a, b, scale }) = &node.lora {
                hasher.update(node.name.as_bytes());
                hasher
                    .update(bytemuck::cast_slice(&[a.to_vec(), b.to_vec(), vec![*scale]].concat()));
            }
        }
        let is_stray = |it: &&Module<'_>| !it.is_claimed && (it.a.is_some() || it.b.is_some());
        if let Some(Module { name, .. }) = modules.values().find(is_stray) {
            let problem = format!(
                "found an adapter for {name:.200?}, which is no plain matrix of this model; was it \
                 made for another? If this is its base, {MERGE}"
            );
            return Err(Error::file(&path, problem));
        }
        if graph.nodes.iter().all(|node| node.lora.is_none()) {
            return Err(Error::file(
                &path,
                "found no lora_A and lora_B matrices for the text model",
            ));
        }
        let adapter = Some(Adapter { folder: folder.to_owned(), id: hasher.digest128() });
        Ok(Self(Arc::new(Contents { graph, adapter, ..(*self.0).clone() })))
    }

    /// The same model with an adapter that is in memory, in place of any other. `version` tells its
    /// caches from those of other values.
    #[doc(hidden)]
    pub fn with_loras(&self, version: u128, lora_of: impl Fn(&Node) -> Option<Lora>) -> Self {
        let mut graph = self.graph().clone();
        graph.nodes.iter_mut().for_each(|node| node.lora = lora_of(node));
        let adapter = Some(Adapter { folder: PathBuf::new(), id: version });
        Self(Arc::new(Contents { graph, adapter, ..(*self.0).clone() }))
    }

    /// The folder of its [adapter](Self::with_adapter), if it has one.
    pub fn adapter(&self) -> Option<&Path> {
        self.0.adapter.as_ref().map(|it| it.folder.as_path())
    }

    fn file_under_module<'a>(
        &self,
        tensor: &'a StoredTensor,
        modules: &mut BTreeMap<String, Module<'a>>,
    ) -> std::result::Result<(), String> {
        let full = tensor.name.strip_prefix("base_model.model.").unwrap_or(&tensor.name);
        let parts = [".lora_A.", ".lora_B.", ".base_layer."];
        let found = parts.iter().position(|part| full.contains(part));
        let Some(part) = found.filter(|_| full.ends_with(".weight")) else {
            // PEFT saves both ends of a model when either has an adapter.
            let embedding = self.hf_places(self.graph().token_embedding(), Slot::Weights(0));
            if self.hf_key(full).is_some_and(|key| key == embedding[0].key()) {
                return check_is_same(tensor, &self.graph().token_embedding().weights[0]);
            }
            return Err(format!(
                "found the tensor {full:.200?}, which is not implemented; {MERGE}"
            ));
        };
        let name = full.split(parts[part]).next().unwrap_or_default();
        let Some(key) = self.hf_key(&format!("{name}.weight")) else { return Ok(()) };
        let module = modules.entry(key).or_default();
        module.name = name;
        match [&mut module.a, &mut module.b, &mut module.base][part].replace(tensor) {
            Some(_) => Err(format!("found several adapters for {name:.200?}; save one alone")),
            None => Ok(()),
        }
    }

    /// 0 without an adapter.
    pub(crate) fn adapter_id(&self) -> u128 {
        self.0.adapter.as_ref().map_or(0, |it| it.id)
    }
}

impl Module<'_> {
    /// A node's share of it. A fused module has one A for all its nodes.
    fn lora(
        &self,
        node: &Node,
        place: &HfPlace,
        config: &AdapterConfig,
    ) -> std::result::Result<Option<Lora>, String> {
        let (name, columns) = (self.name, node.weights[0].columns());
        self.base.map(|base| check_is_same(base, &node.weights[0])).transpose()?;
        let [a, b] = match (self.a, self.b) {
            (Some(a), Some(b)) => [a, b],
            (None, None) => return Ok(None),
            _ => {
                return Err(format!("{name:.200?} lacks lora_A or lora_B; save the adapter again"));
            }
        };
        let (rank, rows) = (a.shape.first().copied().unwrap_or(0), place.whole_rows());
        if rank == 0 || a.shape != [rank, columns] || b.shape != [rows, rank] {
            return Err(format!(
                "{name:.200?} has matrices of {:?} and {:?}, but this model's has {columns} inputs \
                 and {rows} outputs; the adapter is for another base model",
                a.shape, b.shape
            ));
        }
        let (a, b) = (floats(a)?.with_columns_in(place.place.node_columns), floats(b)?);
        let b = b.part(b.name(), place.place.first, node.width, place.place.order);
        let [a, b] = [a, b].map(|it| Tensor::of_floats(it.name(), &it.to_vec(), it.columns()));
        if ![&a, &b].iter().all(|it| it.to_vec().iter().all(|value| value.is_finite())) {
            return Err(format!("{name:.200?} holds NaN or infinity; use an earlier checkpoint"));
        }
        Ok(Some(Lora { a, b, scale: config.scale(name, rank) }))
    }
}

fn floats(stored: &StoredTensor) -> std::result::Result<Tensor, String> {
    match (&stored.dtype, &stored.shape[..]) {
        (&Ok(dtype), &[rows, columns]) => Ok(stored.matrix(dtype, rows, columns)),
        _ => Err(format!("tensor {:.200?} is no matrix of floats; save it again", stored.name)),
    }
}

/// Refuses a saved copy of a matrix that has been resized or replaced.
fn check_is_same(saved: &StoredTensor, own: &Tensor) -> std::result::Result<(), String> {
    let theirs = floats(saved)?;
    let is_near = |row: usize| {
        let [mut ours, mut other] = [0; 2].map(|_| vec![0.0; own.columns()]);
        own.read_row(row, &mut ours);
        theirs.read_row(row, &mut other);
        let missed: f32 = ours.iter().zip(&other).map(|(a, b)| (a - b).powi(2)).sum();
        let allowed = if own.dtype().is_float() { 0.01 } else { SAME_WEIGHTS };
        missed.sqrt() <= allowed * ours.iter().map(|it| it * it).sum::<f32>().sqrt()
    };
    let is_alike = [theirs.rows(), theirs.columns()] == [own.rows(), own.columns()];
    match is_alike && (0..own.rows()).all(is_near) {
        true => Ok(()),
        false => {
            Err(format!("found {:.200?}, which differs from the model's; {MERGE}", saved.name))
        }
    }
}
