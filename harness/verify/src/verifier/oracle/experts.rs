//! The operations of a mixture of experts.

use std::collections::BTreeMap;

use ndarray::{Array1, ArrayView1, Axis, Slice};

use super::Rows;
use super::projection::Projection;
use super::tolerance::{F32_UNIT, Tolerance, lengths, summation};

/// Picks the experts that rank highest.
#[derive(Clone, Copy)]
pub struct Choice {
    pub used: usize,
    /// Of an expert's number and its score.
    pub merit: fn(usize, f64) -> f64,
}

impl Choice {
    pub fn new(used: usize) -> Self {
        Self { used, merit: |_, score| score }
    }

    /// All experts, the best first.
    pub fn ranking(self, scores: ArrayView1<f64>) -> Vec<usize> {
        let (mut experts, merit) =
            (Vec::from_iter(0..scores.len()), |expert: usize| (self.merit)(expert, scores[expert]));
        experts.sort_by(|&a, &b| merit(b).total_cmp(&merit(a)));
        experts
    }

    pub fn apply(self, scores: &Rows) -> Rows {
        let mut chosen = Rows::zeros((scores.nrows(), self.used));
        for (mut chosen, scores) in chosen.rows_mut().into_iter().zip(scores.rows()) {
            let mut best = self.ranking(scores);
            best[..self.used].sort_unstable();
            chosen.iter_mut().zip(best).for_each(|(chosen, expert)| *chosen = expert as f64);
        }
        chosen
    }

    /// How far the best expert that was passed over lies above the worst that was taken; negative
    /// for a clear and right choice. `None` unless `chosen` names different experts that exist.
    pub fn regret(self, scores: ArrayView1<f64>, chosen: ArrayView1<f64>) -> Option<f64> {
        let (mut taken, mut worst_taken, mut best_passed) = (0, f64::MAX, f64::MIN);
        for (expert, &score) in scores.iter().enumerate() {
            match chosen.iter().any(|&it| it == expert as f64) {
                true => {
                    (taken, worst_taken) = (taken + 1, worst_taken.min((self.merit)(expert, score)))
                }
                false => best_passed = best_passed.max((self.merit)(expert, score)),
            }
        }
        (taken == self.used).then_some(best_passed - worst_taken)
    }

    /// Two scores this close may be ranked either way: each is rounded, and engines rank after a
    /// softmax, which is rounded too.
    pub fn doubt(tolerance: Tolerance, scores: ArrayView1<f64>) -> f64 {
        2.0 * tolerance.unit * (1.0 + peak(scores))
    }
}

fn peak(row: ArrayView1<f64>) -> f64 {
    row.fold(0.0, |peak: f64, value| peak.max(value.abs()))
}

/// As the engine reads a number that a hook has replaced.
fn expert_of(number: f64, count: usize) -> usize {
    (number as usize).min(count - 1)
}

/// The chosen experts' shares of the output.
#[derive(Clone, Copy)]
pub struct Weighting {
    /// Softmax takes this of each score, less the greatest.
    pub weight: fn(f64, f64) -> f64,
    pub normalises: bool,
}

impl Weighting {
    pub fn new(normalises: bool) -> Self {
        Self { weight: |score, greatest| (score - greatest).exp(), normalises }
    }

    pub fn apply(self, scores: &Rows, mut chosen: Rows) -> Rows {
        for (mut chosen, scores) in chosen.rows_mut().into_iter().zip(scores.rows()) {
            let greatest = scores.fold(f64::MIN, |greatest, &score| greatest.max(score));
            let weights = scores.mapv(|score| (self.weight)(score, greatest));
            chosen.mapv_inplace(|number| weights[expert_of(number, weights.len())]);
            chosen /= if self.normalises { chosen.sum() } else { weights.sum() };
        }
        chosen
    }

    /// An absolute error in a score is a relative one in its weight.
    pub fn allowance(tolerance: Tolerance, scores: &Rows, output: &Rows) -> Array1<f64> {
        let relative =
            |row| tolerance.unit * (4.0 + 2.0 * peak(row)) + summation(scores.ncols(), F32_UNIT);
        lengths(output) * scores.map_axis(Axis(1), relative)
    }
}

/// A matmul with each chosen expert's matrix, side by side.
#[derive(Clone)]
pub struct Routed<'a>(pub Vec<Projection<'a>>);

impl<'a> Routed<'a> {
    /// `input` has one row for all of a token's experts, or one for each, side by side.
    pub fn each(
        &self,
        input: &Rows,
        chosen: &Rows,
        run: impl Fn(&Projection<'a>, &Rows) -> Rows,
    ) -> Rows {
        let (weights, used) = (self.0[0].weights, chosen.ncols());
        let inputs = input
            .to_shape((input.len() / weights.columns(), weights.columns()))
            .expect("the width was checked");
        let (sharing, mut groups) = (chosen.len() / inputs.nrows(), BTreeMap::<_, Vec<_>>::new());
        for (choice, &number) in chosen.iter().enumerate() {
            groups.entry(expert_of(number, self.0.len())).or_default().push(choice);
        }
        let mut all = None;
        for (expert, choices) in groups {
            let rows: Vec<_> = choices.iter().map(|choice| choice / sharing).collect();
            let found = run(
                &self.0[expert],
                &inputs.select(Axis(0), &rows).as_standard_layout().into_owned(),
            );
            let all =
                all.get_or_insert_with(|| Rows::zeros((chosen.nrows(), used * found.ncols())));
            for (choice, found) in choices.into_iter().zip(found.rows()) {
                all.row_mut(choice / used)
                    .slice_axis_mut(Axis(0), part(choice % used, found.len()))
                    .assign(&found);
            }
        }
        all.expect("there are tokens")
    }

    pub fn allowance(
        &self,
        tolerance: Tolerance,
        input: &Rows,
        chosen: &Rows,
        output: &Rows,
    ) -> Array1<f64> {
        let of_terms = |it: &Projection<'a>, input: &Rows| {
            it.allowance_for_terms(tolerance, input).insert_axis(Axis(1))
        };
        lengths(&self.each(input, chosen, of_terms))
            + self.0[0].allowance_for_result(tolerance, output)
    }
}

fn part(index: usize, len: usize) -> Slice {
    (index * len..(index + 1) * len).into()
}

/// Adds the experts' outputs, each times the weight that this gives for its place.
#[derive(Clone, Copy)]
pub struct Combination(pub fn(ArrayView1<f64>, usize) -> f64);

impl Combination {
    pub const RIGHT: Self = Self(|weights, place| weights[place]);

    fn terms(self, outputs: &Rows, weights: &Rows) -> Vec<Rows> {
        let term = |place| {
            let factors = weights.map_axis(Axis(1), |row| self.0(row, place)).insert_axis(Axis(1));
            &outputs.slice_axis(Axis(1), part(place, outputs.ncols() / weights.ncols())) * &factors
        };
        (0..weights.ncols()).map(term).collect()
    }

    pub fn apply(self, outputs: &Rows, weights: &Rows) -> Rows {
        self.terms(outputs, weights)
            .into_iter()
            .reduce(|sum, term| sum + term)
            .expect("an expert is used")
    }

    /// Each term is rounded, and so is each partial sum.
    pub fn allowance(
        self,
        tolerance: Tolerance,
        outputs: &Rows,
        weights: &Rows,
        sum: &Rows,
    ) -> Array1<f64> {
        let terms =
            self.terms(outputs, weights).into_iter().map(|term| tolerance.roundings(3.0, &term));
        terms.fold(tolerance.roundings(weights.ncols() as f64, sum), |all, term| all + term)
    }
}
