//! Runs a model step by step.

mod cache_sizes;
mod devices;
mod hooks;
pub(crate) mod ranks;
pub(crate) mod rounding;

use std::path::PathBuf;
use std::sync::Arc;

use tokscope_base::{Error, Hook, Result, default_cache_dir};

use crate::backend::Accelerator;
use crate::backend::cache::KvCache;
use crate::backend::cpu::{Cpu, Listener};
use crate::backend::feed::{Feed, Logits};
use crate::backend::taps::Taps;
use crate::graph::{Node, RopeScaling};
use crate::kernels::Kernels;
use crate::kernels::device::Device;
use crate::kernels::kv::KvType;
use crate::kernels::page_counter::PageCounter;
use crate::model::Model;
use ranks::{Cluster, Leading};
pub use rounding::Rounding;

/// How an [`Engine`] computes. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// Threads, the calling one included. The default respects CPU affinity and cgroup quotas.
    pub threads: usize,
    /// The kernel set. The default is the fastest that this CPU can run.
    pub kernels: Kernels,
    /// Round neither activations nor the KV cache: all arithmetic is f32. Slow on quantized weights.
    pub exact: bool,
    /// How keys and values are stored. The default is f16; exact mode always has f32. With f32,
    /// float weights are not rounded to int16 either.
    pub kv_type: KvType,
    /// Where quantized weights are kept in the kernels' layout, in a file about the size of the
    /// model. With `None`, nothing is written and each use lays them out again, which gives the
    /// same results several times more slowly. A [packed](Model::pack) model needs no such file.
    /// The default is [`default_cache_dir`].
    pub cache_dir: Option<PathBuf>,
    /// Where the model runs. With a GPU, `threads` and `kernels` serve what is left to the CPU.
    pub device: Device,
    /// The most bytes of a GPU's memory to use. Layers that do not fit run on the CPU. The default
    /// is all that the driver gives.
    pub gpu_memory: Option<usize>,
    /// The ranks that share the model, this one included.
    #[doc(hidden)]
    pub cluster: Option<Arc<dyn Cluster>>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            threads: std::thread::available_parallelism().map_or(1, usize::from),
            kernels: Kernels::default(),
            exact: false,
            kv_type: KvType::default(),
            cache_dir: Some(default_cache_dir()),
            device: Device::Cpu,
            gpu_memory: None,
            cluster: None,
        }
    }
}

/// A model with the threads and buffers to run it.
///
/// On one device and kernel set, a token's logits are the same to the bit whatever the number of threads,
/// the cutting of the input into steps, and the other sequences in its batch.
pub struct Engine {
    model: Model,
    options: EngineOptions,
    cpu: Cpu,
    gpu: Option<Box<dyn Accelerator>>,
    /// If it is present, `cpu` only lends its threads to sampling.
    pub(crate) ranks: Option<Leading>,
    /// The names that were last given for taps, and those taps.
    last_taps: Option<(Vec<String>, Taps)>,
    pub(crate) page_counter: PageCounter,
    empty_cache: KvCache,
    warnings: Vec<String>,
    /// A draft's tokens are checked by another model, so it may go past a capped context.
    pub(crate) is_draft: bool,
}

impl Engine {
    /// Starts the threads and, the first time that a quantized file is used, lays out its weights.
    /// A GPU gets its own copy of them.
    pub fn new(model: &Model, options: &EngineOptions) -> Result<Self> {
        let cluster = options.cluster.as_ref();
        match cluster.map(|cluster| cluster.open(model, options)).transpose()?.flatten() {
            Some(ranks) => Self::assemble(model, options, None, Some(Leading::new(ranks))),
            None => Self::assemble(model, options, devices::open(model, options)?, None),
        }
    }

    pub(crate) fn assemble(
        model: &Model,
        options: &EngineOptions,
        gpu: Option<Box<dyn Accelerator>>,
        ranks: Option<Leading>,
    ) -> Result<Self> {
        let kv_type = rounding::kv_type(options);
        let may_use_int16 = rounding::may_use_int16(options);
        let cpu = Cpu::new(model, options.kernels, options.threads, options.exact, may_use_int16)?;
        let (nodes, limit) = (model.graph().nodes(), model.config().context_length);
        let is_elsewhere = |node: &Node| {
            ranks.is_some() || gpu.as_ref().is_some_and(|it| it.why_on_cpu(node).is_none())
        };
        let of_gpu = gpu.iter().flat_map(|it| it.adapter().caveat().into_iter().chain(it.notes()));
        let mut warnings = Vec::from_iter(of_gpu);
        warnings.extend(ranks.iter().flat_map(|it| it.spread().warnings.clone()));
        if !model.is_shard() {
            warnings.extend(model.notes_on_weights(options.exact));
        }
        if nodes.iter().any(|node| node.op.is_matmul() && !is_elsewhere(node)) {
            warnings.extend(cpu.prepare_weights(options.cache_dir.as_deref()));
        }
        let page_counter = PageCounter::default();
        let mut empty_cache = KvCache::placed(nodes, kv_type, limit, &page_counter, &is_elsewhere);
        empty_cache.adapter = model.adapter_id();
        if gpu.is_some() || ranks.is_some() {
            empty_cache.holder = devices::new_holder();
        }
        let device = gpu.as_ref().map_or(options.device, |gpu| gpu.adapter().device);
        Ok(Self {
            model: model.clone(),
            options: EngineOptions { kv_type, device, ..options.clone() },
            gpu,
            ranks,
            empty_cache,
            cpu,
            last_taps: None,
            page_counter,
            warnings,
            is_draft: false,
        })
    }

