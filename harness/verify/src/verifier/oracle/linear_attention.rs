//! The gated delta rule and the scans of Mamba-2 and Mamba-3, one token at a time.

use std::collections::VecDeque;
use std::f64::consts::PI;
use std::sync::{Arc, OnceLock};

use ndarray::{Array1, ArrayView1, Axis, s};
use rayon::prelude::*;
use tokscope_engine::Node;
use tokscope_engine::internal::{Mamba3, Matrices, Rule};

use super::pointwise::{Activation, sigmoid, softplus};
use super::rounding::Rounding;
use super::tolerance::{F32_UNIT, Tolerance, lengths, summation};
use super::{Rows, Site, parameter};

/// Other engines take a decay as a difference of sums of logarithms, over up to this many tokens.
const LONGEST_CHUNK: usize = 256;

/// What a hypothesis does otherwise.
#[derive(Clone, Copy, PartialEq)]
pub enum Mistake {
    TiledKeyHeads,
    KeysAndQueriesSwapped,
    NoStepBias,
    NoSoftplus,
    LogOfRate,
    RateMadeTwice,
    NoDecay,
    DecayAfterWrite,
    ReadBeforeWrite,
    NoSkip,
    NoQueryScale,
    NoLengthNorm,
    NoLengthNormOf(Side),
    RmsForLength,
    LengthEpsilon(f64),
    RawBeta,
    NoCorrection,
    CorrectionBeforeDecay,
    NoStepLimits,
    NoStepInWrite,
    Euler,
    TrapezoidSwapped,
    SoftplusRate,
    NoKeyBias,
    NoBiasOf(Side),
    UndecayedCarry,
    NoRotation,
    RotationReversed,
    AnglesNotSummed,
    OtherPairs,
    NoGate,
    StateIn(Rounding),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Queries,
    Keys,
}

#[derive(Clone)]
pub struct LinearAttention<'a> {
    node: &'a Node,
    pub sizes: Matrices,
    pub rule: Rule,
    pub mistake: Option<Mistake>,
    /// The state is zero before each of these tokens.
    pub restarts: Vec<usize>,
    /// A token needs all before it, so the sequence is run once.
    run: Arc<OnceLock<[Rows; 3]>>,
}

/// What one token gives one head. Each matrix has a row for each rank.
struct Step {
    log_decay: f64,
    weight: f64,
    /// The further weight of what the token before wrote.
    carried: f64,
    /// The roundings that the decay and the weight are off by.
    roundings: f64,
    /// The most that a pair of channels has turned with this token.
    turn: f64,
    queries: Rows,
    keys: Rows,
    values: Rows,
}

/// One head's inputs and parameters.
struct Head<'a> {
    of: &'a LinearAttention<'a>,
    inputs: &'a [Rows],
    index: usize,
    step_bias: f64,
    rate: f64,
    skip: f64,
    /// Mamba-3's, each with a row for each rank. Those that it lacks are neutral.
    biases: [Rows; 2],
    mimo: [Rows; 3],
    norm: Array1<f64>,
}

impl<'a> LinearAttention<'a> {
    pub fn new(node: &'a Node, sizes: Matrices, rule: Rule) -> Self {
        Self { node, sizes, rule, mistake: None, restarts: Vec::new(), run: Arc::default() }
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
        lengths(&(of_values * tolerance.unit + of_state * F32_UNIT))
            + tolerance.roundings(4.0, &output)
    }

    /// Every output; how far each head's moves for each unit of rounding in the values; and the same
    /// for the arithmetic on the state, which every engine keeps in f32.
    fn whole_run(&self, site: &Site<'_>) -> &[Rows; 3] {
        self.run.get_or_init(|| {
            let tokens: Vec<_> = (0..site.values.sequence().len()).collect();
            let inputs: Vec<_> = (0..site.inputs.len()).map(|it| site.input(it, &tokens)).collect();
            let heads: Vec<_> = (0..self.sizes.heads)
                .into_par_iter()
                .map(|head| self.head(&inputs, head).run())
                .collect();
            [0, 1, 2].map(|kind| {
                let parts: Vec<_> = heads.iter().map(|head| head[kind].view()).collect();
                ndarray::concatenate(Axis(1), &parts).expect("all have every token")
            })
        })
    }

