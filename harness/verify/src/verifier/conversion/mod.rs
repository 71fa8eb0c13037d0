//! Compares a converted file with the checkpoint that it was made from.
//!
//! Giving PyTorch the converted weights hides a fault of conversion, since both sides then read
//! the same wrong matrix. Only the original shows it.

mod rounding;
mod text;
mod vocabulary;
mod weights;

use anyhow::Result;
use tokscope_engine::{Engine, Model};
use tokscope_trace::{Precision, Trace, TraceWriter};

use super::finding::Side;
use super::{Verifier, drift, preflight};
use crate::record::{DEFAULT_CHUNK, in_exact_mode, replay, steps};
use crate::verdict::{LayerLoss, Quantization, Report};

impl Verifier<'_> {
    /// Returns what is wrong in the weights and the settings. The rest goes into the report.
    pub(super) fn compare_with_base(
        &self,
        base: &Model,
        exact: &mut Engine,
        trace: &Trace,
        report: &mut Report,
    ) -> Result<Vec<preflight::Blame>> {
        let model = self.model;
        // A file that was made from an adapter has it in its weights.
        let scratch = self
            .options
            .cache_dir
            .clone()
            .filter(|it| it.is_dir())
            .unwrap_or_else(std::env::temp_dir);
        let base = &if model.adapter().is_none() { base.merged(&scratch)? } else { base.clone() };
        vocabulary::compare_sizes(model, base, report)?;
        let (tensors, in_weights) = weights::compare(model, base)?;
        text::compare(model, base, report);
        let base_can_run =
            trace.tokens().iter().all(|&id| (id as usize) < base.config().vocab_size);
        let layers =
            if base_can_run { self.loss_by_layer(base, exact, trace)? } else { Vec::new() };
        report.quantization = Some(Quantization { tensors, layers });

        let mut settings = preflight::settings_of(base.config());
        settings.remove("vocab_size");
        let differing = preflight::first_difference(model.graph(), base.graph());
        let in_settings = preflight::compare_settings(model, "the base", &settings, differing);
        Ok(in_settings.into_iter().chain(in_weights).collect())
    }

    /// Both models run in exact mode, so what differs is the weights' doing.
    fn loss_by_layer(
        &self,
        base: &Model,
        exact: &mut Engine,
        trace: &Trace,
    ) -> Result<Vec<LayerLoss>> {
        let sequence = &trace.sequence;
        let mut writer = TraceWriter::scratch(sequence, Precision::F32)?;
        replay(
            &mut Engine::new(base, &in_exact_mode(&self.options))?,
            sequence,
            &steps(sequence.len(), DEFAULT_CHUNK, 0),
            |node, _, rows| match node.role() {
                "embed" | "resid_post" | "logits" => {
                    writer.append_named(&node.name, node.width, rows)
                }
                _ => Ok(()),
            },
        )?;
        let drift = drift::of_engine(exact, &writer.into_trace("the base")?, Side::Trace)?;
        Ok(drift
            .into_iter()
            .map(|(id, error)| LayerLoss { hook: self.model.graph()[id].name.clone(), error })
            .collect())
    }
}
