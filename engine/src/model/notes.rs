//! Tells the user which weights are converted for the kernels, and what that changes.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::Model;
use crate::format::blocks::{DType, StandIn};
use crate::format::tensor::Tensor;

const MIB: f64 = (1 << 20) as f64;

impl Model {
    /// For an engine in exact mode or on the fast path.
    pub(crate) fn notes_on_weights(&self, exact: bool) -> Vec<String> {
        let matmuls = self.graph().nodes().iter().filter(|node| node.op.is_matmul());
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        for matrix in matmuls.flat_map(|node| &node.weights).filter(|_| !exact) {
            if matrix.stand_in().is_some() || matrix.scaled().is_some() {
                kinds.entry((matrix.dtype(), matrix.stand_in())).or_default().push(matrix);
            }
        }
        let kinds = kinds.into_iter();
        let mut notes = kinds.map(|((dtype, to), all)| describe(dtype, to, &all)).collect_vec();
        if self.tensors().filter_map(Tensor::scaled).any(|it| it.has_activation_scheme) {
            notes.push(
                "the checkpoint's own quantization of activations, keys and values is not \
                 applied; only its weights are used"
                    .into(),
            );
        }
        notes
    }
}

fn describe(dtype: DType, stand_in: Option<StandIn>, matrices: &[&Tensor]) -> String {
    let Some(StandIn { dtype: to, rounds_codes }) = stand_in else {
        return format!(
            "{dtype} weights in rows that are no multiple of 32 fit no kernel, and are decoded on \
             each use; for speed, quantize the model to F16"
        );
    };
    let change = match (rounds_codes, to) {
        (false, _) => "which keeps their codes, with scales in f16",
        (true, DType::Q8_0) => "which moves each by up to 0.4% of its block's largest",
        (true, _) => "which moves each by up to 1.3%",
    };
    let stored: usize = matrices.iter().map(|it| it.size_bytes()).sum();
    let converted: usize = matrices.iter().map(|it| it.multiplied_bytes()).sum();
    format!(
        "{dtype} has no kernel of its own, so {:.1} MiB of weights are converted once to {:.1} MiB \
         of {to}, {change}",
        stored as f64 / MIB,
        converted as f64 / MIB
    )
}
