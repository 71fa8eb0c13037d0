//! Finds NaN and infinity in a model's own weights.

use rayon::prelude::*;
use tokscope_engine::{Node, Tensor};

/// Such as "holds NaN in row 3, column 7".
pub fn in_tensor(tensor: &Tensor) -> Option<String> {
    let in_row = |values: &mut Vec<f32>, row| {
        tensor.read_row(row, values);
        let column = values.iter().position(|value| !value.is_finite())?;
        Some(match tensor.rows() {
            1 => format!("holds {} in channel {column}", values[column]),
            _ => format!("holds {} in row {row}, column {column}", values[column]),
        })
    };
    let rows = (0..tensor.rows()).into_par_iter();
    rows.map_init(|| vec![0.0; tensor.columns()], in_row).find_map_first(|found| found)
}

/// A failure's cause, if the weights or bias of one of these operations are not finite.
pub fn in_weights<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Option<String> {
    let mut tensors = nodes.into_iter().flat_map(Node::tensors);
    tensors.find_map(|tensor| {
        Some(format!(
            "the model's own weights are damaged: {} {}",
            tensor.name(),
            in_tensor(tensor)?
        ))
    })
}
