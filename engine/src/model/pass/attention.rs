//! The attention block.

use super::{Activations, Pass};
use crate::kernels::attention::{self, Heads, Sequence};
use crate::model::feed::Feed;
use crate::model::hook::{Hook, Point};
use crate::model::network::Attention;

impl Pass<'_> {
    pub(super) fn attention(
        &mut self,
        layer: usize,
        weights: &Attention,
        feeds: &mut [Feed<'_>],
        state: &mut Activations,
    ) {
        let (config, [queries, keys, values]) = (&self.network.config, &mut state.trio);
        self.project(
            &state.normed,
            [
                (Point::Q.at(layer), &weights.query, queries),
                (Point::K.at(layer), &weights.key, keys),
                (Point::V.at(layer), &weights.value, values),
            ],
        );
        let (window, spare) = (config.window_at(layer), &mut state.normed);
        self.extra_norm(Point::QNorm.at(layer), &weights.query_norm, queries, spare);
        self.extra_norm(Point::KNorm.at(layer), &weights.key_norm, keys, spare);
        if !config.rope.is_none() {
            self.rotate(Point::QRope.at(layer), window.is_some(), queries);
            self.rotate(Point::KRope.at(layer), window.is_some(), keys);
        }

        let mut start = 0;
        for feed in feeds.iter_mut() {
            let (first, rows) =
                (feed.slots().start, start..start + feed.tokens.len() * config.width(Point::K));
            start = rows.end;
            feed.cache.pages.store(weights.rank, first, &keys[rows.clone()], &values[rows]);
        }
        let sequences: Vec<_> = feeds
            .iter()
            .map(|feed| Sequence { pages: &feed.cache.pages, slots: feed.slots() })
            .collect();
        let heads = Heads {
            query: config.heads,
            key_value: config.kv_heads,
            dim: config.head_dim,
            scale: config.attention_scale,
            window: window.map_or(usize::MAX, |window| window.tokens),
            score_cap: config.score_cap,
        };
        let mixed = state.inner.sized(queries.len());
        attention::attend(self.compute, heads, weights.rank, &sequences, queries, mixed);
        (self.hooks)(Point::Attn.at(layer), mixed);

        let out = &mut state.block_output;
        self.project(mixed, [(Point::AttnOut.at(layer), &weights.output, out)]);
        self.extra_norm(Point::AttnOutNorm.at(layer), &weights.output_norm, out, &mut state.normed);
    }

    fn rotate(&mut self, hook: Hook, has_window: bool, rows: &mut [f32]) {
        let (rotations, config) =
            (&self.scratch.rotations[usize::from(has_window)], &self.network.config);
        let width = config.width(hook.point());
        self.compute
            .for_rows(rows, width, |row, heads| rotations.apply(row, heads, config.head_dim));
        (self.hooks)(hook, rows);
    }
}
