//! What each [`Rule`] makes of a token's inputs: its decay, keys, values, queries and output.

use std::f32::consts::{PI, TAU};

use crate::graph::{Mamba3, Matrices, Rule};
use crate::kernels::isa::Isa;
use crate::kernels::rowwise::{sigmoid, softplus};

/// Added to the squared length of the delta rule's keys and queries, whatever the model's epsilon.
pub(crate) const LENGTH_EPSILON: f32 = 1e-6;

/// One node's linear attention, with its parameters. Those that its rule lacks are empty.
pub(crate) struct Recurrence {
    pub(super) sizes: Matrices,
    rule: Rule,
    step_bias: Vec<f32>,
    /// A and D.
    rates: Vec<f32>,
    skip: Vec<f32>,
    /// This and the next are for the queries, and for the keys.
    biases: [Vec<f32>; 2],
    /// The weights with which an RMS norm gives the delta rule's lengths.
    lengths: [Vec<f32>; 2],
    mimo_x: Vec<f32>,
    mimo_z: Vec<f32>,
    mimo_o: Vec<f32>,
    norm: Vec<f32>,
}

/// One head of one row of the batch.
#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub inputs: &'a [&'a [f32]],
    pub row: usize,
    pub head: usize,
}

impl<'a> Token<'a> {
    /// The `index`th of an input's `count` parts of `len` values.
    fn part(self, input: usize, index: usize, count: usize, len: usize) -> &'a [f32] {
        &self.inputs[input][(self.row * count + index) * len..][..len]
    }
}

pub(super) struct Step {
    /// Multiplies all that the head remembers.
    pub decay: f32,
    /// Multiplies what the token writes.
    pub weight: f32,
    /// Added before the decay to the weight of what the token before wrote.
    pub carried: f32,
}

impl Recurrence {
    pub fn new(sizes: Matrices, rule: Rule, parameter: impl Fn(&str) -> Option<Vec<f32>>) -> Self {
        let named = |name| parameter(name).unwrap_or_default();
        let dim = sizes.key_dim as f32;
        Self {
            sizes,
            rule,
            step_bias: named("dt_bias"),
            rates: named("a"),
            skip: named("d"),
            biases: [named("c_bias"), named("b_bias")],
            lengths: [dim, dim.sqrt()].map(|divisor| vec![divisor.recip(); sizes.key_dim]),
            mimo_x: named("mimo_x"),
            mimo_z: named("mimo_z"),
            mimo_o: named("mimo_o"),
            norm: named("norm"),
        }
    }

    /// Whether what the matrix holds for a key is taken off its value.
    pub(super) fn corrects(&self) -> bool {
        self.rule == Rule::GatedDelta
    }

    fn of_head(&self, token: Token<'_>, input: usize) -> f32 {
        token.inputs[input][token.row * self.sizes.heads + token.head]
    }

    fn time_step(&self, token: Token<'_>, input: usize) -> f32 {
        softplus(self.of_head(token, input) + self.step_bias[token.head])
    }

    pub(super) fn step(&self, token: Token<'_>) -> Step {
        let plain = |dt: f32, weight| Step {
            decay: (dt * self.rates[token.head]).exp(),
            weight,
            carried: 0.0,
        };
        match self.rule {
            Rule::GatedDelta => plain(self.time_step(token, 4), sigmoid(self.of_head(token, 3))),
            Rule::Mamba2 { step_limits: [least, most] } => {
                let dt = self.time_step(token, 1).clamp(least, most);
                plain(dt, dt)
            }
            Rule::Mamba3(Mamba3 { decay_floor, .. }) => {
                let (dt, a) = (self.time_step(token, 4), self.of_head(token, 5));
                let rate = if a >= 0.0 { 1.0 + a } else { (1.0 - a).recip() };
                let trapezoid = self.of_head(token, 6);
                Step {
                    decay: (-dt * rate.clamp(decay_floor, f32::INFINITY)).exp(),
                    weight: dt * sigmoid(trapezoid),
                    carried: dt * sigmoid(-trapezoid),
                }
            }
        }
    }

