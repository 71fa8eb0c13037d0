//! The verifier's check of both passes.

use anyhow::Result;
use tokscope_trace::Trace;
use tokscope_trace::dump::Dump;

use super::judge::judge;
use crate::verdict::Report;
use crate::verifier::{Verifier, is_from_pytorch};

impl Verifier<'_> {
    /// [`check`](Self::check) with the backward pass. The gradients are the arrays of `dump` whose names end in
    /// `.grad`, and `forward` is the rest of it, which may have no hook. The loss is the mean
    /// cross-entropy of each next token. If the model has an adapter, only that is trained.
    pub fn check_gradients(&self, forward: &Trace, dump: &Dump) -> Result<Report> {
        tokscope_train::Backprop::check(self.model)?;
        tokscope_train::Backprop::check_device(&self.options)?;
        let graph = self.model.graph();
        // The engine's fast path has no part in training.
        let mut exact = self.clone();
        exact.options.exact = true;
        let mut report = match forward.names().any(|name| graph.node(name).is_some()) {
            true => exact.check(forward)?,
            false => {
                Report::new(forward.name.clone(), forward.precision()?, forward.sequence.len())
            }
        };
        report.hooks.iter_mut().for_each(|result| result.kernel = None);
        report.kernels = Some(self.options.kernels.name());
        report.device = Some(self.options.device);
        report.view.layer_count = Some(self.model.config().layers);
        report.view.judges_trace |= !is_from_pytorch(forward);
        let forward = &forward.keeping(|name| graph.node(name).is_some());
        let progress = self.progress.0;
        self.thread_pool()?
            .install(|| judge(self.model, &self.options, (forward, dump), &mut report, progress))?;
        Ok(report.with_tokens(forward.tokens(), self.model.tokenizer().ok().as_ref()))
    }
}
