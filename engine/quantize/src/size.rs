//! Gives each matrix the type that makes the most accurate file of a size.

use itertools::Itertools;
use tokscope_base::{Error, Result};
use tokscope_engine::internal::{Conversion, FileTensor};
use tokscope_engine::{DType, Model};

use crate::costs::TensorCost;
use crate::knapsack::{Choice, Knapsack};
use crate::prediction::{predict, types_for};
use crate::progress::Meter;
use crate::text::Calibration;

/// Points on the curve of divergence against size, which ends where every matrix could be Q8_0.
const CURVE_POINTS: usize = 32;

/// The types that were chosen for a size. Its divergences are predictions, which leave out what
/// later matrices make up for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Allocation {
    /// Each matrix whose type was free, in the file's order.
    pub tensors: Vec<TensorCost>,
    /// For a range of sizes, the bytes of the best file and the sum of those matrices' divergences.
    pub curve: Vec<(usize, f64)>,
}

/// Sets the types of `conversion`'s matrices, but for those whose indices are `pinned`.
pub fn allocate(
    model: &Model,
    text: &Calibration,
    conversion: &mut Conversion,
    pinned: &[usize],
    bytes: usize,
    meter: &mut Meter<'_>,
) -> Result<Allocation> {
    let tensors = &conversion.tensors;
    let matrices = tensors.iter().positions(|it| it.may_be_quantized);
    let free: Vec<_> = matrices.filter(|index| !pinned.contains(index)).collect();
    let sum = |bytes_of: fn(&FileTensor) -> usize| -> usize {
        free.iter().map(|&index| bytes_of(&tensors[index])).sum()
    };
    let fixed = conversion.size_bytes() - sum(|it| it.bytes_as(it.dtype));
    let least =
        fixed + sum(|it| types_for(it).into_iter().map(|to| it.bytes_as(to)).min().unwrap_or(0));
    if bytes < least {
        let hundredths = (least * 100).div_ceil(1 << 20);
        return Err(Error::Argument(format!(
            "the smallest file of this model{} takes {}.{:02} MiB; ask for at least that",
            if pinned.is_empty() { "" } else { ", with the types that were given," },
            hundredths / 100,
            hundredths % 100
        )));
    }
    let most = fixed + sum(|it| it.bytes_as(DType::Q8_0).max(it.bytes_as(types_for(it)[0])));
    let costs = predict(model, text, tensors, &free, meter)?;
    let options_of = |&index: &usize| -> Vec<_> {
        let option = |(&dtype, &cost)| Choice { bytes: tensors[index].bytes_as(dtype), cost };
        costs[&index].iter().map(option).collect()
    };
    let items: Vec<_> = free.iter().map(options_of).collect();
    let knapsack = Knapsack::new(&items);
    let best_within = |bytes: usize| -> Vec<_> {
        let describe = |((&index, options), option): ((&usize, &Vec<Choice>), usize)| {
            let dtype = *costs[&index].keys().nth(option).expect("there is a type for each option");
            let Choice { bytes, cost } = options[option];
            TensorCost { name: tensors[index].name.clone(), dtype, bytes, kl: cost }
        };
        free.iter().zip(&items).zip(knapsack.choose(bytes - fixed)).map(describe).collect()
    };
    let range = most - least;
    let point = |index: usize| {
        let best = best_within(least + range * index / (CURVE_POINTS - 1));
        (fixed + best.iter().map(|it| it.bytes).sum::<usize>(), best.iter().map(|it| it.kl).sum())
    };
    let allocation = Allocation {
        tensors: best_within(bytes),
        curve: (0..CURVE_POINTS).map(point).dedup().collect(),
    };
    for (&index, chosen) in free.iter().zip(&allocation.tensors) {
        conversion.tensors[index].dtype = chosen.dtype;
    }
    label(conversion);
    Ok(allocation)
}

/// GGUF has no label for a mixture, so it gets the recipe of the type that most weights have.
fn label(conversion: &mut Conversion) {
    let matrices = conversion.tensors.iter().filter(|it| it.may_be_quantized);
    let weights = matrices.map(|it| (it.dtype, it.bytes_as(DType::F16))).into_grouping_map().sum();
    if let Some((dtype, _)) = weights.into_iter().max_by_key(|&(dtype, weights)| (weights, dtype)) {
        conversion.label(dtype.to_string().parse().expect("each type has a recipe"));
    }
}
