//! Tries hypotheses, and chooses among those that hold.

use itertools::Itertools;

use super::case::{Case, Sample};
use crate::verdict::score::RowScore;
use crate::verifier::oracle::tolerance::Tolerance;
use crate::verifier::oracle::{Rows, Site, rows_of, token_blocks};

/// Healthy rows use about this share of their limit. A fit that does better has fitted rounding.
pub(super) const HEALTHY_LOAD: f64 = 0.15;

/// How much of a hypothesis was fitted to the output. Those that assume less are preferred.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Freedom {
    /// Read off the output, with a pattern that says more than a listed hypothesis would.
    Pattern,
    None,
    OneNumber,
    /// A few numbers for each token.
    PerToken,
    /// Fits anything, unless there are several tokens.
    PerChannel,
}

pub(super) struct Hypothesis<'a> {
    /// Completes "… matches when".
    pub text: String,
    pub freedom: Freedom,
    pub prediction: Prediction<'a>,
}

/// Makes rows from some tokens and their right rows.
type Change<'a> = Box<dyn Fn(&[usize], Rows) -> Rows + 'a>;

pub(super) enum Prediction<'a> {
    /// The operation with something changed, which has limits of its own.
    Operation(Box<Site<'a>>, Tolerance),
    Values(Change<'a>),
}

/// An explanation that reproduces the output.
pub(super) struct Fit {
    pub text: String,
    pub freedom: Freedom,
    /// Whether it is only known to hold for the failing tokens.
    pub is_partial: bool,
    pub load: f64,
}

impl<'a> Hypothesis<'a> {
    /// The right output, changed afterwards.
    pub fn after(text: impl Into<String>, change: impl Fn(Rows) -> Rows + 'a) -> Self {
        Self::predicting(text, move |_, rows| change(rows))
    }

    pub fn predicting(
        text: impl Into<String>,
        predict: impl Fn(&[usize], Rows) -> Rows + 'a,
    ) -> Self {
        let prediction = Prediction::Values(Box::new(predict));
        Self { text: text.into(), freedom: Freedom::None, prediction }
    }

    pub fn fitted(self, freedom: Freedom) -> Self {
        Self { freedom, ..self }
    }

    fn score(&self, case: &Case<'_>, tokens: &[usize]) -> Vec<RowScore> {
        match &self.prediction {
            Prediction::Values(change) => {
                let healthy = (case.expected)(tokens);
                case.judge(tokens, &healthy, change(tokens, healthy.clone()))
            }
            Prediction::Operation(site, tolerance) => {
                let (mut predicted, found) = (site.evaluate(tokens), rows_of(case.output, tokens));
                let allowed = site.allowance(*tolerance, tokens, &predicted);
                site.accept_ties(*tolerance, tokens, &mut predicted, &found, |_| 0.0);
                case.judge_within(tokens, predicted, &allowed)
            }
        }
    }

    /// Whether it holds for the failing tokens, and then whether it does for all.
    fn fit(&self, case: &Case<'_>) -> Option<Fit> {
        let holds = |tokens: &[usize]| !self.score(case, tokens).iter().any(|row| row.fails());
        if !holds(&[case.score.worst().0]) {
            return None;
        }
        let load = case.load_of(&self.score(case, &case.failing.tokens))?;
        let Self { text, freedom, .. } = self;
        Some(match token_blocks(case.len(), case.width()).all(|tokens| holds(&tokens)) {
            true => Fit { text: text.clone(), freedom: *freedom, is_partial: false, load },
            false => case.of_failing_tokens(text, *freedom, load),
        })
    }
}

/// What the output matches: usually one text, or two if the trace cannot tell them apart.
///
/// `listed` makes hypotheses from a sample. `inferred` is called if no simple one fits every token.
pub(super) fn best<'a, 'b>(
    case: &'a Case<'_>,
    listed: impl Fn(&'a Sample) -> Vec<Hypothesis<'b>>,
    inferred: impl FnOnce() -> Option<Fit>,
) -> Option<String> {
    let fits_on = |sample: &'a Sample, least: Freedom| {
        let mut all = listed(sample);
        all.retain(|it| it.freedom >= least);
        all.retain(|it| it.freedom < Freedom::PerChannel || sample.distinct_rows() >= 3);
        all.iter().filter_map(|it| it.fit(case)).collect::<Vec<_>>()
    };
    let mut fits = fits_on(&case.spread, Freedom::None);
    if !simplest(&fits).iter().any(|fit| fit.rank() == 0) {
        fits.extend(inferred());
        if case.failing.tokens.len() < case.len() && fits.iter().all(|fit| fit.rank() > 2) {
            fits.extend(fits_on(&case.failing, Freedom::OneNumber));
        }
    }
    let texts = simplest(&fits).into_iter().map(|fit| &fit.text).unique().take(2);
    Some(texts.cloned().collect::<Vec<_>>().join(", or when ")).filter(|text| !text.is_empty())
}

impl Fit {
    /// A simple hypothesis about all tokens comes first, and a fit for each channel last.
    fn rank(&self) -> u8 {
        match (self.freedom, self.is_partial) {
            (Freedom::None | Freedom::OneNumber, false) => 0,
            (Freedom::Pattern, _) => 1,
            (Freedom::None, true) => 2,
            (Freedom::OneNumber, true) => 3,
            (Freedom::PerChannel, false) => 4,
            (Freedom::PerToken, _) => 5,
            (Freedom::PerChannel, true) => 6,
        }
    }
}

/// Of the fits that are about as close as the closest, those that assume least.
fn simplest(fits: &[Fit]) -> Vec<&Fit> {
    let least_load = fits.iter().map(|fit| fit.load).fold(f64::MAX, f64::min);
    let close = fits.iter().filter(|fit| fit.load <= f64::max(2.0 * least_load, HEALTHY_LOAD));
    close.min_set_by_key(|fit| (fit.rank(), fit.freedom))
}
