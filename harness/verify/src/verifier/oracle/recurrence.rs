//! The convolution and the scan of a state-space layer.

use std::sync::{Arc, OnceLock};

use ndarray::{Array1, Axis};
use rayon::prelude::*;
use tokscope_engine::Tensor;

use super::pointwise::{Activation, softplus};
use super::projection::matrix_rows;
use super::tolerance::{F32_UNIT, Tolerance, lengths, summation};
use super::{Rows, Site, vector_of};

fn whole(matrix: &Tensor) -> Rows {
    matrix_rows(matrix, 0..matrix.rows(), None)
}

#[derive(Clone)]
pub struct Convolution {
    /// A row for each channel.
    pub taps: Rows,
    pub bias: Array1<f64>,
    pub activation: Activation,
    /// How far past the token itself the last tap lies.
    pub lookahead: isize,
    /// Tokens before one of these do not reach it, or any after it.
    pub restarts: Vec<usize>,
}

impl Convolution {
    pub fn new(taps: &Tensor, bias: Option<&Tensor>, activation: Activation) -> Self {
        let bias = bias.map_or_else(|| Array1::zeros(taps.rows()), vector_of);
        Self { taps: whole(taps), bias, activation, lookahead: 0, restarts: Vec::new() }
    }

    /// The sum of `term` of the bias and of each tap's product.
    fn sums(&self, site: &Site<'_>, tokens: &[usize], term: fn(f64) -> f64) -> Rows {
        let (len, size) = (site.values.sequence().len(), self.taps.ncols());
        let mut sums = Rows::zeros((tokens.len(), self.bias.len())) + self.bias.mapv(term);
        for (mut sums, &token) in sums.rows_mut().into_iter().zip(tokens) {
            let start = self.restarts.iter().copied().rfind(|&start| start <= token).unwrap_or(0);
            for (place, taps) in self.taps.columns().into_iter().enumerate() {
                let seen = (token + place + 1).checked_add_signed(self.lookahead - size as isize);
                if let Some(seen) = seen.filter(|seen| (start..len).contains(seen)) {
                    sums += &(&site.input(0, &[seen]).row(0) * &taps).mapv_into(term);
                }
            }
        }
        sums
    }

    pub fn apply(&self, site: &Site<'_>, tokens: &[usize]) -> Rows {
        self.sums(site, tokens, |value| value).mapv_into(|sum| self.activation.apply(sum))
    }

    /// As for a matmul; SiLU's slope is at most 1.1.
    pub fn allowance(
        &self,
        tolerance: Tolerance,
        site: &Site<'_>,
        tokens: &[usize],
        output: &Rows,
    ) -> Array1<f64> {
        let unit = 2.5 * tolerance.unit + summation(self.taps.ncols(), F32_UNIT);
        lengths(&self.sums(site, tokens, |value| value * value).sqrt()) * 1.1 * unit
            + tolerance.roundings(4.0, output)
    }
}

/// Its inputs are the convolution's output, the time step, B, C and the gate.
#[derive(Clone)]
pub struct Scan {
    /// A, with a row for each channel.
    pub rates: Rows,
    /// D.
    pub skip: Array1<f64>,
    pub softplus: bool,
    pub swaps_b_and_c: bool,
    /// `None` leaves the gate out.
    pub gate: Option<Activation>,
    /// The state is zero before each of these tokens.
    pub restarts: Vec<usize>,
    /// A token needs all before it, so the sequence is run once.
    run: Arc<OnceLock<[Rows; 3]>>,
}

impl Scan {
    pub fn new(rates: &Tensor, skip: Option<&Tensor>) -> Self {
        Self {
            rates: whole(rates),
            skip: skip.map_or_else(|| Array1::zeros(rates.rows()), vector_of),
            softplus: true,
            swaps_b_and_c: false,
            gate: Some(Activation::Silu),
            restarts: Vec::new(),
            run: Arc::default(),
        }
    }