    fn head<'b>(&'b self, inputs: &'b [Rows], index: usize) -> Head<'b> {
        let Matrices { key_dim, value_dim, rank, .. } = self.sizes;
        let own = |name, rows: usize, len: usize, neutral| {
            let all = parameter(self.node, name);
            Rows::from_shape_fn((rows, len), |(row, at)| {
                all.as_ref().map_or(neutral, |all| all[(index * rows + row) * len + at])
            })
        };
        let [step_bias, rate, skip] =
            ["dt_bias", "a", "d"].map(|name| own(name, 1, 1, 0.0)[(0, 0)]);
        Head {
            of: self,
            inputs,
            index,
            step_bias,
            rate,
            skip,
            biases: ["c_bias", "b_bias"].map(|name| own(name, rank, key_dim, 0.0)),
            mimo: ["mimo_x", "mimo_z", "mimo_o"].map(|name| own(name, rank, value_dim, 1.0)),
            norm: own("norm", 1, value_dim, 1.0).remove_axis(Axis(0)),
        }
    }
}

impl Head<'_> {
    fn errs(&self, mistake: Mistake) -> bool {
        self.of.mistake == Some(mistake)
    }

    /// An error in what was written reaches the output as far as its key meets the query. So beside
    /// the matrix this keeps `spread`, the sum of each key times itself and its value's squared
    /// size. That fades only by the root of the squared decay, since a decay's error grows with
    /// its logarithm.
    fn run(&self) -> [Rows; 3] {
        let Matrices { key_dim, value_dim, angles, .. } = self.of.sizes;
        let len = self.inputs[0].nrows();
        let mut results = [value_dim, 1, 1].map(|width| Rows::zeros((len, width)));
        let (mut matrix, mut spread) =
            (Rows::zeros((key_dim, value_dim)), Rows::zeros((key_dim, key_dim)));
        let (mut angles, mut last) = (vec![0.0; angles], None::<Step>);
        // The tokens that the state effectively remembers, and how far it has turned over them.
        let (mut age, mut turned) = (0.0, 0.0);
        let mut log_decays = VecDeque::new();
        for token in 0..len {
            if self.of.restarts.binary_search(&token).is_ok() {
                matrix.fill(0.0);
                angles.fill(0.0);
                last = None;
            }
            let step = self.step(token, &mut angles);
            let decay = if self.errs(Mistake::NoDecay) { 1.0 } else { step.log_decay.exp() };
            if let Some(last) = last.as_ref().filter(|_| step.carried != 0.0) {
                let undone = if self.errs(Mistake::UndecayedCarry) { decay } else { 1.0 };
                add_outer(&mut matrix, &last.keys, &(&last.values * (step.carried / undone)));
                add_spread(
                    &mut spread,
                    &last.keys,
                    lengths(&last.values) * step.carried * step.roundings,
                );
            }
            spread *= decay.min(1.0);
            let of_history = sizes_read(&spread, &step.queries);
            let (answers, written) = self.advance(&mut matrix, &step, decay);
            add_spread(&mut spread, &step.keys, written * step.roundings);
            if let Some(Mistake::StateIn(rounding)) = self.of.mistake {
                matrix.mapv_inplace(|it| rounding.value(it));
            }

            (age, turned) = (decay.min(1.0) * age + 1.0, decay.min(1.0) * (turned + step.turn));
            log_decays.push_back(step.log_decay.abs());
            log_decays.drain(..log_decays.len().saturating_sub(LONGEST_CHUNK));
            let skipped = &step.values * if self.errs(Mistake::NoSkip) { 0.0 } else { self.skip };
            let sizes =
                sizes_read(&spread, &step.queries) + (lengths(&answers) + lengths(&skipped)) * 2.0;
            let of_values = &sizes + &of_history * turned;
            let of_state = sizes * summation(key_dim, 1.0) / 2.0
                + of_history * (age + log_decays.iter().sum::<f64>());

            let (output, gains) = self.finish(token, answers + skipped);
            results[0].row_mut(token).assign(&output);
            results[1][(token, 0)] = gains.dot(&of_values);
            results[2][(token, 0)] = gains.dot(&of_state);
            last = Some(step);
        }
        results
    }

    /// Returns the answers to the queries, and the size of what each key was written with.
    fn advance(&self, matrix: &mut Rows, step: &Step, decay: f64) -> (Rows, Array1<f64>) {
        let (before, after) =
            if self.errs(Mistake::DecayAfterWrite) { (1.0, decay) } else { (decay, 1.0) };
        let mut held = Rows::zeros(step.values.dim());
        if self.of.rule == Rule::GatedDelta && !self.errs(Mistake::NoCorrection) {
            held = step.keys.dot(matrix)
                * if self.errs(Mistake::CorrectionBeforeDecay) { 1.0 } else { before };
        }
        *matrix *= before;
        let early = self.errs(Mistake::ReadBeforeWrite).then(|| step.queries.dot(matrix));
        add_outer(matrix, &step.keys, &((&step.values - &held) * step.weight));
        *matrix *= after;
        let written = (lengths(&step.values) + lengths(&held)) * step.weight.abs();
        (early.unwrap_or_else(|| step.queries.dot(matrix)), written)
    }

    fn scalar(&self, input: usize, token: usize) -> f64 {
        self.inputs[input][(token, self.index)]
    }

    fn part(&self, input: usize, token: usize, start: usize, len: usize) -> ArrayView1<'_, f64> {
        self.inputs[input].slice(s![token, start..start + len])
    }

    /// Which of so many groups' keys and queries are this head's.
    fn group(&self, groups: usize) -> usize {
        match self.errs(Mistake::TiledKeyHeads) {
            true => self.index % groups,
            false => self.index / (self.of.sizes.heads / groups),
        }
    }

    fn step(&self, token: usize, angles: &mut [f64]) -> Step {
        let Matrices { heads, key_heads, key_dim, value_dim, .. } = self.of.sizes;
        let input = if matches!(self.of.rule, Rule::Mamba2 { .. }) { 1 } else { 4 };
        let raw = self.scalar(input, token)
            + if self.errs(Mistake::NoStepBias) { 0.0 } else { self.step_bias };
        let dt = if self.errs(Mistake::NoSoftplus) { raw } else { softplus(raw) };
        let rate = match self.of.mistake {
            Some(Mistake::LogOfRate) => (-self.rate).ln(),
            Some(Mistake::RateMadeTwice) => -self.rate.exp(),
            _ => self.rate,
        };
        let row =
            |input, start, len| self.part(input, token, start, len).to_owned().insert_axis(Axis(0));
        let key_start = self.group(key_heads) * key_dim;
        let mut step = match self.of.rule {
            Rule::GatedDelta => {
                let [queries, keys] = [Side::Queries, Side::Keys]
                    .map(|side| self.of_length_one(side, row(side as usize, key_start, key_dim)));
                let (beta, scale) = (self.scalar(3, token), (key_dim as f64).sqrt().recip());
                Step {
                    log_decay: dt * rate,
                    weight: if self.errs(Mistake::RawBeta) { beta } else { sigmoid(beta) },
                    carried: 0.0,
                    roundings: 3.0 - beta.min(0.0),
                    turn: 0.0,
                    queries: queries * if self.errs(Mistake::NoQueryScale) { 1.0 } else { scale },
                    keys,
                    values: row(2, self.index * value_dim, value_dim),
                }
            }
            Rule::Mamba2 { step_limits: [least, most] } => {
                let dt = if self.errs(Mistake::NoStepLimits) || self.errs(Mistake::NoSoftplus) {
                    dt
                } else {
                    dt.clamp(least.into(), most.into())
                };
                let b = heads * value_dim + key_start;
                Step {
                    log_decay: dt * rate,
                    weight: if self.errs(Mistake::NoStepInWrite) { 1.0 } else { dt },
                    carried: 0.0,
                    roundings: 3.0,
                    turn: 0.0,
                    queries: row(0, b + key_heads * key_dim, key_dim),
                    keys: row(0, b, key_dim),
                    values: row(0, self.index * value_dim, value_dim),
                }
            }
            Rule::Mamba3(settings) => self.mamba3_step(settings, token, dt, angles),
        };
        // Below zero, an absolute error in the time step is a relative one in its softplus.
        step.roundings -= raw.min(0.0);
        if self.errs(Mistake::KeysAndQueriesSwapped) {
            std::mem::swap(&mut step.keys, &mut step.queries);
        }
        step
    }

    fn of_length_one(&self, side: Side, row: Rows) -> Rows {
        let squares = row.pow2().sum();
        match self.of.mistake {
            Some(Mistake::NoLengthNorm) => row,
            Some(Mistake::NoLengthNormOf(of)) if of == side => row,
            Some(Mistake::RmsForLength) => &row / (squares / row.len() as f64 + 1e-6).sqrt(),
            Some(Mistake::LengthEpsilon(epsilon)) => row / (squares + epsilon).sqrt(),
            _ => row / (squares + 1e-6).sqrt(),
        }
    }

    fn mamba3_step(&self, settings: Mamba3, token: usize, dt: f64, angles: &mut [f64]) -> Step {
        let Matrices { key_dim, value_dim, rank, .. } = self.of.sizes;
        let mut turn: f64 = 0.0;
        for (angle, speed) in angles.iter_mut().zip(self.inputs[7].row(token)) {
            let own = dt * PI * speed.tanh();
            turn = turn.max(own.abs());
            *angle = match self.of.mistake {
                Some(Mistake::NoRotation) => 0.0,
                Some(Mistake::RotationReversed) => *angle - own,
                Some(Mistake::AnglesNotSummed) => own,
                _ => *angle + own,
            };
        }
        let [queries, keys] = [(3, Side::Queries), (2, Side::Keys)].map(|(input, side)| {
            let start =
                |row: usize| (row * settings.groups + self.group(settings.groups)) * key_dim;
            let mut rows = Rows::from_shape_fn((rank, key_dim), |(row, at)| {
                self.inputs[input][(token, start(row) + at)]
            });
            if !self.errs(Mistake::NoKeyBias) && !self.errs(Mistake::NoBiasOf(side)) {
                rows += &self.biases[side as usize];
            }
            for (pair, angle) in angles.iter().enumerate() {
                let (sin, cos) = angle.sin_cos();
                let (x, y) = match settings.is_mimo != self.errs(Mistake::OtherPairs) {
                    true => (pair, pair + key_dim / 2),
                    false => (2 * pair, 2 * pair + 1),
                };
                for mut row in rows.rows_mut() {
                    (row[x], row[y]) = (row[x] * cos - row[y] * sin, row[y] * cos + row[x] * sin);
                }
            }
            rows
        });
        let (a, trapezoid) = (self.scalar(5, token), self.scalar(6, token));
        let rate = match self.errs(Mistake::SoftplusRate) {
            true => softplus(a),
            false if a >= 0.0 => 1.0 + a,
            false => (1.0 - a).recip(),
        };
        let share = match self.of.mistake {
            Some(Mistake::Euler) => 1.0,
            Some(Mistake::TrapezoidSwapped) => sigmoid(-trapezoid),
            _ => sigmoid(trapezoid),
        };
        Step {
            log_decay: -dt * rate.max(settings.decay_floor.into()),
            weight: dt * share,
            carried: dt * (1.0 - share),
            roundings: 4.0 + trapezoid.abs(),
            turn,
            queries,
            keys,
            values: &self.mimo[0] * &self.part(0, token, self.index * value_dim, value_dim),
        }
    }

    /// The head's output, and by how much an error in each rank's answer grows on the way there.
    fn finish(&self, token: usize, answers: Rows) -> (Array1<f64>, Array1<f64>) {
        let Rule::Mamba3(settings) = self.of.rule else {
            return (answers.remove_axis(Axis(0)), Array1::ones(1));
        };
        let dim = self.of.sizes.value_dim;
        let gates = &self.mimo[1] * &self.part(1, token, self.index * dim, dim);
        let opening =
            |gate| if self.errs(Mistake::NoGate) { 1.0 } else { Activation::Silu.apply(gate) };
        let mut gains = gates.mapv(opening) * &self.mimo[2] * &self.norm;
        if let Some(epsilon) = settings.norm_epsilon {
            gains /= &(lengths(&answers).pow2() / dim as f64 + f64::from(epsilon))
                .sqrt()
                .insert_axis(Axis(1));
        }
        let through_gate = &gains * &gates.mapv(|gate| 1.0 - gate.min(0.0) / 4.0);
        ((answers * gains).sum_axis(Axis(0)), lengths(&through_gate) / (dim as f64).sqrt())
    }
}

fn add_outer(matrix: &mut Rows, left: &Rows, right: &Rows) {
    for (left, right) in left.rows().into_iter().zip(right.rows()) {
        matrix
            .rows_mut()
            .into_iter()
            .zip(left)
            .for_each(|(mut row, &by)| row.scaled_add(by, &right));
    }
}

fn add_spread(spread: &mut Rows, keys: &Rows, sizes: Array1<f64>) {
    let scaled = keys * &sizes.insert_axis(Axis(1));
    add_outer(spread, &scaled, &scaled);
}

/// For errors in a key's weight, and for those in its channels one by one.
fn sizes_read(spread: &Rows, queries: &Rows) -> Array1<f64> {
    queries.map_axis(Axis(1), |query| {
        (query.dot(&spread.dot(&query)).abs() + query.pow2().dot(&spread.diag())).sqrt()
    })
}
