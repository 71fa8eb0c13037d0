//! A model as it lies on disk: opening its files as a graph with weights, and writing it as GGUF.
#![forbid(unsafe_code)]

mod adapter;
mod changes;
pub(crate) mod conversion;
mod generation_config;
pub(crate) mod header;
mod hf_places;
mod metadata;
mod notes;
mod pack;
pub(crate) mod recipe;
mod stable_hash;
mod weights;

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;
use tokscope_base::bytes::Bytes;
use tokscope_base::error::InFile;
use tokscope_base::{Error, Hook, Result};
use xxhash_rust::xxh3::Xxh3;

use crate::arch;
use crate::arch::config::Config;
use crate::arch::hf::HfConfig;
use crate::format::adapter_config::ADAPTER_CONFIG;
use crate::format::gguf::reader::{self, Gguf};
use crate::format::gguf::value::Metadata;
use crate::format::json::Fields;
use crate::format::packed::is_packed;
use crate::format::sniff::describe;
use crate::format::source_file::SourceFile;
use crate::format::tensor::Tensor;
use crate::format::{safetensors, scaled, weight_files};
use crate::graph::{Graph, Node, Op};
use crate::text::chat::ChatTemplate;
use crate::text::tokenizer::{Tokenizer, TokenizerSupport, stop_tokens};
use adapter::Adapter;
pub use hf_places::HfPlace;

/// A model's configuration and weights, mapped from its files. Clones share them.
#[derive(Clone)]
pub struct Model(Arc<Contents>);

#[derive(Clone)]
struct Contents {
    config: Config,
    graph: Graph,
    origin: Origin,
    /// The files that hold weights.
    files: Vec<SourceFile>,
    stop_tokens: Vec<u32>,
    adapter: Option<Adapter>,
    /// A hash of how its weights differ from those in its files; 0 if they do not.
    changes: u128,
    /// In a shard, the model that it is part of.
    whole: Option<Model>,
}

#[derive(Clone)]
enum Origin {
    Gguf(Arc<Metadata>),
    Folder(PathBuf),
}

