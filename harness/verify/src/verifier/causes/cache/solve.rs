//! Where no rule holds, solves for what each query saw.

use itertools::Itertools;
use ndarray::{Array1, ArrayView1, Axis, aview1, s};

use super::softmax::Softmax;
use super::{Replay, Rule, Step};
use crate::verifier::causes::case::length;
use crate::verifier::causes::hypothesis::{Fit, Freedom, HEALTHY_LOAD};
use crate::verifier::causes::location::runs;
use crate::verifier::oracle::Rows;

/// Solving takes the cube of the number of slots.
const MOST_SLOTS: usize = 160;

pub(super) fn infer(replay: &Replay<'_>) -> Option<Fit> {
    counted_slots(replay)
        .or_else(|| foreign_slot(replay, true))
        .or_else(|| foreign_slot(replay, false))
}

/// Finds how often each query saw each token's slot, and a slot of zeros.
fn counted_slots(replay: &Replay<'_>) -> Option<Fit> {
    let (case, mut outputs, mut example) = (replay.case, Vec::new(), None);
    for (row, &token) in case.failing.tokens.iter().enumerate() {
        let step = Step::new(token, &[0], replay.len());
        let extents = [token + 1, replay.len()].into_iter().dedup();
        let mut solutions = extents.filter_map(|slots| counts(replay, row, &step, slots)).flatten();
        let (counts, output) = solutions.find_map(|mut counts| {
            let padding = counts.pop()?;
            let seen = counts
                .iter()
                .enumerate()
                .flat_map(|(slot, &count)| vec![slot; count])
                .collect_vec();
            let rule = Rule::new("").seeing(move |_| seen.clone()).padded(move |_| padding);
            Some(((counts, padding), replay.attend(&rule, row, &step)?))
        })?;
        outputs.extend(output);
        example.get_or_insert((token, counts));
    }
    let (token, (counts, padding)) = example?;
    let right = replay.visible(token);
    let slots =
        |is_so: &dyn Fn(usize) -> bool| (0..counts.len()).filter(|&slot| is_so(slot)).collect_vec();
    let findings = [
        ("misses the keys of tokens", slots(&|it| right.contains(&it) && counts[it] == 0)),
        ("sees the future keys of tokens", slots(&|it| it > token && counts[it] > 0)),
        ("sees the expired keys of tokens", slots(&|it| it < right.start && counts[it] > 0)),
        ("counts more than once the keys of tokens", slots(&|it| counts[it] > 1)),
    ];
    let findings = findings
        .iter()
        .filter(|it| !it.1.is_empty())
        .map(|(what, slots)| format!("{what} {}", runs(slots)));
    let findings = findings
        .chain((padding > 0).then(|| format!("sees {padding} slots of zeros")))
        .join(", and ");
    let text = format!(
        "the mask or the cache's slots give the queries the wrong keys (token {token} {findings})"
    );
    case.confirm(
        &text,
        Freedom::PerToken,
        Rows::from_shape_vec(case.failing.healthy.dim(), outputs).ok()?,
    )
}

/// With counts `c`, every head has `Σ c exp(score) (value − output) = 0`. The heads share their
/// counts, so there are as many equations as channels in the row, however small a head is.
fn counts(
    replay: &Replay<'_>,
    row: usize,
    step: &Step<'_>,
    slots: usize,
) -> Option<Vec<Vec<usize>>> {
    let (size, found) = (replay.attention.value_dim, replay.case.failing.observed.row(row));
    if slots > MOST_SLOTS || slots + 8 > found.len() {
        return None;
    }
    let rule = Rule::new("").seeing(|_| 0..slots);
    let mut terms = Rows::zeros((slots + 1, found.len()));
    let mut weights = Rows::zeros((slots + 1, replay.attention.heads));
    for head in 0..replay.attention.heads {
        let (mut scores, mut values) = replay.gather(&rule, row, step, head);
        scores.push(0.0);
        values.extend(vec![0.0; size]);
        let peak = scores.iter().copied().fold(f64::MIN, f64::max);
        let channels = head * size..(head + 1) * size;
        for (slot, (score, value)) in scores.iter().zip(values.chunks(size)).enumerate() {
            let (weight, pull) =
                ((score - peak).exp(), &aview1(value) - &found.slice(s![channels.clone()]));
            terms.slice_mut(s![slot, channels.clone()]).assign(&(pull * weight));
            weights[(slot, head)] = weight;
        }
    }
    // The least residual among counts of one total weight shows a slot that was surely seen.
    let mass = weights.sum_axis(Axis(1));
    let shares = solve(terms.dot(&terms.t()), mass.view())?;
    let anchor = (&shares * &mass).iter().take(slots).position_max_by(|a, b| a.total_cmp(b))?;
    let sums = (&shares / shares[anchor]).clamp(0.0, 1.0).dot(&weights);
    for (mut head, sum) in terms.axis_chunks_iter_mut(Axis(1), size).zip(sums) {
        head /= sum;
    }
    // A slot with too little weight to tell from rounding keeps its right count.
    let visible = replay.visible(step.token);
    let right =
        Array1::from_shape_fn(slots + 1, |slot| f64::from(slot < slots && visible.contains(&slot)));
    let noise = (HEALTHY_LOAD * replay.case.allowed(row)).powi(2) / found.len() as f64;
    let mut matrix = terms.dot(&terms.t()) + Rows::eye(slots + 1) * noise;
    matrix.row_mut(anchor).fill(0.0);
    let mut target = right * noise - matrix.column(anchor);
    matrix.column_mut(anchor).fill(0.0);
    (matrix[(anchor, anchor)], target[anchor]) = (1.0, 1.0);
    let counts = solve(matrix, target.view())?;
    // The anchor itself may have been seen twice.
    let whole =
        |factor: f64| counts.iter().map(|it| (it * factor).round().max(0.0) as usize).collect_vec();
    let is_possible = |counts: &Vec<usize>| counts[..slots].iter().all(|&count| count <= slots);
    Some([1.0, 2.0].map(whole).into_iter().filter(is_possible).collect())
}

