//! Runs a model step by step.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;

use crate::disk_cache::default_cache_dir;
use crate::error::{Error, Result};
use crate::files::Model;
use crate::kernels::census::Census;
use crate::kernels::kv::KvType;
use crate::kernels::matmul::rounds_input;
use crate::kernels::team::Team;
use crate::kernels::{Compute, Kernels};
use crate::model::cache::KvCache;
use crate::model::feed::{Feed, Logits};
use crate::model::hook::{Hook, Point};
use crate::model::pass::{Activations, Pass, Scratch};
use crate::model::rope::RopeScaling;
use crate::panel_store;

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
    /// How keys and values are stored. The default is f16; exact mode always has f32.
    pub kv_type: KvType,
    /// Where quantized weights are kept in the kernels' layout, in a file about the size of the
    /// model. With `None`, nothing is written and each use lays them out again, which gives the
    /// same results several times more slowly. The default is [`default_cache_dir`].
    pub cache_dir: Option<PathBuf>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            threads: std::thread::available_parallelism().map_or(1, usize::from),
            kernels: Kernels::default(),
            exact: false,
            kv_type: KvType::default(),
            cache_dir: Some(default_cache_dir()),
        }
    }
}

/// What an operation rounds before it computes. The rest of its arithmetic is f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rounding {
    /// Nothing.
    None,
    /// Each 32 input values `x` with largest magnitude `m` become
    /// `round(x × (127 / m)) × (m / 127)`, computed in f32 with ties to even.
    Int8Input,
    /// Keys and values become what [`KvType::round`] makes of them.
    Cache(KvType),
}

/// A model with the threads and buffers to run it.
///
/// On one kernel set, a token's logits are the same to the bit whatever the number of threads,
/// the cutting of the input into steps, and the other sequences in its batch.
pub struct Engine {
    model: Model,
    options: EngineOptions,
    team: Team,
    activations: Activations,
    scratch: Scratch,
    pub(crate) census: Census,
    empty_cache: KvCache,
    warnings: Vec<String>,
    /// A draft's tokens are checked by another model, so it may go past a capped context.
    pub(crate) is_draft: bool,
}

/// What it takes to undo a step.
enum Savepoint {
    /// The step only appends to the cache.
    Length(usize),
    /// It overwrites a recurrent state, or computes the cache again.
    Clone(Box<KvCache>),
}

impl Engine {
    /// Starts the threads and, the first time that a quantized file is used, lays out its weights.
    pub fn new(model: &Model, options: &EngineOptions) -> Result<Self> {
        let team = Team::new(options.threads)?;
        let warnings = match options.exact {
            true => Vec::new(),
            false => panel_store::prepare(model, options.cache_dir.as_deref(), &team),
        };
        let kv_type = if options.exact { KvType::F32 } else { options.kv_type };
        let census = Census::default();
        Ok(Self {
            model: model.clone(),
            options: EngineOptions { kv_type, ..options.clone() },
            empty_cache: KvCache::new(model.config(), kv_type, &census),
            team,
            activations: Activations::default(),
            scratch: Scratch::default(),
            census,
            warnings,
            is_draft: false,
        })
    }

    /// The model being run.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The options in use.
    pub fn options(&self) -> &EngineOptions {
        &self.options
    }

    /// Tokens in one step of [`forward`](Self::forward): enough to reuse each weight, few enough to
    /// stay in cache. An expert sees only some of them, so a model with experts gets more.
    pub fn prefill_chunk(&self) -> usize {
        let experts = self.model.config().experts.as_ref();
        experts.map_or(0, |experts| 64 * experts.count / experts.used).clamp(128, 512)
    }

    /// What the operation that produces `hook` rounds in this engine.
    pub fn rounding(&self, hook: Hook) -> Rounding {
        let EngineOptions { exact, kv_type, .. } = self.options;
        match (hook.point(), self.model.weight(hook)) {
            (Point::Attn, _) if kv_type != KvType::F32 => Rounding::Cache(kv_type),
            (point, Some(weights)) if point.is_product() && rounds_input(weights, exact) => {
                Rounding::Int8Input
            }
            _ => Rounding::None,
        }
    }

