//! The views under which an array of some shape could hold a step's output.

use itertools::Itertools;
use tokscope_trace::view::{Change, Pairs, Selection, View};

use crate::reference::{Operand, Step};

/// A fused array is cut at every multiple of a common width, if there are at most so many.
const MOST_CUTS: usize = 12;
/// With one KV head, a fused QKV is about as many times wider than K as there are heads.
const WIDEST_FUSION: usize = 130;

/// Turns `[tokens, members, groups, channels]` into heads by group.
pub const UNTILE: [usize; 4] = [0, 2, 1, 3];

/// What decides a step's layouts. Steps of one kind share them.
#[derive(Clone, Debug, PartialEq)]
pub struct Kind {
    pub width: usize,
    head_size: Option<usize>,
    rotated: Vec<usize>,
    tiled_heads: Option<[usize; 2]>,
    /// Factors of the attention scale that an engine may fold into the values.
    folded: Vec<f64>,
    /// Engines compute the end of the model only for the tokens whose logits they need.
    may_be_tail: bool,
    /// It holds part of each head, which would otherwise be found in every array of whole heads.
    is_narrow: bool,
}

impl Kind {
    pub fn of(step: &Step, may_be_tail: bool, is_narrow: bool) -> Self {
        let usual = step.head_size.map(|size| (size as f64).sqrt().recip());
        let scale = step.scale.or(usual).filter(|&it| it > 0.0 && it != 1.0);
        let folded = match (step.operand, scale) {
            // Flash attention uses exp2. ONNX splits the scale between queries and keys.
            (Some(Operand::Queries), Some(it)) => {
                vec![it, it * std::f64::consts::LOG2_E, it.sqrt()]
            }
            (Some(Operand::Keys), Some(it)) => vec![it.sqrt()],
            _ => Vec::new(),
        };
        let (width, head_size, rotated) = (step.width, step.head_size, step.rotated.clone());
        let tiled_heads = step.tiled_heads;
        Self { width, head_size, rotated, tiled_heads, folded, may_be_tail, is_narrow }
    }

    /// Each gives `width` values for every token, or for the last few.
    pub fn views(&self, shape: &[usize], tokens: usize) -> Vec<View> {
        let by_rows = self.tokens_first(shape, tokens).into_iter();
        let cut = by_rows.flat_map(|view| self.columns(view, shape));
        let ordered = cut.flat_map(|view| {
            let paired = self.pair_orders().map(|order| view.then(order));
            paired.chain(self.untiled(&view)).chain([view.clone()]).collect_vec()
        });
        let scaled = |view: View| {
            let divided = self.folded.iter().map(|&it| view.then(Change::Divide(it)));
            divided.chain([view.clone()]).collect_vec()
        };
        ordered.flat_map(scaled).collect()
    }

    fn untiled(&self, view: &View) -> Option<View> {
        let [groups, members] = self.tiled_heads?;
        let sizes = [members, groups, self.width / (groups * members)].map(|it| it as i64);
        let by_head = view.then(Change::Reshape([&[-1], &sizes[..]].concat()));
        Some(by_head.then(Change::Transpose(UNTILE.into())))
    }

    fn pair_orders(&self) -> impl Iterator<Item = Change> {
        let sizes = self.head_size.into_iter().cartesian_product(self.rotated.iter().copied());
        let orders = sizes.flat_map(|(head, channels)| {
            // Latent attention rotates the end of each head.
            let ends = [false].into_iter().chain((channels < head).then_some(true));
            ends.cartesian_product([true, false]).map(move |(are_last, to_halves)| Pairs {
                head,
                channels,
                are_last,
                to_halves,
            })
        });
        orders.map(Change::Reorder)
    }