/// Solves `matrix · x = target` for a symmetric matrix with no negative eigenvalue, which is
/// nudged so that it has no zero one either.
fn solve(mut matrix: Rows, target: ArrayView1<'_, f64>) -> Option<Array1<f64>> {
    matrix.diag_mut().mapv_inplace(|value| value * (1.0 + 1e-13) + 1e-300);
    let (size, mut x) = (target.len(), target.to_owned());
    for pivot in 0..size {
        let above = matrix.row(pivot).to_owned();
        for row in (0..size).filter(|&row| row != pivot) {
            let factor = matrix[(row, pivot)] / above[pivot];
            matrix.row_mut(row).scaled_add(-factor, &above);
            x[row] -= factor * x[pivot];
        }
    }
    Some(x / matrix.diag()).filter(|x| x.iter().all(|value| value.is_finite()))
}

/// One slot holds something that the trace does not record. Each head is then pulled from its right
/// output towards that slot's value, so the pulls of the heads that share it meet in one point.
fn foreign_slot(replay: &Replay<'_>, sees_own: bool) -> Option<Fit> {
    let (case, size) = (replay.case, replay.attention.value_dim);
    let group = replay.attention.heads / replay.attention.kv_heads;
    if group < 2 || size < 4 {
        return None;
    }
    let rule = Rule::new("").seeing(|step| 0..step.token + usize::from(sees_own));
    let mut predicted = case.failing.observed.clone();
    let (mut recorded, mut groups) = (0, 0);
    // At token 0 the heads have one output, and their pulls one line.
    for (row, &token) in
        case.failing.tokens.iter().enumerate().filter(|it| *it.1 > usize::from(!sees_own))
    {
        let mut without = Rows::zeros((replay.attention.heads, size));
        for (head, out) in without.rows_mut().into_iter().enumerate() {
            let (scores, values) =
                replay.gather(&rule, row, &Step::new(token, &[0], token + 1), head);
            Softmax::Right.apply(&scores, &values, 0, out.into_slice()?);
        }
        let mut found = predicted.row_mut(row).into_shape_with_order(without.dim()).ok()?;
        let groups_of_heads = without
            .axis_chunks_iter(Axis(0), group)
            .zip(found.axis_chunks_iter_mut(Axis(0), group));
        for (kv_head, (without, mut found)) in groups_of_heads.enumerate() {
            let pulls = &found - &without;
            let (mut matrix, mut target) = (Rows::zeros((size, size)), Array1::zeros(size));
            for (pull, origin) in pulls.rows().into_iter().zip(without.rows()) {
                let column = pull.insert_axis(Axis(1));
                let across = Rows::eye(size) * pull.dot(&pull) - column.dot(&column.t());
                target += &across.dot(&origin);
                matrix += &across;
            }
            let value = solve(matrix, target.view())?;
            for (mut found, origin) in found.rows_mut().into_iter().zip(without.rows()) {
                let way = &value - &origin;
                let share = ((&found - &origin).dot(&way) / way.dot(&way)).clamp(0.0, 1.0);
                found.assign(&(way * share + origin));
            }
            let own = replay.values.slice(s![token, kv_head * size..(kv_head + 1) * size]);
            recorded += usize::from(length((&value - &own).view()) < 0.05 * length(own));
            groups += 1;
        }
    }
    let text = match (2 * recorded > groups, sees_own) {
        (true, _) => "each token's own cache slot has the right value but a wrong or stale key",
        (false, true) => {
            "each token sees one extra cache slot, which holds a stale key and value, as when the mask or the cache's length is off by +1"
        }
        (false, false) => {
            "each token's own cache slot holds a stale key and value, as when it is written after attention"
        }
    };
    // With so much fitted, only a prediction far closer than the right output counts.
    let misses = (&predicted - &case.failing.observed).pow2().sum();
    let before = (&case.failing.healthy - &case.failing.observed).pow2().sum();
    case.confirm(text, Freedom::PerToken, predicted)
        .filter(|_| groups > 0 && misses < 1e-2 * before)
}
