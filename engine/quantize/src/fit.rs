//! Quantizes a matrix, and keeps each row about as near to the original as rounding alone may leave
//! it. That bounds the harm on unlike text, and `verify --base` needs no allowance for these files.

use ndarray::{Array2, ArrayView1, ArrayViewMut1, Axis, aview1};
use rayon::prelude::*;
use tokscope_base::{Error, Result};
use tokscope_engine::{DType, Tensor};

use crate::correction::Correction;
use crate::gptq::{self, Rounded};
use crate::hessian::{GROUP, Hessian};

/// Rows that one task rounds.
const TASK_ROWS: usize = 96;
/// A row that strays is rounded again with the next of these shares of correction and compensation.
const STRENGTHS: [f32; 4] = [1.0, 0.5, 0.25, 0.0];
/// In units of [`usual_error`]: how far a row may end up, how long its correction may be, and how
/// much of that may only scale the row.
const FURTHEST: f32 = 2.0;
const LONGEST_CORRECTION: f32 = 1.0;
const LONGEST_SCALING: f32 = 0.1;

/// What is known of a matrix's inputs.
#[derive(Clone, Copy)]
pub struct Fit<'a> {
    pub hessian: &'a Hessian,
    pub correction: Option<&'a Correction>,
}

impl<'a> Fit<'a> {
    pub fn uncorrected(hessian: &'a Hessian) -> Self {
        Self { hessian, correction: None }
    }

    /// The matrix in a quantized type.
    pub fn matrix(self, matrix: &Tensor, dtype: DType) -> Result<Tensor> {
        let row_bytes = matrix.columns() / dtype.block_len() * dtype.block_bytes();
        let mut bytes = vec![0; matrix.rows() * row_bytes];
        let rows: Vec<_> = (0..matrix.rows()).collect();
        let tasks = rows.par_chunks(TASK_ROWS).zip(bytes.par_chunks_mut(TASK_ROWS * row_bytes));
        tasks.try_for_each(|(rows, out)| {
            let rounded = self.rows(matrix, rows, dtype)?;
            out.chunks_mut(row_bytes)
                .zip(rounded)
                .for_each(|(out, it)| out.copy_from_slice(&it.bytes));
            Ok::<_, Error>(())
        })?;
        matrix.release();
        Ok(matrix.with_rows(dtype, bytes))
    }

    /// Some of its rows, on this thread.
    pub fn rows(self, matrix: &Tensor, rows: &[usize], dtype: DType) -> Result<Vec<Rounded>> {
        let weights = read(matrix, rows)?;
        let mut changes = Array2::zeros(weights.raw_dim());
        if let Some(correction) = self.correction {
            changes = correction.of_rows(rows, weights.view());
            for (change, row) in changes.outer_iter_mut().zip(weights.outer_iter()) {
                shorten(change, row, usual_error(row, dtype, GROUP));
            }
        }
        let mut results: Vec<_> = rows.iter().map(|_| None).collect();
        let mut left: Vec<_> = (0..rows.len()).collect();
        let mut stored = vec![0.0; matrix.columns()];
        for strength in STRENGTHS {
            let targets =
                weights.select(Axis(0), &left) + strength * changes.select(Axis(0), &left);
            let rounded =
                gptq::round(targets.as_standard_layout().view(), dtype, self.hessian, strength);
            for (&index, rounded) in left.iter().zip(rounded) {
                let row = weights.row(index);
                dtype.decode(&rounded.bytes, &mut stored);
                let error = length((&row - &aview1(&stored)).view());
                if strength == 0.0 || error <= FURTHEST * usual_error(row, dtype, dtype.block_len())
                {
                    results[index] = Some(rounded);
                }
            }
            left.retain(|&index| results[index].is_none());
            if left.is_empty() {
                break;
            }
        }
        Ok(results.into_iter().flatten().collect())
    }
}

fn read(matrix: &Tensor, rows: &[usize]) -> Result<Array2<f32>> {
    let mut weights = Array2::zeros((rows.len(), matrix.columns()));
    for (&row, out) in rows.iter().zip(weights.rows_mut()) {
        let out = out.into_slice().expect("rows are contiguous");
        matrix.read_row(row, out);
        // A block's scale is an f16.
        if !out.iter().all(|weight| weight.abs() <= half::f16::MAX.to_f32_const()) {
            return Err(Error::Argument(format!(
                "row {row} of tensor {:?} holds NaN, infinity or a weight above 65504; the \
                 checkpoint is damaged",
                matrix.name()
            )));
        }
    }
    Ok(weights)
}

fn length(vector: ArrayView1<f32>) -> f32 {
    vector.dot(&vector).sqrt()
}

/// How far a row moves if each `block_len` weights are rounded to even steps that span them.
fn usual_error(row: ArrayView1<f32>, dtype: DType, block_len: usize) -> f32 {
    let steps = (1 << (dtype.bits() - 1)) as f32;
    let peak = |block: ArrayView1<f32>| block.fold(0.0f32, |peak, it| peak.max(it.abs()));
    let squares =
        row.exact_chunks(block_len).into_iter().map(|block| (peak(block) / steps).powi(2));
    (squares.sum::<f32>() * block_len as f32 / 12.0).sqrt()
}

fn shorten(mut change: ArrayViewMut1<f32>, row: ArrayView1<f32>, usual_error: f32) {
    let full = length(change.view());
    if !(full.is_normal() && usual_error.is_normal()) {
        return change.fill(0.0);
    }
    change *= (LONGEST_CORRECTION * usual_error / full).min(1.0);
    let along = change.dot(&row) / length(row);
    let most = LONGEST_SCALING * usual_error;
    change.scaled_add((along.clamp(-most, most) - along) / length(row), &row);
}