    /// Views whose first axis is the tokens.
    fn tokens_first(&self, shape: &[usize], tokens: usize) -> Vec<View> {
        let reshaped = |sizes: &[i64]| View::default().then(Change::Reshape(sizes.to_vec()));
        let len: usize = shape.iter().product();
        let batch = shape.iter().take_while(|&&size| size == 1).count();
        let axes = &shape[batch..];
        let unbatched = match batch {
            0 => View::default(),
            _ => View::default().then(Change::Select(vec![Selection::At(0); batch])),
        };
        let mut views = Vec::new();
        for axis in (0..axes.len()).filter(|&axis| axes[axis] >= tokens && axes.len() > 1) {
            let order = [axis].into_iter().chain((0..axes.len()).filter(|&it| it != axis));
            let mut view = unbatched.clone();
            if axis > 0 {
                view = view.then(Change::Transpose(order.collect()));
            }
            if axes[axis] > tokens {
                // Padding on the left, as in a batch, and on the right, as in a cache.
                let left = Selection::Range { start: Some(-(tokens as i64)), end: None, step: 1 };
                views.extend(
                    (axes[axis] < 2 * tokens).then(|| view.then(Change::Select(vec![left]))),
                );
                view = view.then(Change::Select(vec![Selection::span(0, tokens)]));
            }
            views.push(view);
        }
        if (axes.len() < 2 || !axes.contains(&tokens)) && len.is_multiple_of(tokens) {
            views.push(reshaped(&[tokens as i64, -1]));
            if let Some(size) = self.head_size.filter(|_| len == tokens * self.width) {
                let by_head = reshaped(&[-1, tokens as i64, size as i64]);
                views.push(by_head.then(Change::Transpose(vec![1, 0, 2])));
            }
        }
        if let (true, Some(&last)) = (self.may_be_tail, axes.last())
            && (1..tokens).contains(&(len / last.max(1)))
            && (self.width..2 * self.width).contains(&last)
        {
            views.push(reshaped(&[-1, last as i64]));
        }
        views
    }

    /// The ways to take `width` values from each row of a view.
    fn columns(&self, view: View, shape: &[usize]) -> Vec<View> {
        let Ok(gather) = view.on(shape) else { return Vec::new() };
        let (rows, rest) = (gather.shape[0] as i64, &gather.shape[1..]);
        let (found, width) = (rest.iter().product::<usize>(), self.width);
        if found == width {
            return vec![view];
        }
        if self.is_narrow || found < width || found > WIDEST_FUSION * width {
            return Vec::new();
        }
        // A row may be groups that each hold a part: a head with its padding, or Q, K and V of one
        // head, or one gate and one up value.
        let by_head = self
            .head_size
            .into_iter()
            .flat_map(|size| [width / size, (found - width) / (2 * size)]);
        let by_axis = rest.last().map(|last| found / last);
        let groups = [1].into_iter().chain(by_head).chain(by_axis);
        let groups = groups.chain((found == 2 * width).then_some(width)).unique();
        let divides = |&it: &usize| it > 0 && found.is_multiple_of(it) && width.is_multiple_of(it);
        let cut = |groups: usize| {
            let sizes = if groups == 1 { vec![rows, -1] } else { vec![rows, groups as i64, -1] };
            let mut selections = vec![Selection::ALL; sizes.len()];
            let is_shaped = gather.shape.len() == sizes.len() && (groups == 1 || rest[0] == groups);
            let view = if is_shaped { view.clone() } else { view.then(Change::Reshape(sizes)) };
            // An array may stack all layers' outputs.
            let is_stack = groups == 1 && rest.last() == Some(&width) && self.head_size.is_none();
            let stacked = (0..found).step_by(width).filter(move |_| is_stack);
            starts(found / groups, width / groups).chain(stacked).unique().map(move |start| {
                *selections.last_mut().expect("there are axes") =
                    Selection::span(start, width / groups);
                view.then(Change::Select(selections.clone()))
            })
        };
        groups.filter(divides).flat_map(cut).collect()
    }
}

/// Where a part may begin in a whole.
fn starts(whole: usize, part: usize) -> impl Iterator<Item = usize> {
    let spare = whole - part;
    let ends = [0, part, 2 * part, spare, spare / 2, spare.saturating_sub(part)];
    let common = (1..=MOST_CUTS).rev().filter(|it| whole.is_multiple_of(*it)).map(|it| whole / it);
    let common = common.filter(|it| part.is_multiple_of(*it)).max();
    let even = common.into_iter().flat_map(move |size| (0..=spare).step_by(size));
    ends.into_iter().chain(even).filter(move |&start| start <= spare).unique()
}