    /// The model being run.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The options in use. A GPU has its number there.
    pub fn options(&self) -> &EngineOptions {
        &self.options
    }

    /// Tokens in one step of [`forward`](Self::forward): enough to reuse each weight, few enough to
    /// stay in cache. An expert sees only some of them, so a model with experts gets more, and
    /// so does a GPU.
    pub fn prefill_chunk(&self) -> usize {
        match (&self.gpu, &self.ranks) {
            (Some(gpu), _) => gpu.prefill_chunk(),
            (_, Some(ranks)) => ranks.spread().prefill_chunk,
            _ => self.model.config().prefill_chunk(),
        }
    }

    /// What the operation that produces `hook` rounds in this engine.
    pub fn rounding(&self, hook: Hook) -> Rounding {
        let node = self.model.graph().node(&hook.to_string());
        node.map_or(Rounding::None, |node| self.rounding_at(node))
    }

    /// The same for any node of the model's graph.
    pub fn rounding_at(&self, node: &Node) -> Rounding {
        match self.seats(node).first() {
            Some(seat) => self.rounding_in(seat, node),
            None => {
                let has_int16 = self.options.kernels.0.int16().is_some();
                rounding::rounding_on(self.device_at(node), node, &self.options, has_int16)
            }
        }
    }

    /// Reasons why this engine is slower than it could be, or does not compute just what the
    /// model's files ask for, for the user's eyes.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// An empty cache for a new sequence.
    pub fn new_cache(&self) -> KvCache {
        self.empty_cache.clone()
    }

    /// Appends any number of tokens to a sequence and returns the last one's logits.
    pub fn forward(&mut self, cache: &mut KvCache, tokens: &[u32]) -> Result<&[f32]> {
        self.validate(&Feed::new(cache, tokens))?;
        let size = self.prefill_chunk();
        let (earlier, last) = tokens.split_at((tokens.len() - 1) / size * size);
        self.refresh(&mut Feed::new(cache, tokens))?;
        let len = cache.len();
        let chunks = earlier.chunks(size).map(|chunk| (chunk, Logits::None));
        for (chunk, logits) in chunks.chain([(last, Logits::Last)]) {
            let feeds = &mut [Feed::new(cache, chunk).logits(logits)];
            let outcome = match &mut self.ranks {
                Some(ranks) if logits == Logits::None => ranks.run_unawaited(feeds),
                _ => self.run_pass(feeds, None),
            };
            outcome.inspect_err(|_| cache.truncate(len))?;
        }
        Ok(self.logits())
    }

