//! Which hooks feed which.

use std::collections::BTreeSet;

use tokscope_engine::{Config, Hook, Point};

use crate::trace::Trace;

/// The inputs of the operation that produces `hook`.
pub fn inputs(config: &Config, hook: Hook) -> Vec<Hook> {
    use Point::*;
    let layer = hook.layer().unwrap_or(config.layers);
    let stream = layer.checked_sub(1).map_or(Hook::EMBED, |previous| ResidPost.at(previous));
    let here = |points: &[Point]| points.iter().map(|point| point.at(layer)).collect();
    let or = |extra: Point, plain: Point| if config.has(extra.at(layer)) { extra } else { plain };
    match hook.point() {
        AttnNorm | FinalNorm => vec![stream],
        Q | K | V | SsmIn | SsmGate => here(&[AttnNorm]),
        QNorm => here(&[Q]),
        KNorm => here(&[K]),
        QRope => here(&[or(QNorm, Q)]),
        KRope => here(&[or(KNorm, K)]),
        Attn => here(&[or(QRope, Q), or(KRope, K), V]),
        AttnOut => here(&[Attn]),
        AttnOutNorm => here(&[AttnOut]),
        SsmConv => here(&[SsmIn]),
        SsmDtLow | SsmB | SsmC => here(&[SsmConv]),
        SsmDtNorm => here(&[SsmDtLow]),
        SsmBNorm => here(&[SsmB]),
        SsmCNorm => here(&[SsmC]),
        SsmDt => here(&[or(SsmDtNorm, SsmDtLow)]),
        SsmScan => here(&[SsmConv, SsmDt, or(SsmBNorm, SsmB), or(SsmCNorm, SsmC), SsmGate]),
        SsmOut => here(&[SsmScan]),
        ResidMid => vec![stream, or(SsmOut, or(AttnOutNorm, AttnOut)).at(layer)],
        FfnNorm => here(&[ResidMid]),
        FfnGate | FfnUp | Router => here(&[FfnNorm]),
        FfnAct => here(&[FfnGate, FfnUp]),
        Experts => here(&[Router]),
        ExpertWeights => here(&[Router, Experts]),
        ExpertGate | ExpertUp => here(&[FfnNorm, Experts]),
        ExpertAct => here(&[ExpertGate, ExpertUp]),
        ExpertOut => here(&[ExpertAct, Experts]),
        FfnOut if config.has(Router.at(layer)) => here(&[ExpertOut, ExpertWeights]),
        FfnOut => here(&[FfnAct]),
        FfnOutNorm => here(&[FfnOut]),
        ResidPost if !config.has(ResidMid.at(layer)) => vec![stream, SsmOut.at(layer)],
        ResidPost => here(&[ResidMid, or(FfnOutNorm, FfnOut)]),
        Logits => vec![Hook::FINAL_NORM],
        _ => Vec::new(),
    }
}

/// What lies between a recorded hook and the recorded hooks before it.
#[derive(Default)]
pub struct Span {
    /// The nearest recorded hooks upstream.
    pub sources: BTreeSet<Hook>,
    /// The operations in between, whose outputs the trace lacks.
    pub hidden: BTreeSet<Hook>,
}

impl Span {
    pub fn ending_at(hook: Hook, config: &Config, trace: &Trace) -> Self {
        let (mut span, mut pending) = (Self::default(), inputs(config, hook));
        while let Some(input) = pending.pop() {
            if trace.hooks.contains_key(&input) {
                span.sources.insert(input);
            } else if span.hidden.insert(input) {
                pending.extend(inputs(config, input));
            }
        }
        span
    }

    pub fn describe(&self, end: Hook) -> String {
        let start = self.sources.last().map_or("the tokens".into(), Hook::to_string);
        let first = self.hidden.first().unwrap_or(&end);
        format!(
            "the fault lies between {start} and {end}, in one of the {} operations from {first} on; record their hooks to narrow it down",
            self.hidden.len() + 1
        )
    }
}
