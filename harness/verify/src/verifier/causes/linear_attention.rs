//! Hypotheses about the gated delta rule, and about the scans of Mamba-2 and Mamba-3.

use tokscope_engine::internal::Rule;

use super::recurrence::losses;
use super::{Evidence, Hypothesis};
use crate::verifier::oracle::linear_attention::Mistake::{self, *};
use crate::verifier::oracle::linear_attention::{LinearAttention, Side};
use crate::verifier::oracle::rounding::Rounding;
use crate::verifier::oracle::{Operation, Site};

type Listed = &'static [(Mistake, &'static str)];

const OF_ALL: Listed = &[
    (NoStepBias, "dt_bias is not added to the time step"),
    (NoSoftplus, "the time step does not go through softplus"),
    (NoDecay, "the state does not decay"),
    (DecayAfterWrite, "the state decays after the token is written, not before"),
    (ReadBeforeWrite, "the state is read before the token is written to it"),
    (StateIn(Rounding::BF16), "the state is kept in bf16"),
    (StateIn(Rounding::F16), "the state is kept in f16"),
];

const OF_FIXED_RATES: Listed = &[
    (LogOfRate, "A_log is used for A, without -exp"),
    (RateMadeTwice, "-exp is applied to A twice, though GGUF stores the result"),
];

const OF_DELTA: Listed = &[
    (
        TiledKeyHeads,
        "the key heads are tiled across the value heads, as in GGUF, instead of repeated",
    ),
    (NoQueryScale, "the queries are not divided by the root of their size"),
    (NoLengthNorm, "the queries and keys are not normalised"),
    (NoLengthNormOf(Side::Queries), "the queries are not normalised"),
    (NoLengthNormOf(Side::Keys), "the keys are not normalised"),
    (RmsForLength, "the queries and keys get an RMS norm, not an L2 norm"),
    (RawBeta, "beta does not go through a sigmoid"),
    (
        NoCorrection,
        "the value is written whole, without taking off what the state holds for its key",
    ),
    (CorrectionBeforeDecay, "what the state holds for the key is read before the decay"),
];

const OF_MAMBA: Listed = &[
    (TiledKeyHeads, "the groups of B and C are tiled across the heads instead of repeated"),
    (KeysAndQueriesSwapped, "B and C are swapped"),
    (NoSkip, "the skip connection, D, is dropped"),
];

const OF_MAMBA2: Listed = &[
    (NoStepLimits, "the time step is not clamped to its limits"),
    (NoStepInWrite, "the input is not multiplied by the time step"),
];

const OF_MAMBA3: Listed = &[
    (Euler, "the token before is left out of the trapezoid, as in Mamba-2"),
    (TrapezoidSwapped, "the trapezoid's two weights are swapped"),
    (SoftplusRate, "A is made with softplus"),
    (NoKeyBias, "the biases of B and C are dropped"),
    (NoBiasOf(Side::Keys), "the bias of B is dropped"),
    (NoBiasOf(Side::Queries), "the bias of C is dropped"),
    (UndecayedCarry, "the token before does not decay in the trapezoid"),
    (NoRotation, "the state does not turn"),
    (RotationReversed, "the state turns the wrong way"),
    (AnglesNotSummed, "B and C turn by their own token's angle, not by the sum so far"),
    (OtherPairs, "the wrong channels are paired: neighbours for halves, or halves for neighbours"),
    (NoGate, "the gate is left out"),
];

pub(super) fn hypotheses<'a>(
    evidence: &Evidence<'a>,
    right: &LinearAttention<'a>,
) -> Vec<Hypothesis<'a>> {
    let changed = |text: &str, change: &dyn Fn(&mut LinearAttention<'a>)| {
        evidence.changed(text, Operation::Recur(right.but(change)))
    };
    let listed: &[Listed] = match right.rule {
        Rule::GatedDelta => &[OF_ALL, OF_FIXED_RATES, OF_DELTA],
        Rule::Mamba2 { .. } => &[OF_ALL, OF_FIXED_RATES, OF_MAMBA, OF_MAMBA2],
        Rule::Mamba3(_) => &[OF_ALL, OF_MAMBA, OF_MAMBA3],
    };
    let mistaken =
        |&(mistake, text): &(Mistake, &str)| changed(text, &|it| it.mistake = Some(mistake));
    let mut all: Vec<_> = listed.iter().copied().flatten().map(mistaken).collect();
    if right.rule == Rule::GatedDelta {
        let epsilon = evidence.site.model.config().norm_epsilon.into();
        let text = "the L2 norm of the queries and keys takes the model's epsilon, not 1e-6";
        all.push(mistaken(&(LengthEpsilon(epsilon), text)));
        for (pair, text) in
            [([0, 1], "the queries and keys are swapped"), ([3, 4], "beta and alpha are swapped")]
        {
            let mut inputs = evidence.site.inputs.clone();
            inputs.swap(pair[0], pair[1]);
            // The copy has not been run yet.
            let site = evidence.site.with(Operation::Recur(right.but(|_| {})));
            all.push(evidence.at(text, Site { inputs, ..site }));
        }
    }
    for (when, restarts, freedom) in losses(evidence) {
        let text = format!("the scan's state is lost {when}");
        all.push(changed(&text, &|it| it.restarts.clone_from(&restarts)).fitted(freedom));
    }
    all
}