    /// Runs one pass over a batch of sequences, and returns the rows of logits that they asked
    /// for, in order. Memory grows with the number of tokens. On an error no cache has changed.
    pub fn step(&mut self, feeds: &mut [Feed<'_>]) -> Result<&[f32]> {
        if feeds.is_empty() {
            return Ok(&[]);
        }
        feeds.iter().try_for_each(|feed| self.validate(feed))?;
        feeds.iter_mut().try_for_each(|feed| self.refresh(feed))?;
        self.run_pass(feeds, None)?;
        Ok(self.logits())
    }

    /// Gives each task so many rows of the last step's logits, on all threads.
    pub(crate) fn with_rows<T: Send>(
        &self,
        tasks: Vec<(T, usize)>,
        run: impl Fn(T, &[f32]) + Sync,
    ) {
        let (mut logits, width) = (self.logits(), self.model.graph().logits().width);
        let with_rows = |(task, rows): (T, usize)| Some((task, logits.split_off(..rows * width)?));
        let pairs = tasks.into_iter().filter_map(with_rows).collect::<Vec<_>>().into_iter();
        let run = |(task, row)| run(task, row);
        match pairs.len() {
            0 | 1 => pairs.for_each(run),
            _ => self.cpu.thread_pool.scope(|workers| workers.for_each(pairs, run)),
        }
    }

    /// If a GPU or a rank fails, the caches lose the step's tokens again.
    fn run_pass(&mut self, feeds: &mut [Feed<'_>], listener: Option<Listener<'_>>) -> Result<()> {
        let lens = Vec::from_iter(feeds.iter().map(|feed| feed.cache.len()));
        let outcome = match (&mut self.gpu, &mut self.ranks) {
            (Some(gpu), _) => gpu.run(&mut self.cpu, feeds, listener),
            (_, Some(ranks)) => ranks.run(self.model.graph(), feeds, listener),
            _ => return self.cpu.run(feeds, listener),
        };
        outcome.inspect_err(|_| {
            feeds.iter_mut().zip(lens).for_each(|(it, len)| it.cache.truncate(len))
        })
    }

    /// Whether LongRoPE rotates the sequence as a long one, once it has this feed.
    fn is_long(&self, Feed { cache, tokens, positions, .. }: &Feed<'_>) -> bool {
        let rope = &self.model.config().rope;
        if !matches!(rope.scaling, RopeScaling::LongRope { .. }) {
            return cache.is_long;
        }
        let known = cache.positions.iter().chain(positions.unwrap_or_default());
        let counted = if positions.is_none() { cache.len() + tokens.len() } else { 0 };
        let ends = known.map(|&position| position as usize + 1);
        rope.is_long(ends.fold(cache.reach.max(counted), usize::max))
    }

    /// Computes the cache again if it is stale, or if the feed takes it across LongRoPE's original
    /// context.
    fn refresh(&mut self, feed: &mut Feed<'_>) -> Result<()> {
        self.refresh_by(feed, |engine, chunk| engine.run_pass(&mut [chunk], None))
    }

    /// The same, with `run` making the pass over each chunk of the cache's tokens.
    fn refresh_by(
        &mut self,
        feed: &mut Feed<'_>,
        mut run: impl FnMut(&mut Self, Feed<'_>) -> Result<()>,
    ) -> Result<()> {
        let is_long = self.is_long(feed);
        let cache = &mut *feed.cache;
        cache.is_stale |= std::mem::replace(&mut cache.is_long, is_long) != is_long;
        if !std::mem::take(&mut cache.is_stale) {
            return Ok(());
        }
        let tokens = cache.tokens().to_vec();
        let positions = cache.positions.clone();
        let size = self.prefill_chunk();
        cache.truncate(0);
        let mut chunks = tokens.chunks(size).zip(positions.chunks(size));
        let outcome = chunks.try_for_each(|(tokens, positions)| {
            run(self, Feed::new(cache, tokens).positions(positions).logits(Logits::None))
        });
        outcome.inspect_err(|_| cache.make_stale(tokens, positions))
    }

    /// The rows of logits that the last step was asked for.
    pub(crate) fn logits(&self) -> &[f32] {
        match (&self.gpu, &self.ranks) {
            (Some(gpu), _) => gpu.logits(),
            (_, Some(ranks)) => &ranks.logits,
            _ => self.cpu.logits(),
        }
    }

    pub(crate) fn validate(&self, feed: &Feed<'_>) -> Result<()> {
        let (config, count) = (self.model.config(), feed.tokens.len());
        let refuse = |problem: String| Err(Error::Argument(problem));
        if count == 0 {
            return refuse("found no tokens, expected at least one".into());
        }
        if let Some(token) = feed.tokens.iter().find(|&&token| token as usize >= config.vocab_size)
        {
            let last = config.vocab_size - 1;
            return refuse(format!(
                "found token {token}, but this model's ids run from 0 to {last}"
            ));
        }
        if let Some(positions) = feed.positions.filter(|positions| positions.len() != count) {
            return refuse(format!("found {} positions for {count} tokens", positions.len()));
        }
        if feed.cache.holder != self.empty_cache.holder {
            return refuse(
                "a cache on a GPU or on several ranks works only with the engine that made it"
                    .into(),
            );
        }
        if !feed.cache.is_like(&self.empty_cache) {
            return refuse("the cache is of another type, or for a model of another shape".into());
        }
        if feed.cache.adapter != self.empty_cache.adapter {
            return refuse(
                "the cache is from an engine with another adapter; use a new one".into(),
            );
        }
        let (needed, limit) = (feed.cache.len() + count, feed.cache.limit());
        if needed > limit {
            return Err(Error::ContextFull { needed, limit });
        }
        let farthest = feed.positions.and_then(|positions| positions.iter().max());
        let reach = farthest.map_or(needed, |&position| needed.max(position as usize + 1));
        if self.is_draft { Ok(()) } else { self.model.check_reach(reach) }
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine")
            .field("model", &self.model)
            .field("options", &self.options)
            .finish()
    }
}