impl Model {
    /// Opens a `.gguf` file (the first part of a split one), a [packed](Self::pack) one, a
    /// `.safetensors` file with `config.json` beside it, or a folder that holds those two.
    ///
    /// This checks every tensor's shape and type, and reads a quantized checkpoint's scales. It
    /// reads a matrix only to narrow it from F64, or to rearrange it, as with some in the
    /// checkpoints of GPT-2, Qwen3.5 and DeepSeek. A LoRA [adapter](Self::with_adapter) beside a
    /// checkpoint's weights is applied. One alone, or a quantization that is not implemented, is an
    /// error.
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
        if file.bytes.starts_with(b"GGUF") || is_packed(&file.bytes) || has_extension("gguf") {
            Self::from_gguf(reader::read(file)?)
        } else if has_extension("safetensors") {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
            Self::from_folder(folder.unwrap_or(".".as_ref()), Some(path))
        } else if has_extension("tokscope") {
            Err(Error::file(path, describe(&file.bytes, "a packed model")))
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

    /// A model of a graph that has its weights already.
    pub(crate) fn in_memory(name: &str, config: Config, graph: Graph) -> Self {
        let file = SourceFile::in_memory(name.as_ref(), Vec::new().into());
        Self::new(config, graph, Origin::Gguf(Arc::default()), vec![file], Vec::new())
    }

    fn from_gguf(Gguf { mut metadata, mut tensors, files }: Gguf) -> Result<Self> {
        let path = &files[0].path;
        let config = arch::gguf::read(&mut metadata, &mut tensors).in_file(path)?;
        let stop_tokens = stop_tokens::read(&metadata).in_file(path)?;
        let graph = weights::load(&config, None, tensors)?;
        Ok(Self::new(config, graph, Origin::Gguf(metadata.into()), files, stop_tokens))
    }

    fn from_folder(folder: &Path, chosen: Option<&Path>) -> Result<Self> {
        let hf = HfConfig::open(folder)?;
        let generation_path = folder.join("generation_config.json");
        let generation = Fields::read_optional(&generation_path)?;
        let mut stop_tokens = hf.stop_tokens.clone();
        stop_tokens.extend(generation.token_ids("eos_token_id").in_file(&generation_path)?);

        let paths = weight_files::find(folder, hf.weights_name.as_deref(), chosen)?;
        let names = &hf.config.family.architecture().tensors;
        let (tensors, files) =
            safetensors::read(chosen.unwrap_or(folder), &paths, &|name| names.usual_hf_name(name))?;
        let tensors = scaled::assemble(tensors, hf.quantization.as_ref(), folder)?;
        let graph =
            weights::load(&hf.config, Some(&hf), tensors.keyed_by(|name| names.respelt(name))?)?;
        let model =
            Self::new(hf.config, graph, Origin::Folder(folder.to_owned()), files, stop_tokens);
        if folder.join(ADAPTER_CONFIG).exists() { model.with_adapter(folder) } else { Ok(model) }
    }

    fn new(
        config: Config,
        graph: Graph,
        origin: Origin,
        files: Vec<SourceFile>,
        stop_tokens: Vec<u32>,
    ) -> Self {
        let exists = |token: &u32| (*token as usize) < config.vocab_size;
        let stop_tokens = stop_tokens.into_iter().filter(exists).unique().collect();
        Self(Arc::new(Contents {
            config,
            graph,
            origin,
            files,
            stop_tokens,
            adapter: None,
            changes: 0,
            whole: None,
        }))
    }

    /// One rank's part of it. Only the graph differs.
    #[doc(hidden)]
    pub fn shard(&self, graph: Graph) -> Self {
        Self(Arc::new(Contents { graph, whole: Some(self.clone()), ..(*self.0).clone() }))
    }

    pub(crate) fn is_shard(&self) -> bool {
        self.0.whole.is_some()
    }

    /// Whether one is a clone of the other.
    #[doc(hidden)]
    pub fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The model's sizes and constants.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// The model's operations, with their weights. Their names are the names of its hooks.
    pub fn graph(&self) -> &Graph {
        &self.0.graph
    }

    /// Refuses a sequence that spans more positions than a capped context has.
    #[doc(hidden)]
    pub fn check_reach(&self, reach: usize) -> Result<()> {
        let cap = self.config().context_length;
        if !self.config().context_is_capped || reach <= cap {
            return Ok(());
        }
        let reason = match self.graph().nodes().iter().any(|it| it.op == Op::PositionEmbedding) {
            true => "has learned no positions",
            false => {
                "needs dynamic RoPE scaling, dual chunk attention or a window that is not implemented"
            }
        };
        Err(Error::Argument(format!(
            "found a context of {reach} tokens, to position {}, expected at most {cap}: past that, this model {reason}; use a shorter one",
            reach - 1
        )))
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
        self.graph().nodes().iter().flat_map(Node::own_tensors)
    }

    /// The weights of the operation that produces a hook, if it has any. Where each expert has its
    /// own, they are the first expert's. At `embed` they are the token embedding, and at `ssm_scan`
    /// Mamba's A.
    pub fn weight(&self, hook: Hook) -> Option<&Tensor> {
        self.weights(hook).next()
    }

    /// All of them: none, one, or one for each expert.
    pub fn weights(&self, hook: Hook) -> impl Iterator<Item = &Tensor> {
        self.node_of(hook).into_iter().flat_map(|node| &node.weights)
    }

    /// The bias of the operation that produces a hook, if it has one. At `ssm_scan` it is Mamba's D.
    pub fn bias(&self, hook: Hook) -> Option<&Tensor> {
        self.node_of(hook)?.bias.as_ref()
    }

    fn node_of(&self, hook: Hook) -> Option<&Node> {
        match hook {
            Hook::EMBED => Some(self.graph().token_embedding()),
            _ => self.graph().node(&hook.to_string()),
        }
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

    /// Thirty-two hex digits that change with the weight files, the configuration or the adapter, and
    /// are the same in every build.
    ///
    /// It reads the files through, unless `cache_dir` remembers them from an earlier call.
    pub fn content_id(&self, cache_dir: Option<&Path>) -> String {
        format!("{:032x}", self.weights_id(cache_dir) ^ self.adapter_id())
    }

    /// The same without the adapter.
    pub(crate) fn weights_id(&self, cache_dir: Option<&Path>) -> u128 {
        if let Some(whole) = &self.0.whole {
            return whole.weights_id(cache_dir);
        }
        let mut hasher = Xxh3::new();
        for file in &self.0.files {
            hasher.update(&file.content_id(cache_dir).to_le_bytes());
        }
        if self.folder().is_some() {
            let settings = serde_json::to_value(self.config()).expect("it has only plain fields");
            stable_hash::update(&mut hasher, &settings);
            for scaled in self.tensors().filter_map(Tensor::scaled) {
                hasher.update(scaled.reading().as_bytes());
            }
        }
        hasher.digest128() ^ self.0.changes
    }

    /// Drops what has been read of the files from this process's resident memory.
    pub(crate) fn release(&self) {
        self.0.files.iter().for_each(|file| file.bytes.release());
    }

    /// The same for its panels too.
    #[doc(hidden)]
    pub fn release_all(&self) {
        self.release();
        let matrices = self.graph().nodes().iter().flat_map(|node| &node.weights);
        matrices.filter_map(|matrix| matrix.panels.get()).for_each(Bytes::release);
    }
}

impl TokenizerSupport {
    /// That of the model's own files.
    pub fn of(model: &Model) -> Self {
        match &model.0.origin {
            Origin::Gguf(metadata) => Self::of_gguf(metadata),
            Origin::Folder(folder) => Self::of_folder(folder),
        }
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
