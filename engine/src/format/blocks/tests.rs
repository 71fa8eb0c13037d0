//! The block formats against the `gguf` package.

use safetensors::SafeTensors;

use super::DType::{self, *};
use super::{Block, Unpacked, with_block};

fn fixture(name: &str) -> Vec<u8> {
    let file =
        std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/blocks.safetensors"));
    SafeTensors::deserialize(&file.unwrap()).unwrap().tensor(name).unwrap().data().to_vec()
}

fn quantized() -> impl Iterator<Item = DType> {
    DType::ALL.into_iter().filter(|dtype| dtype.scheme().is_some())
}

fn floats(name: &str) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(&fixture(name))
}

fn encoded(dtype: DType, values: &[f32]) -> Vec<u8> {
    let mut bytes = Vec::new();
    dtype.encode(values, &mut bytes);
    bytes
}

#[test]
fn random_blocks_decode_exactly_at_any_alignment() {
    for dtype in DType::ALL.into_iter().filter(|&dtype| dtype != F32) {
        let expected = floats(&format!("{dtype}.values"));
        for offset in 0..2 {
            let shifted = [vec![0; offset], fixture(&format!("{dtype}.bytes"))].concat();
            let mut found = vec![0.0; expected.len()];
            dtype.decode(&shifted[offset..], &mut found);
            assert!(
                found.iter().zip(&expected).all(|(a, b)| a.to_bits() == b.to_bits()),
                "{dtype}"
            );
        }
    }
}

#[test]
fn packing_gives_back_the_bytes_that_were_unpacked() {
    fn repacked<B: Block>(bytes: &[u8]) -> Vec<u8> {
        let repack = |block: &B| {
            let mut unpacked = Unpacked::default();
            block.unpack(&mut unpacked);
            B::pack(&unpacked)
        };
        bytemuck::pod_collect_to_vec(
            &bytemuck::cast_slice(bytes).iter().map(repack).collect::<Vec<_>>(),
        )
    }
    for dtype in quantized() {
        let bytes = fixture(&format!("{dtype}.bytes"));
        assert!(
            with_block!(dtype, B => repacked::<B>(&bytes), _ => unreachable!()) == bytes,
            "{dtype}"
        );
    }
}

#[test]
fn formats_without_a_search_encode_to_the_same_bytes() {
    for dtype in [F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0] {
        assert!(encoded(dtype, &floats("plain")) == fixture(&format!("{dtype}.plain")), "{dtype}");
    }
}

#[test]
fn searched_formats_lose_about_what_their_bits_allow() {
    let plain = floats("plain");
    let loss = |dtype: DType| {
        let mut restored = vec![0.0; plain.len()];
        dtype.decode(&encoded(dtype, &plain), &mut restored);
        plain.iter().zip(restored).map(|(value, restored)| (value - restored).powi(2)).sum::<f32>()
    };
    assert!([Q4_K, IQ4_NL, IQ4_XS].iter().all(|&dtype| loss(dtype) < loss(Q4_0)));
    assert!(loss(Q5_K) < loss(Q5_0));
    // One more bit quarters the squared error.
    assert!(loss(Q6_K) < loss(Q5_0) / 4.0);
    assert!(loss(Q3_K) < 4.0 * loss(Q4_0) && loss(Q2_K) < 16.0 * loss(Q4_0));
}

#[test]
fn constant_blocks_survive() {
    for dtype in quantized() {
        for value in [0.0, 0.75, -0.75, 1e-42] {
            let mut restored = [f32::NAN; 256];
            dtype.decode(&encoded(dtype, &[value; 256]), &mut restored);
            // Only the f16 scale is rounded.
            approx::assert_abs_diff_eq!(restored[..], [value; 256][..], epsilon = 1e-3);
        }
    }
}
