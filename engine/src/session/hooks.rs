//! Requests whose activations a caller reads or replaces while they generate.

use std::collections::HashMap;
use std::ops::ControlFlow;

use tokscope_base::{Error, Result};

use super::Session;
use super::request::{GenerateOptions, Generation, Prompt, RequestId, Token};
use crate::backend::feed::Feed;
use crate::backend::taps::{Tap, TapResult, Taps};
use crate::engine::Engine;

/// The callbacks of the submitted requests that have one.
pub(super) type OwnedHooks = HashMap<RequestId, Box<dyn FnMut(Tap<'_>) -> TapResult + Send + Sync>>;

/// Shows a request its rows of a tap.
pub(super) type Dispatch<'a> = &'a mut dyn FnMut(RequestId, Tap<'_>) -> Result<()>;

impl Session {
    /// [`generate`](Self::generate), calling `hook` as [`Engine::step_with_taps`] does, for the
    /// prompt and for each token that is fed back. If it fails, so does the request. A panic
    /// cancels the request and goes on to the caller.
    ///
    /// Such a request neither uses nor fills the prefix cache, and gets no draft tokens, so `hook`
    /// sees every token of it and no other.
    ///
    /// ```
    /// # use std::ops::ControlFlow;
    /// # use tokscope_engine::*;
    /// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/builtin/model.gguf");
    /// # let model = Model::open(path)?;
    /// # let engine = Engine::new(&model, &EngineOptions::default())?;
    /// let mut session = Session::new(engine, model.tokenizer()?, &SessionOptions::default())?;
    /// let mut options = GenerateOptions::default();
    /// options.sampling = Sampling::greedy();
    /// options.max_tokens = 8;
    /// let plain = session.generate("Once upon", &options, |_| ControlFlow::Continue(()))?;
    ///
    /// let ablate = |mut tap: Tap<'_>| {
    ///     tap.values_mut().fill(0.0);
    ///     Ok(())
    /// };
    /// let names = ["layers.*.attn"];
    /// let ablated = session.generate_with_taps("Once upon", &options, &names, ablate, |_| ControlFlow::Continue(()))?;
    /// assert_ne!(plain.tokens, ablated.tokens);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn generate_with_taps<'a>(
        &mut self,
        prompt: impl Into<Prompt<'a>>,
        options: &GenerateOptions,
        names: &[&str],
        mut hook: impl FnMut(Tap<'_>) -> TapResult,
        on_token: impl FnMut(&Token) -> ControlFlow<()>,
    ) -> Result<Generation> {
        let taps = Taps::matching(self.engine.model().graph(), names)?;
        self.run_alone(
            prompt.into(),
            options,
            Some(taps),
            &mut |_, tap| tap.show_to(&mut hook),
            on_token,
        )
    }

    /// [`submit`](Self::submit), with a hook as in [`generate_with_taps`](Self::generate_with_taps).
    ///
    /// `hook` gets only this request's rows, and its error or panic ends only this request. If the request
    /// gives up its pages for lack of memory, `hook` sees its tokens again when they are recomputed.
    pub fn submit_with_taps<'a>(
        &mut self,
        prompt: impl Into<Prompt<'a>>,
        options: &GenerateOptions,
        names: &[&str],
        hook: impl FnMut(Tap<'_>) -> TapResult + Send + Sync + 'static,
    ) -> Result<RequestId> {
        let taps = Taps::matching(self.engine.model().graph(), names)?;
        let id = self.enqueue(prompt.into(), options, Some(taps))?;
        self.hooks.insert(id, Box::new(hook));
        Ok(id)
    }
}

/// Runs a step in which some feeds have taps. `requests` has each feed's request and taps. Returns
/// each feed's error, if its hook failed; the pass goes on for the others.
pub(super) fn step_with_taps(
    engine: &mut Engine,
    feeds: &mut [Feed<'_>],
    requests: &[(RequestId, Option<Taps>)],
    dispatch: Dispatch<'_>,
) -> Result<HashMap<RequestId, Error>> {
    let wanted_by =
        |taps: &Option<Taps>, node| taps.as_ref().is_some_and(|taps| taps.contains(node));
    let all = Taps::of(engine.model().graph(), |node| {
        requests.iter().any(|(_, taps)| wanted_by(taps, node.id))
    });
    let mut failures = HashMap::new();
    let mut split = |Tap { node, rows, mut values }: Tap<'_>| {
        for rows in rows.chunk_by(|a, b| a.feed == b.feed) {
            let values =
                values.split_off_mut(..rows.len() * node.width).expect("each row has values");
            let (id, taps) = &requests[rows[0].feed];
            if wanted_by(taps, node.id) && !failures.contains_key(id) {
                failures.extend(
                    dispatch(*id, Tap { node, rows, values }).err().map(|error| (*id, error)),
                );
            }
        }
        Ok(())
    };
    engine.step_tapped(feeds, (&all, &mut split))?;
    Ok(failures)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::EngineOptions;
    use crate::model::Model;

    #[test]
    fn a_tapped_step_holds_each_recurrent_state_once() {
        let model = Model::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/mamba")).unwrap();
        let mut engine = Engine::new(&model, &EngineOptions::default()).unwrap();
        let mut cache = engine.new_cache();
        engine.forward(&mut cache, &[5, 6, 7]).unwrap();
        let counter = engine.page_counter.clone();
        let before = counter.bytes();
        let requests = [(RequestId(0), Some(Taps::matching(model.graph(), &["logits"]).unwrap()))];
        let mut during = 0;
        step_with_taps(&mut engine, &mut [Feed::new(&mut cache, &[8])], &requests, &mut |_, _| {
            during = counter.bytes();
            Ok(())
        })
        .unwrap();
        assert!(before > 0);
        assert_eq!(during, before);
    }
}
