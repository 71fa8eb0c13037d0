//! Replaces the parts of each quantized matrix by one tensor, named as the unquantized one would be.

use std::path::Path;
use std::sync::Arc;

use tokscope_base::Result;

use super::method::Method;
use super::parts::wrong;
use super::{Scaled, floats, integers};
use crate::format::stored::{StoredTensor, StoredTensors};

/// How the names of a matrix's other tensors end.
const PARTS: [&str; 8] = [
    ".weight_scale",
    "_scale_inv",
    ".weight_zero_point",
    ".weight_shape",
    ".weight_g_idx",
    ".scales",
    ".qzeros",
    ".g_idx",
];

/// The same for what quantizes activations, keys and values.
const FOR_ACTIVATIONS: [&str; 13] = [
    "activation_scale",
    "input_scale",
    ".input_scale_ub",
    ".input_zero_point",
    ".output_scale",
    ".output_zero_point",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".prob_scale",
    ".k_zero_point",
    ".v_zero_point",
];

pub(super) fn is_part(name: &str) -> bool {
    PARTS.iter().chain(&FOR_ACTIVATIONS).any(|end| name.ends_with(end))
}

/// `method` is what the `config.json` in `folder` says, if anything.
pub(crate) fn assemble(
    mut tensors: StoredTensors,
    method: Option<&Method>,
    folder: &Path,
) -> Result<StoredTensors> {
    let method = match method {
        None if tensors.iter().any(|it| it.name.ends_with(".qweight")) => {
            Method::of_older_files(folder)?
        }
        _ => method.cloned(),
    };
    let method = method.unwrap_or_default();
    let names: Vec<_> = tensors.iter().map(|tensor| tensor.name.clone()).collect();
    let mut matrices = Vec::new();
    for name in &names {
        matrices.extend(take_matrix(name, &mut tensors, &method)?);
    }
    let mut has_activation_scheme = method.has_activation_scheme;
    // Without a quantized matrix, such a name may be one of the family's own.
    if !matrices.is_empty() {
        for name in names.iter().filter(|it| FOR_ACTIVATIONS.iter().any(|end| it.ends_with(end))) {
            has_activation_scheme |= tensors.remove(name).is_some();
        }
    }
    if let Some(stray) = tensors.iter().find(|it| PARTS.iter().any(|end| it.name.ends_with(end))) {
        let problem = "is part of a quantized matrix, but there is none of a known type to use it";
        return Err(wrong(stray, problem));
    }
    for (stored, scaled) in matrices {
        let stand_in = scaled.choose_stand_in();
        let scaled = Scaled { stand_in, has_activation_scheme, ..scaled };
        scaled.release();
        let (dtype, data) = (Ok(scaled.dtype), Vec::new().into());
        tensors.insert(StoredTensor { dtype, data, scaled: Some(Arc::new(scaled)), ..stored })?;
    }
    Ok(tensors)
}

/// If `name` holds a matrix's codes, that matrix, with the name and the shape of its weights.
fn take_matrix(
    name: &str,
    tensors: &mut StoredTensors,
    method: &Method,
) -> Result<Option<(StoredTensor, Scaled)>> {
    let (module, last) = name.rsplit_once('.').unwrap_or_default();
    if matches!(last, "qweight" | "weight_packed") {
        let codes = tensors.remove(name).expect("codes are no other matrix's part");
        let scaled = match last {
            "qweight" => integers::read_qweight(module, &codes, tensors, method)?,
            _ => integers::read_packed(module, &codes, tensors, method)?,
        };
        // AutoGPTQ saved a bias of zeros for each layer that has none.
        tensors.make_optional_if_zero(&format!("{module}.bias"));
        let (name, shape) = (format!("{module}.weight"), vec![scaled.rows, scaled.columns]);
        return Ok(Some((StoredTensor { name, shape, ..codes }, scaled)));
    }
    let Some(dtype) = tensors.get(name).and_then(|it| floats::dtype_of(it, method)) else {
        return Ok(None);
    };
    let codes = tensors.remove(name).expect("it was just found");
    let (scaled, shape) = floats::read(&codes, dtype, tensors, method)?;
    Ok(Some((StoredTensor { shape, ..codes }, scaled)))
}
