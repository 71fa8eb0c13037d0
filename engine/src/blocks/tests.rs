//! The block formats against the `gguf` package.

use safetensors::SafeTensors;

use super::DType::{self, *};

fn fixture(name: &str) -> Vec<u8> {
    let file =
        std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/blocks.safetensors"));
    SafeTensors::deserialize(&file.unwrap()).unwrap().tensor(name).unwrap().data().to_vec()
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
    for dtype in [F16, BF16, Q4_0, Q5_0, Q8_0, Q4_K, Q6_K, Q8_K] {
        let expected = floats(&format!("{dtype}.values"));
        for offset in 0..2 {
            let shifted = [vec![0; offset], fixture(&format!("{dtype}.bytes"))].concat();
            let mut found = vec![0.0; expected.len()];
            dtype.decode(&shifted[offset..], &mut found);
            assert!(found == expected, "{dtype}");
        }
    }
}

#[test]
fn formats_without_a_search_encode_to_the_same_bytes() {
    for dtype in [F16, BF16, Q4_0, Q5_0, Q8_0] {
        assert!(encoded(dtype, &floats("plain")) == fixture(&format!("{dtype}.plain")), "{dtype}");
    }
}

#[test]
fn k_formats_lose_less_than_the_flat_format_below_them() {
    let plain = floats("plain");
    let loss = |dtype: DType| {
        let mut restored = vec![0.0; plain.len()];
        dtype.decode(&encoded(dtype, &plain), &mut restored);
        plain.iter().zip(restored).map(|(value, restored)| (value - restored).powi(2)).sum::<f32>()
    };
    assert!(loss(Q4_K) < loss(Q4_0));
    // One more bit quarters the squared error.
    assert!(loss(Q6_K) < loss(Q5_0) / 4.0);
}

#[test]
fn constant_blocks_survive() {
    for dtype in [Q4_0, Q5_0, Q8_0, Q4_K, Q6_K] {
        for value in [0.0, 0.75, -0.75, 1e-42] {
            let mut restored = [f32::NAN; 256];
            dtype.decode(&encoded(dtype, &[value; 256]), &mut restored);
            // Only the f16 scale is rounded.
            approx::assert_abs_diff_eq!(restored[..], [value; 256][..], epsilon = 1e-3);
        }
    }
}