    /// Mamba-2's one row of x, B and C.
    fn joined<'a>(&self, token: Token<'a>) -> &'a [f32] {
        let Matrices { heads, key_heads, key_dim, value_dim, .. } = self.sizes;
        token.part(0, 0, 1, heads * value_dim + 2 * key_heads * key_dim)
    }

    /// Fills `out` with the token's queries and its keys, and moves the `angles` on.
    pub(super) fn queries_and_keys(
        &self,
        isa: &dyn Isa,
        token: Token<'_>,
        angles: &mut [f32],
        mut out: [&mut [f32]; 2],
    ) {
        let Matrices { heads, key_heads, key_dim, value_dim, rank, .. } = self.sizes;
        let key_head = token.head / (heads / key_heads);
        for (side, out) in out.iter_mut().enumerate() {
            match self.rule {
                Rule::GatedDelta => {
                    let raw = token.part(side, key_head, key_heads, key_dim);
                    let epsilon = LENGTH_EPSILON / key_dim as f32;
                    isa.rowwise().rms_norm(raw, &self.lengths[side], epsilon, out);
                }
                Rule::Mamba2 { .. } => {
                    let start = heads * value_dim + ((1 - side) * key_heads + key_head) * key_dim;
                    out.copy_from_slice(&self.joined(token)[start..][..key_dim]);
                }
                Rule::Mamba3(Mamba3 { groups, .. }) => {
                    out.copy_from_slice(
                        &self.biases[side][token.head * rank * key_dim..][..out.len()],
                    );
                    for (index, out) in out.chunks_exact_mut(key_dim).enumerate() {
                        let part = index * groups + token.head / (heads / groups);
                        let raw = token.part(3 - side, part, rank * groups, key_dim);
                        isa.rowwise().add_scaled(out, raw, 1.0);
                    }
                }
            }
        }
        if let Rule::Mamba3(Mamba3 { is_mimo, .. }) = self.rule {
            self.turn(token, is_mimo, angles, out);
        }
    }

    /// Turning keys and queries forward by all angles so far equals turning the matrix back.
    fn turn(
        &self,
        token: Token<'_>,
        pairs_halves: bool,
        angles: &mut [f32],
        mut rows: [&mut [f32]; 2],
    ) {
        let (dt, dim) = (self.time_step(token, 4), self.sizes.key_dim);
        let speeds = token.part(7, 0, 1, self.sizes.angles);
        for (pair, (angle, speed)) in angles.iter_mut().zip(speeds).enumerate() {
            *angle += dt * PI * speed.tanh();
            *angle -= TAU * (*angle / TAU).round();
            let (sin, cos) = angle.sin_cos();
            let (x, y) =
                if pairs_halves { (pair, pair + dim / 2) } else { (2 * pair, 2 * pair + 1) };
            for row in rows.iter_mut().flat_map(|rows| rows.chunks_exact_mut(dim)) {
                (row[x], row[y]) = (row[x] * cos - row[y] * sin, row[y] * cos + row[x] * sin);
            }
        }
    }

    pub(super) fn values(&self, isa: &dyn Isa, token: Token<'_>, out: &mut [f32]) {
        let Matrices { heads, value_dim, .. } = self.sizes;
        let value = match self.rule {
            Rule::GatedDelta => token.part(2, token.head, heads, value_dim),
            Rule::Mamba2 { .. } => &self.joined(token)[token.head * value_dim..][..value_dim],
            Rule::Mamba3(_) => token.part(0, token.head, heads, value_dim),
        };
        out.chunks_exact_mut(value_dim).for_each(|out| out.copy_from_slice(value));
        if !self.mimo_x.is_empty() {
            let first = token.head * out.len();
            isa.rowwise().multiply(out, &self.mimo_x[first..]);
        }
    }

    /// Makes a head's output from the `answers` to its queries. `spare` is twice as long as `out`.
    pub(super) fn finish(
        &self,
        isa: &dyn Isa,
        token: Token<'_>,
        values: &[f32],
        [answers, spare]: [&mut [f32]; 2],
        out: &mut [f32],
    ) {
        let (isa, dim) = (isa.rowwise(), self.sizes.value_dim);
        if let Some(&skip) = self.skip.get(token.head) {
            isa.add_scaled(answers, values, skip);
        }
        let Rule::Mamba3(Mamba3 { is_mimo, norm_epsilon, .. }) = self.rule else {
            return out.copy_from_slice(answers);
        };
        let gate = token.part(1, token.head, self.sizes.heads, dim);
        let (spare, gated) = spare.split_at_mut(dim);
        out.fill(0.0);
        let places = (token.head * answers.len()..).step_by(dim);
        for (place, answer) in places.zip(answers.chunks_exact_mut(dim)) {
            if let Some(epsilon) = norm_epsilon {
                isa.rms_norm(answer, &self.norm[token.head * dim..][..dim], epsilon, spare);
                answer.copy_from_slice(spare);
            }
            if !is_mimo {
                return isa.swiglu(gate, answer, out);
            }
            spare.copy_from_slice(gate);
            isa.multiply(spare, &self.mimo_z[place..]);
            isa.swiglu(spare, answer, gated);
            isa.add_products(out, gated, &self.mimo_o[place..]);
        }
    }
}
