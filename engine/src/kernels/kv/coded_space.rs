//! A compressed cache's codes, for the verifier to emulate kernels that multiply them directly.

use super::KvType;
use super::codec::Codec;

/// Where the codes of heads of one size lie: in the head itself, or in its rotation.
pub struct CodedSpace(Codec);

impl CodedSpace {
    /// `None` for a cache of floats.
    pub fn new(kv_type: KvType, head_dim: usize) -> Option<Self> {
        kv_type.codec(head_dim).map(Self)
    }

    /// A head, moved into this space.
    pub fn rotate(&self, head: &[f32]) -> Vec<f32> {
        let mut coded = vec![0.0; self.0.width()];
        self.0.rotate(head, &mut coded);
        coded
    }

    /// The head that a point of this space stands for.
    pub fn unrotate(&self, coded: &[f32], head: &mut [f32]) {
        self.0.unrotate(coded, head);
    }

    /// For each stretch of channels that shares a scale, that scale and the codes' levels.
    pub fn encode(&self, head: &[f32]) -> Vec<(f32, Vec<f32>)> {
        let mut coded = self.0.blank();
        self.0.encode(head, &mut coded);
        let parts = self.0.parts.iter().zip(&coded.scales).map(|(part, scale)| {
            let codes = &coded.codes[part.channels.clone()];
            (scale.to_f32(), codes.iter().map(|&code| part.level(code)).collect())
        });
        parts.collect()
    }

    /// Of the first stretch.
    pub fn largest_level(&self) -> f32 {
        let part = &self.0.parts[0];
        if part.bits == 8 { 127.0 } else { part.levels[15] }
    }
}
