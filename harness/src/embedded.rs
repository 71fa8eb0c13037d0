//! The larger files of `embedded/`, which the board's binary holds compressed.

use std::sync::OnceLock;

/// A file as `build/compress.rs` wrote it. It is decompressed at its first use.
pub struct Embedded {
    stored: &'static [u8],
    decoded: OnceLock<Vec<u8>>,
}

macro_rules! embed {
    ($name:literal) => {
        $crate::embedded::Embedded::new(include_bytes!(concat!(
            env!("OUT_DIR"),
            "/embedded/",
            $name,
            ".z"
        )))
    };
}
pub(crate) use embed;

impl Embedded {
    pub const fn new(stored: &'static [u8]) -> Self {
        Self { stored, decoded: OnceLock::new() }
    }

    pub fn bytes(&self) -> &[u8] {
        match self.stored[0] {
            0 => &self.stored[1..],
            planes => self.decoded.get_or_init(|| decode(&self.stored[1..], planes.into())),
        }
    }
}

fn decode(deflated: &[u8], planes: usize) -> Vec<u8> {
    let split = miniz_oxide::inflate::decompress_to_vec(deflated).expect("the build deflated it");
    let mut bytes = vec![0; split.len()];
    let places = (0..planes).flat_map(|start| (start..split.len()).step_by(planes));
    places.zip(&split).for_each(|(place, &byte)| bytes[place] = byte);
    bytes
}

#[cfg(test)]
#[path = "../build/compress.rs"]
#[allow(dead_code, reason = "the build script uses the rest")]
mod compress;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_comes_back_from_every_number_of_planes() {
        for (planes, len) in itertools::iproduct!([0, 1, 4], 0..10) {
            let bytes: Vec<u8> = (1..=len).collect();
            assert_eq!(Embedded::new(compress::encode(&bytes, planes).leak()).bytes(), bytes);
        }
    }
}
