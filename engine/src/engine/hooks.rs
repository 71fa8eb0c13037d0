//! Steps whose activations a caller reads or replaces.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use tokscope_base::{Hook, Result};

use super::Engine;
use crate::backend::cache::KvCache;
use crate::backend::feed::Feed;
use crate::backend::taps::{Row, Tap, TapResult, Taps};
use crate::graph::Node;

/// The taps of a step, and what is called at each.
pub(crate) type Hooks<'a> = (&'a Taps, &'a mut dyn FnMut(Tap<'_>) -> Result<()>);

/// What it takes to undo a step.
enum Savepoint {
    /// The step only appends to the cache.
    Length(usize),
    /// It overwrites a recurrent state, or computes the cache again.
    Clone(Box<KvCache>),
}

impl Engine {
    /// [`step`](Self::step), calling `hook` with the output of each operation that `names` chooses.
    ///
    /// A name may be a glob, and one that matches nothing is an error; [`Model::graph`](crate::Model::graph)
    /// lists the names. If `hook` fails or panics, every cache is put back as it was before the
    /// step, and the engine can be used again.
    ///
    /// When a cache has to be computed again (see [`KvCache::truncate`] and [`KvCache::reaching`]),
    /// `hook` sees those earlier tokens again too, and can replace their values again. A step
    /// without taps computes them with nothing replaced.
    ///
    /// ```
    /// # use tokscope_engine::*;
    /// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/builtin/model.gguf");
    /// # let model = Model::open(path)?;
    /// let mut engine = Engine::new(&model, &EngineOptions::default())?;
    /// let mut cache = engine.new_cache();
    /// let mut peaks = Vec::new();
    /// engine.step_with_taps(&mut [Feed::new(&mut cache, &[5, 6, 7])], &["layers.*.resid_post"], |tap| {
    ///     if tap.values().iter().any(|value| !value.is_finite()) {
    ///         return Err("found NaN".into());
    ///     }
    ///     peaks.push((tap.name().to_owned(), tap.values().iter().copied().fold(0.0, f32::max)));
    ///     Ok(())
    /// })?;
    /// assert_eq!(peaks.len(), model.config().layers);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn step_with_taps(
        &mut self,
        feeds: &mut [Feed<'_>],
        names: &[&str],
        mut hook: impl FnMut(Tap<'_>) -> TapResult,
    ) -> Result<&[f32]> {
        let taps = self.taps_named(names)?;
        self.step_undoably(feeds, |engine, feeds| {
            engine.refresh_and_run_tapped(feeds, (&taps, &mut |tap| tap.show_to(&mut hook)))
        })
    }

    /// [`step`](Self::step), calling `hooks` with the output of every operation that has a
    /// [`Point`](crate::Point). [`step_with_taps`](Self::step_with_taps) reaches the others too.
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
        let taps = Taps::of(self.model.graph(), |node| node.hook.is_some());
        let mut listen = |node: &Node, values: &mut [f32]| {
            node.hook.into_iter().for_each(|hook| hooks(hook, values));
            Ok(())
        };
        self.step_undoably(feeds, |engine, feeds| {
            feeds.iter_mut().try_for_each(|feed| engine.refresh(feed))?;
            engine.run_pass(feeds, Some((&taps, &mut listen)))
        })
    }

    /// For a caller that drops the caches if the hook fails. Being able to undo the step would
    /// take a second copy of every recurrent state.
    pub(crate) fn step_tapped(&mut self, feeds: &mut [Feed<'_>], hooks: Hooks<'_>) -> Result<()> {
        feeds.iter().try_for_each(|feed| self.validate(feed))?;
        self.refresh_and_run_tapped(feeds, hooks)
    }

    fn refresh_and_run_tapped(
        &mut self,
        feeds: &mut [Feed<'_>],
        (taps, hook): Hooks<'_>,
    ) -> Result<()> {
        for (index, feed) in feeds.iter_mut().enumerate() {
            self.refresh_by(feed, |engine, feed| {
                engine.run_tapped(&mut [feed], index, (taps, hook))
            })?;
        }
        self.run_tapped(feeds, 0, (taps, hook))
    }

    /// A loop of steps asks for the same names each time.
    fn taps_named(&mut self, names: &[&str]) -> Result<Taps> {
        if let Some((known, taps)) = &self.last_taps
            && known == names
        {
            return Ok(taps.clone());
        }
        let taps = Taps::matching(self.model.graph(), names)?;
        self.last_taps = Some((names.iter().map(|&name| name.into()).collect(), taps.clone()));
        Ok(taps)
    }

    /// The feeds are numbered from `first_feed`.
    fn run_tapped(
        &mut self,
        feeds: &mut [Feed<'_>],
        first_feed: usize,
        (taps, hook): Hooks<'_>,
    ) -> Result<()> {
        let mut all_rows = Vec::new();
        let mut logit_rows = Vec::new();
        for (number, feed) in (first_feed..).zip(&*feeds) {
            all_rows.extend(feed.tokens.iter().enumerate().map(|(offset, &token)| {
                let index = feed.cache.len() + offset;
                let position = feed.positions.map_or(index as u32, |given| given[offset]);
                Row { feed: number, index, token, position }
            }));
            logit_rows.extend_from_slice(&all_rows[all_rows.len() - feed.rows_with_logits()..]);
        }
        let mut listen = |node: &Node, values: &mut [f32]| {
            hook(Tap {
                node,
                rows: if node.is_for_logits { &logit_rows } else { &all_rows },
                values,
            })
        };
        self.run_pass(feeds, Some((taps, &mut listen)))
    }

    /// Validates the feeds and calls `step`. If that fails or panics, the caches are put back.
    fn step_undoably(
        &mut self,
        feeds: &mut [Feed<'_>],
        step: impl FnOnce(&mut Self, &mut [Feed<'_>]) -> Result<()>,
    ) -> Result<&[f32]> {
        if feeds.is_empty() {
            return Ok(&[]);
        }
        feeds.iter().try_for_each(|feed| self.validate(feed))?;
        feeds.iter_mut().for_each(|feed| feed.cache.keeps_all_pages = true);
        let savepoints: Vec<_> = feeds.iter().map(|feed| self.savepoint(feed)).collect();
        let outcome = catch_unwind(AssertUnwindSafe(|| step(self, feeds)));
        if !matches!(outcome, Ok(Ok(()))) {
            for (feed, savepoint) in feeds.iter_mut().zip(savepoints) {
                match savepoint {
                    Savepoint::Length(len) => feed.cache.truncate(len),
                    Savepoint::Clone(cache) => *feed.cache = *cache,
                }
            }
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        Ok(self.logits())
    }

    fn savepoint(&self, feed: &Feed<'_>) -> Savepoint {
        match (feed.cache.can_go_back() || feed.is_disposable)
            && self.is_long(feed) == feed.cache.is_long
        {
            true => Savepoint::Length(feed.cache.len()),
            false => Savepoint::Clone(Box::new(feed.cache.clone())),
        }
    }
}
