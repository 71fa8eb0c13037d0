//! Makes a node's whole rows from the pieces that the ranks of a stage have, and the other way round.

use bytemuck::cast_slice;
use tokscope_engine::internal::{Held, Portion, View};

use crate::link::sum_in_order;

pub(crate) fn has_same_bits(a: &[f32], b: &[f32]) -> bool {
    cast_slice::<_, u32>(a) == cast_slice::<_, u32>(b)
}

/// `held` and `pieces` have an entry for each rank.
pub(crate) fn gathered(held: &[Held], pieces: &[Vec<f32>], view: View) -> Vec<f32> {
    let chosen = match view {
        View::Gathered => 0,
        View::CopyOf(position) | View::TermOf(position) => position,
    };
    match (&held[0], view) {
        (Held::Whole, _) | (Held::Term(_), View::TermOf(_)) => pieces[chosen].clone(),
        (Held::Term(_), _) => {
            let mut sum = vec![0.0; pieces[0].len()];
            sum_in_order(pieces.iter().map(|piece| &piece[..]), &mut sum);
            sum
        }
        (Held::Channels(Portion { range, span }), _) => {
            let mut rows = vec![0.0; pieces[0].len() / range.len() * span];
            // Where ranks overlap, the last to write is the one that is shown.
            for position in (0..held.len()).rev().chain((chosen > 0).then_some(chosen)) {
                let Held::Channels(Portion { range, .. }) = &held[position] else { continue };
                for (row, own) in rows.chunks_mut(*span).zip(pieces[position].chunks(range.len())) {
                    row[range.clone()].copy_from_slice(own);
                }
            }
            rows
        }
    }
}

/// What a rank must have for the whole to be `rows`. Of terms, the first is all.
pub(crate) fn piece_of(held: &[Held], position: usize, rows: &[f32]) -> Vec<f32> {
    match &held[position] {
        Held::Term(_) if position > 0 => vec![0.0; rows.len()],
        Held::Whole | Held::Term(_) => rows.into(),
        Held::Channels(Portion { range, span }) => {
            rows.chunks(*span).flat_map(|row| &row[range.clone()]).copied().collect()
        }
    }
}