    /// A copy with something changed.
    pub fn but(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut copy = Self { run: Arc::default(), ..self.clone() };
        change(&mut copy);
        copy
    }

    pub fn apply(&self, site: &Site<'_>, tokens: &[usize]) -> Rows {
        self.whole_run(site)[0].select(Axis(0), tokens)
    }

    pub fn allowance(
        &self,
        tolerance: Tolerance,
        site: &Site<'_>,
        tokens: &[usize],
    ) -> Array1<f64> {
        let [output, of_values, of_state] =
            self.whole_run(site).each_ref().map(|all| all.select(Axis(0), tokens));
        let through_gate = site.input(4, tokens).mapv_into(|gate| gate.min(0.0)) * &output;
        lengths(&(of_values * tolerance.unit + of_state * F32_UNIT))
            + tolerance.roundings(4.0, &output)
            + tolerance.roundings(1.0, &through_gate)
    }

    /// Every output; how far it moves for each unit of rounding in the values; and the same for the
    /// arithmetic on the state, which every engine keeps in f32.
    fn whole_run(&self, site: &Site<'_>) -> &[Rows; 3] {
        self.run.get_or_init(|| {
            let tokens: Vec<_> = (0..site.values.sequence().len()).collect();
            let inputs = [0, 1, 2, 3, 4].map(|index| site.input(index, &tokens));
            let channels: Vec<_> = (0..self.skip.len())
                .into_par_iter()
                .map(|channel| self.run_channel(channel, &inputs))
                .collect();
            [0, 1, 2].map(|kind| {
                Rows::from_shape_fn(inputs[0].dim(), |(token, channel)| {
                    channels[channel][token][kind]
                })
            })
        })
    }

    /// An error in the state decays with it. The same rounding may recur at every token, so errors
    /// are added up along the sequence, not as a random walk.
    fn run_channel(&self, channel: usize, [input, steps, b, c, gate]: &[Rows; 5]) -> Vec<[f64; 3]> {
        let ((b, c), rates) =
            (if self.swaps_b_and_c { (c, b) } else { (b, c) }, self.rates.row(channel));
        // A is the exponential of what a checkpoint stores.
        let rate_errors = rates.mapv(|rate| 1.0 + rate.abs().max(1e-30).ln().abs());
        let mut states = vec![[0.0; 3]; rates.len()];
        let run_token = |token: usize| {
            if self.restarts.binary_search(&token).is_ok() {
                states.fill([0.0; 3]);
            }
            let [value, raw, gate] = [input, steps, gate].map(|rows| rows[(token, channel)]);
            let step = if self.softplus { softplus(raw) } else { raw };
            let (step_error, skipped) = (2.0 - raw.min(0.0), self.skip[channel] * value);
            let (mut sum, mut of_values, mut of_state, mut terms) =
                (skipped, 0.0, 0.0, skipped * skipped);
            for (index, [state, value_error, state_error]) in states.iter_mut().enumerate() {
                let (exponent, written) = (step * rates[index], step * value * b[(token, index)]);
                let (kept, c) = (exponent.exp(), c[(token, index)]);
                *value_error = kept
                    * (*value_error
                        + (*state * exponent).abs() * (step_error + rate_errors[index]))
                    + written.abs() * (step_error + 1.0);
                *state_error = kept * (*state_error + 3.0 * state.abs());
                *state = kept * *state + written;
                sum += c * *state;
                of_values += (c * *value_error).powi(2);
                of_state += (c * *state_error).powi(2);
                terms += (c * *state).powi(2);
            }
            let (opening, terms) =
                (self.gate.map_or(1.0, |activation| activation.apply(gate)), terms.sqrt());
            [
                sum,
                of_values.sqrt() + 2.5 * terms,
                of_state.sqrt() + terms * summation(rates.len(), 1.0),
            ]
            .map(|it| it * opening)
        };
        (0..input.nrows()).map(run_token).collect()
    }
}
