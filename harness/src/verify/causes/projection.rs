//! Hypotheses about a matrix product.

use ndarray::Axis;
use tokscope_engine::{DType, Hook, Point};

use super::{Evidence, Hypothesis, layouts};
use crate::verify::oracle::Operation;
use crate::verify::oracle::projection::{Misreading, Projection};
use crate::verify::oracle::rounding::Rounding;

pub(super) fn hypotheses<'a>(
    evidence: &Evidence<'a>,
    right: &Projection<'a>,
) -> Vec<Hypothesis<'a>> {
    let (model, hook, weights) = (evidence.site.model, evidence.site.hook, right.weights);
    let changed = |text: &str, change: &dyn Fn(&mut Projection<'a>)| {
        evidence.changed(text, Operation::Project(right.but(change)))
    };
    let mut all = Vec::new();
    if let Some(bias) = &right.bias {
        all.push(changed("the bias is dropped", &|it| it.bias = None));
        all.push(changed("the bias is added twice", &|it| it.bias = Some(bias * 2.0)));
    }
    for (text, order) in layouts::wrong_orders(model.config(), hook) {
        all.push(evidence.followed_by(text, move |rows| rows.select(Axis(1), &order)));
    }
    if weights.rows() == weights.columns() {
        all.push(changed("the matrix is transposed", &|it| it.transposed = true));
    }
    for other in look_alikes(hook) {
        let Some(found) = model
            .weight(other)
            .filter(|it| (it.rows(), it.columns()) == (weights.rows(), weights.columns()))
        else {
            continue;
        };
        let text = match other {
            Hook::EMBED => {
                "the embedding is used for the output matrix, which is not tied to it".into()
            }
            _ => format!("the weights of {other} are used"),
        };
        let swapped = Projection::new(found, model.bias(other))
            .but(|it| (it.rounding, it.ties_in_doubt) = (right.rounding, right.ties_in_doubt));
        all.push(evidence.changed(text, Operation::Project(swapped)));
    }
    // A loop that stops short: at the last whole vector or block, or one before it.
    let mut ends: Vec<_> =
        [1, 4, 8, 16, 32, 64, 256].map(|stride| (weights.columns() - 1) / stride * stride).into();
    ends.dedup();
    for end in ends {
        all.push(changed(
            &format!("the last {} input channels are left out of the sum", weights.columns() - end),
            &|it| it.columns = end,
        ));
    }
    for (text, misreading) in misreadings(weights.dtype()) {
        all.push(changed(text, &|it| it.misreading = Some(misreading)));
    }
    for (rounding, precision) in [
        (Rounding::F16, "f16"),
        (Rounding::BF16, "bf16"),
        (Rounding::GROUPS_OF_32, "int8"),
        (Rounding::Q8_0, "int8"),
        (Rounding::Q8_K, "int8"),
        (Rounding::WHOLE_ROW, "int8"),
    ] {
        let text = format!(
            "the input is rounded to {rounding}; if that is meant, pass --precision {precision}"
        );
        all.push(changed(&text, &|it| (it.rounding, it.ties_in_doubt) = (rounding, true)));
    }
    all
}

/// The matrices that are easily taken for this one.
fn look_alikes(hook: Hook) -> Vec<Hook> {
    let Some(layer) = hook.layer() else { return vec![Hook::EMBED] };
    let sibling = match hook.point() {
        Point::Q => Point::K,
        Point::K => Point::V,
        Point::V => Point::K,
        Point::FfnGate => Point::FfnUp,
        Point::FfnUp => Point::FfnGate,
        _ => Point::Q,
    };
    let layers =
        [Some(layer + 1), layer.checked_sub(1), (layer > 1).then_some(0)].into_iter().flatten();
    layers.map(|layer| hook.point().at(layer)).chain([sibling.at(layer)]).collect()
}

fn misreadings(dtype: DType) -> Vec<(&'static str, Misreading)> {
    fn top_bits(block: &mut [u8], change: fn(u32) -> u32) {
        let bits = change(u32::from_le_bytes([block[2], block[3], block[4], block[5]]));
        block[2..6].copy_from_slice(&bits.to_le_bytes());
    }
    fn swap_nibbles(bytes: &mut [u8]) {
        bytes.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
    }
    fn nibbles_as_neighbours(bytes: &mut [u8]) {
        let code = |i: usize| bytes[i / 2] >> (i % 2 * 4) & 15;
        let reordered: [u8; 16] = std::array::from_fn(|i| code(i) | code(i + 16) << 4);
        bytes.copy_from_slice(&reordered);
    }
    const SWAPPED: &str = "the two nibbles of each byte of weights are swapped";
    const NEIGHBOURS: &str = "the two nibbles of a byte are taken for neighbouring weights";
    const OFF_BY_ONE: &str = "the high bit of each Q5_0 weight is read one place off";
    match dtype {
        DType::Q4_0 => vec![
            (SWAPPED, |block| swap_nibbles(&mut block[2..])),
            (NEIGHBOURS, |block| nibbles_as_neighbours(&mut block[2..])),
        ],
        DType::Q5_0 => vec![
            (SWAPPED, |block| swap_nibbles(&mut block[6..])),
            (OFF_BY_ONE, |block| top_bits(block, |bits| bits >> 1)),
            (OFF_BY_ONE, |block| top_bits(block, |bits| bits << 1)),
            ("the high bit of each Q5_0 weight is lost", |block| top_bits(block, |_| 0)),
        ],
        DType::Q4_K => vec![
            (SWAPPED, |block| swap_nibbles(&mut block[16..])),
            ("the Q4_K scales are unpacked without their top two bits", |block| {
                block[4..12].iter_mut().for_each(|byte| *byte &= 63)
            }),
            (
                "the Q4_K scales, but not the minimums, are unpacked without their top two bits",
                |block| block[4..8].iter_mut().for_each(|byte| *byte &= 63),
            ),
            ("the Q4_K minimums are left out", |block| block[2..4].fill(0)),
        ],
        DType::Q6_K => vec![
            (SWAPPED, |block| swap_nibbles(&mut block[..128])),
            ("the top two bits of each Q6_K weight are lost", |block| block[128..192].fill(0)),
        ],
        _ => Vec::new(),
    }
}
