//! A model as it lies on disk.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::gguf::reader::{self, Gguf};
use super::gguf::value::Metadata;
use super::hf_config::HfConfig;
use super::json::Fields;
use super::names::Naming;
use super::sniff::describe;
use super::{checkpoint, gguf_config, gguf_vendors, stable_hash, stop_tokens, weight_files};
use crate::bytes::Bytes;
use crate::chat::ChatTemplate;
use crate::disk_cache::SourceFile;
use crate::error::{Error, InFile, Result};
use crate::kernels::tensor::Tensor;
use crate::model::config::{Config, layers_where};
use crate::model::hook::{Hook, Point};
use crate::model::network::{Network, Slot, bias_of, weight_of};
use crate::tokenizer::Tokenizer;

/// A model's configuration and weights, mapped from its files. Clones share them.
#[derive(Clone)]
pub struct Model(Arc<Contents>);

struct Contents {
    network: Network,
    origin: Origin,
    /// The files that hold weights.
    files: Vec<SourceFile>,
    stop_tokens: Vec<u32>,
}

pub(crate) enum Origin {
    Gguf(Metadata),
    Folder(PathBuf),
}

impl Model {
    /// Opens a `.gguf` file (the first part of a split one), a `.safetensors` file with
    /// `config.json` beside it, or a folder that holds those two.
    ///
    /// This checks every tensor's shape and type, but reads no matrix, unless it is of F64 and
    /// has to be narrowed. A folder with a LoRA adapter, or a quantized checkpoint, is an error.
    ///
    /// # The files must not change
    ///
    /// The weights are mapped, not copied, for as long as this model, a clone of it or an
    /// [`Engine`](crate::Engine) made from it lives. If a file is overwritten or truncated in place
    /// during that time, as `cp` and `curl -o` do, the weights change or the process gets SIGBUS.
    /// Deleting a file, or renaming a new one over it as `mv` does, is safe: the model keeps the
    /// old contents.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() {
            return Self::from_folder(path, None);
        }
        let file = SourceFile::open(path)?;
        let has_extension =
            |wanted| path.extension().is_some_and(|found| found.eq_ignore_ascii_case(wanted));
        if file.bytes.starts_with(b"GGUF") || has_extension("gguf") {
            Self::from_gguf(reader::read(file)?)
        } else if has_extension("safetensors") {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
            Self::from_folder(folder.unwrap_or(".".as_ref()), Some(path))
        } else {
            Err(Error::file(path, describe(&file.bytes, "a .gguf or .safetensors file")))
        }
    }

    /// Reads a GGUF file that is already in memory. `name` stands for it in errors.
    pub fn from_gguf_bytes(name: &str, bytes: impl Into<Cow<'static, [u8]>>) -> Result<Self> {
        let bytes = match bytes.into() {
            Cow::Borrowed(bytes) => Bytes::from(bytes),
            Cow::Owned(bytes) => Bytes::from(bytes),
        };
        Self::from_gguf(reader::read(SourceFile::in_memory(name.as_ref(), bytes))?)
    }

    pub(crate) fn in_memory(name: &str, network: Network) -> Self {
        let file = SourceFile::in_memory(name.as_ref(), Vec::new().into());
        Self::new(network, Origin::Gguf(Metadata::default()), vec![file], Vec::new())
    }

    fn from_gguf(Gguf { mut metadata, mut tensors, files }: Gguf) -> Result<Self> {
        let path = &files[0].path;
        let family = gguf_config::family(&metadata).in_file(path)?;
        gguf_vendors::restate(&mut metadata, family, &tensors).in_file(path)?;
        let embedding = tensors.get(&Naming::Gguf.name(weight_of(Hook::EMBED), family));
        let rows = embedding.and_then(|tensor| tensor.shape.iter().rev().nth(1).copied());
        let router = |layer| Naming::Gguf.name(weight_of(Point::Router.at(layer)), family);
        let routers = layers_where(tensors.len(), |layer| tensors.get(&router(layer)).is_some());
        let config =
            gguf_config::read(&metadata, rows, &routers, &mut |name| tensors.take_vector(name))
                .in_file(path)?;
        let stop_tokens = stop_tokens::read(&metadata).in_file(path)?;
        let network = tensors.into_network(config, Naming::Gguf, &|_| None)?;
        Ok(Self::new(network, Origin::Gguf(metadata), files, stop_tokens))
    }

    fn from_folder(folder: &Path, chosen: Option<&Path>) -> Result<Self> {
        let (hf, generation_path) =
            (HfConfig::open(folder)?, folder.join("generation_config.json"));
        let mut stop_tokens = hf.stop_tokens.clone();
        let generation = Fields::read_optional(&generation_path)?;
        stop_tokens.extend(generation.token_ids("eos_token_id").in_file(&generation_path)?);
        let paths = weight_files::find(folder, hf.weights_name.as_deref(), chosen)?;
        let (mut tensors, files) =
            checkpoint::read(chosen.unwrap_or(folder), &paths, hf.config.family)?;
        if hf.tied {
            let name = |hook| Naming::Transformers.name(weight_of(hook), hf.config.family);
            tensors.rename_if_missing(&name(Hook::LOGITS), &name(Hook::EMBED));
        }
        let network = tensors
            .into_network(hf.config.clone(), Naming::Transformers, &|slot| hf.declares(slot))?;
        Ok(Self::new(network, Origin::Folder(folder.to_owned()), files, stop_tokens))
    }

    fn new(
        network: Network,
        origin: Origin,
        files: Vec<SourceFile>,
        mut stop_tokens: Vec<u32>,
    ) -> Self {
        let mut seen = std::collections::HashSet::new();
        stop_tokens
            .retain(|&token| (token as usize) < network.config.vocab_size && seen.insert(token));
        Self(Arc::new(Contents { network, origin, files, stop_tokens }))
    }

    /// The model's sizes and constants.
    pub fn config(&self) -> &Config {
        &self.0.network.config
    }

    /// Tokens that end a text or a turn.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.0.stop_tokens
    }

    /// Loads the model's own tokenizer, from its GGUF metadata or the files in its folder.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        match &self.0.origin {
            Origin::Gguf(metadata) => Tokenizer::from_gguf(metadata).in_file(&self.0.files[0].path),
            Origin::Folder(folder) => Tokenizer::open(folder),
        }
    }

    /// The model's own chat template, or else the built-in one called `default`.
    pub fn chat_template(&self) -> Result<ChatTemplate> {
        match &self.0.origin {
            Origin::Gguf(metadata) => ChatTemplate::from_gguf(metadata, &self.0.files[0].path),
            Origin::Folder(folder) => ChatTemplate::of_folder(folder),
        }
    }

    /// Every tensor, in the order of use. A tied output matrix appears once, as the embedding.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.0.network.tensors.iter().map(|(_, tensor)| tensor)
    }

    /// The weights of the operation that produces a hook, if it has any. Where each expert has its
    /// own, they are the first expert's. At `ssm_scan` they are Mamba's A.
    pub fn weight(&self, hook: Hook) -> Option<&Tensor> {
        let network = &self.0.network;
        if hook == Hook::LOGITS {
            Some(&network.output.weights)
        } else {
            network.tensor(weight_of(hook))
        }
    }

    /// All of them: none, one, or one for each expert.
    pub fn weights(&self, hook: Hook) -> impl Iterator<Item = &Tensor> {
        let of_expert = move |expert| self.0.network.tensor(Slot { expert, ..weight_of(hook) });
        self.weight(hook).into_iter().chain((1..).map_while(of_expert))
    }

    /// The bias of the operation that produces a hook, if it has one. At `ssm_scan` it is Mamba's D.
    pub fn bias(&self, hook: Hook) -> Option<&Tensor> {
        self.0.network.tensor(bias_of(hook))
    }

    /// The files that hold the weights.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.0.files.iter().map(|file| file.path.as_path())
    }

    /// The folder that holds `config.json`; `None` for a GGUF file.
    pub fn folder(&self) -> Option<&Path> {
        match &self.0.origin {
            Origin::Gguf(_) => None,
            Origin::Folder(folder) => Some(folder),
        }
    }

    /// Thirty-two hex digits that change with the weight files or the configuration, and are the same
    /// in every build.
    ///
    /// It reads the files through, unless `cache_dir` remembers them from an earlier call.
    pub fn content_id(&self, cache_dir: Option<&Path>) -> String {
        let mut hasher = Xxh3::new();
        for file in &self.0.files {
            hasher.update(&file.content_id(cache_dir).to_le_bytes());
        }
        if self.folder().is_some() {
            let settings = serde_json::to_value(self.config()).expect("it has only plain fields");
            stable_hash::update(&mut hasher, &settings);
        }
        format!("{:032x}", hasher.digest128())
    }

    pub(crate) fn network(&self) -> &Network {
        &self.0.network
    }

    pub(crate) fn origin(&self) -> &Origin {
        &self.0.origin
    }

    /// Drops what has been read of the files from this process's resident memory.
    pub(crate) fn release(&self) {
        self.0.files.iter().for_each(|file| file.bytes.release());
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model")
            .field("path", &self.0.files[0].path)
            .field("config", self.config())
            .finish()
    }
}
