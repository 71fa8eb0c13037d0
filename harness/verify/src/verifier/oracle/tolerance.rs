//! What a producer's precision means for one operation. `docs/limits.md` derives the formulas.

use ndarray::{Array1, Axis};
use tokscope_trace::Precision;

use super::Rows;

/// The largest relative error of one rounding to f32.
pub const F32_UNIT: f64 = 1.0 / (1 << 24) as f64;

#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    /// The relative error of one rounding of a value.
    pub unit: f64,
    /// The absolute error of rounding a value too small for the format.
    pub underflow: f64,
    /// `unit` for the queries, keys, values and weights inside attention.
    pub attention_unit: f64,
    /// The relative error of one addition in attention's weighted sum.
    pub attention_sum_unit: f64,
    /// The relative error of one addition in a matmul.
    pub matmul_sum_unit: f64,
    /// The unit of a table that GELU is looked up in; 0 if it is computed.
    pub gelu_table_unit: f64,
}

impl Tolerance {
    pub fn f32() -> Self {
        Self::new(Precision::F32, Precision::F32)
    }

    /// `stored` is the type of the trace's tensors, which may be coarser than the arithmetic.
    pub fn new(computed: Precision, stored: Precision) -> Self {
        // Both sides round to f32, and library functions such as exp are good to a unit or two.
        let unit = computed.unit().max(stored.unit()) + 3.0 * F32_UNIT;
        let half = Precision::F16.unit();
        let in_attention = match computed {
            // Truncation errs by up to a whole step.
            Precision::Tf32 => 2.0 * half,
            Precision::F16Cache | Precision::Int16 | Precision::Int8 | Precision::LlamaCpp => half,
            _ => 0.0,
        };
        // Tensor cores round an f16 sum once for 16 terms, and a partial sum is no larger than the
        // mean of the two sizes that `summation` is multiplied by: √(n/16)/2 = 2√n/16.
        let matmul_sum_unit =
            if computed == Precision::F16Accumulate { half / 16.0 } else { F32_UNIT };
        Self {
            unit,
            underflow: if [computed.unit(), stored.unit()].contains(&half) {
                2f64.powi(-23)
            } else {
                1e-30
            },
            attention_unit: unit.max(in_attention),
            attention_sum_unit: if computed == Precision::LlamaCpp {
                half / 2.0
            } else {
                matmul_sum_unit
            },
            matmul_sum_unit,
            gelu_table_unit: if computed == Precision::LlamaCpp { half } else { 0.0 },
        }
    }

    /// How far each row moves when each of its values is rounded `count` times.
    ///
    /// Over many channels the errors add as a random walk. Where one channel outweighs the rest
    /// they may all point the same way.
    pub fn roundings(self, count: f64, rows: &Rows) -> Array1<f64> {
        let peaks =
            rows.map_axis(Axis(1), |row| row.fold(0.0, |peak: f64, value| peak.max(value.abs())));
        (lengths(rows) * count.sqrt() + peaks * (count - count.sqrt())) * self.unit
    }

    /// For terms that are each a weight times a row: each is rounded, and so is each partial sum.
    pub fn weighted_sum(self, terms: &[Rows], sum: &Rows) -> Array1<f64> {
        let of_terms = terms.iter().map(|term| self.roundings(3.0, term));
        of_terms.fold(self.roundings(terms.len() as f64, sum), |all, term| all + term)
    }
}

/// The relative error of adding `terms` numbers one after another, rounding each sum by `unit`.
pub fn summation(terms: usize, unit: f64) -> f64 {
    2.0 * (terms as f64).sqrt() * unit
}

pub fn lengths(rows: &Rows) -> Array1<f64> {
    rows.map_axis(Axis(1), |row| row.dot(&row).sqrt())
}