    /// Reasons why this engine is slower than it could be, for the user's eyes.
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
        self.refresh(&mut Feed::new(cache, tokens));
        for chunk in earlier.chunks(size) {
            self.run_pass(&mut [Feed::new(cache, chunk).logits(Logits::None)], &mut |_, _| {});
        }
        self.run_pass(&mut [Feed::new(cache, last)], &mut |_, _| {});
        Ok(&self.activations.logits)
    }

    /// Runs one pass over a batch of sequences, and returns the rows of logits that they asked
    /// for, in order. Memory grows with the number of tokens. On an error no cache has changed.
    pub fn step(&mut self, feeds: &mut [Feed<'_>]) -> Result<&[f32]> {
        if feeds.is_empty() {
            return Ok(&[]);
        }
        feeds.iter().try_for_each(|feed| self.validate(feed))?;
        feeds.iter_mut().for_each(|feed| self.refresh(feed));
        self.run_pass(feeds, &mut |_, _| {});
        Ok(&self.activations.logits)
    }

    /// [`step`](Self::step), calling `hooks` with the output of every operation.
    ///
    /// The slice has one row of [`Config::width`](crate::Config::width) values for each token of
    /// the batch; at `final_norm` and `logits`, for each token that gets logits. Whatever the
    /// callback leaves in it is what the rest of the pass uses. If it panics, every cache is put
    /// back as it was before the step, and the engine can be used again.
    ///
    /// ```
    /// # use tokscope_engine::*;
    /// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/builtin/model.gguf");
    /// # let model = Model::open(path)?;
    /// let mut engine = Engine::new(&model, &EngineOptions::default())?;
    /// let plain = engine.forward(&mut engine.new_cache(), &[5, 6, 7])?.to_vec();
    ///
    /// // Switch off the first layer's attention.
    /// let mut cache = engine.new_cache();
    /// let ablated = engine.step_with_hooks(&mut [Feed::new(&mut cache, &[5, 6, 7])], |hook, rows| {
    ///     if hook == Point::AttnOut.at(0) {
    ///         rows.fill(0.0);
    ///     }
    /// })?;
    /// assert_ne!(plain, ablated);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn step_with_hooks(
        &mut self,
        feeds: &mut [Feed<'_>],
        mut hooks: impl FnMut(Hook, &mut [f32]),
    ) -> Result<&[f32]> {
        if feeds.is_empty() {
            return Ok(&[]);
        }
        feeds.iter().try_for_each(|feed| self.validate(feed))?;
        let savepoints: Vec<_> = feeds.iter_mut().map(|feed| self.refresh_undoably(feed)).collect();
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.run_pass(feeds, &mut hooks))) {
            for (feed, savepoint) in feeds.iter_mut().zip(savepoints) {
                match savepoint {
                    Savepoint::Length(len) => feed.cache.truncate(len),
                    Savepoint::Clone(cache) => *feed.cache = *cache,
                }
            }
            resume_unwind(panic);
        }
        Ok(&self.activations.logits)
    }

    /// Gives each task its row of the last step's logits, on all threads.
    pub(crate) fn with_each_row<T: Send>(&self, tasks: Vec<T>, run: impl Fn(T, &[f32]) + Sync) {
        let rows = self.activations.logits.chunks(self.model.config().vocab_size);
        let (pairs, run) = (tasks.into_iter().zip(rows), |(task, row)| run(task, row));
        match pairs.len() {
            0 | 1 => pairs.for_each(run),
            _ => self.team.work(|crew| crew.for_each(pairs, run)),
        }
    }

    fn run_pass(&mut self, feeds: &mut [Feed<'_>], hooks: &mut dyn FnMut(Hook, &mut [f32])) {
        self.team.work(|crew| {
            let compute = Compute { isa: self.options.kernels.0, crew, exact: self.options.exact };
            let pass =
                Pass { network: self.model.network(), compute, scratch: &mut self.scratch, hooks };
            pass.run(feeds, &mut self.activations);
        });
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

    fn refresh_undoably(&mut self, feed: &mut Feed<'_>) -> Savepoint {
        let savepoint = match feed.cache.can_go_back() && self.is_long(feed) == feed.cache.is_long {
            true => Savepoint::Length(feed.cache.len()),
            false => Savepoint::Clone(Box::new(feed.cache.clone())),
        };
        self.refresh(feed);
        savepoint
    }

    /// Computes the cache again if it is stale, or if the feed takes it across LongRoPE's original
    /// context.
    fn refresh(&mut self, feed: &mut Feed<'_>) {
        let is_long = self.is_long(feed);
        let cache = &mut *feed.cache;
        cache.is_stale |= std::mem::replace(&mut cache.is_long, is_long) != is_long;
        if !std::mem::take(&mut cache.is_stale) {
            return;
        }
        let (tokens, positions, size) =
            (cache.tokens().to_vec(), cache.positions.clone(), self.prefill_chunk());
        cache.truncate(0);
        for (tokens, positions) in tokens.chunks(size).zip(positions.chunks(size)) {
            let feed = Feed::new(cache, tokens).positions(positions).logits(Logits::None);
            self.run_pass(&mut [feed], &mut |_, _| {});
        }
    }

    /// Those of the last step.
    pub(crate) fn logits(&self) -> &[f32] {
        &self.activations.logits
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
        if !feed.cache.is_like(&self.empty_cache) {
            return refuse("the cache is of another type, or for a model of another shape".into());
        }
        let (needed, limit) = (feed.cache.len() + count, feed.cache.limit());
        if needed > limit {
            return Err(Error::ContextFull { needed, limit });
        }
        let farthest = feed.positions.and_then(|positions| positions.iter().max());
        let reach = farthest.map_or(needed, |&position| needed.max(position as usize + 1));
        if self.is_draft { Ok(()) } else { config.check_reach(reach) }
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
