use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use tokscope_engine::{Engine, EngineOptions, KvType};

use crate::{all_logits, open};

/// The least squared error of a scalar quantizer on a standard normal variable, at 1 to 4 bits.
const OPTIMUM: [f64; 4] = [0.3634, 0.1175, 0.03455, 0.009501];

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn unit_vectors(dim: usize, count: usize) -> Vec<f32> {
    let mut random = Pcg64::seed_from_u64(dim as u64);
    let mut normal = || {
        (-2.0 * (1.0 - random.random::<f32>()).ln()).sqrt()
            * (std::f32::consts::TAU * random.random::<f32>()).cos()
    };
    let mut all: Vec<f32> = (0..dim * count).map(|_| normal()).collect();
    for vector in all.chunks_mut(dim) {
        let length = dot(vector, vector).sqrt() as f32;
        vector.iter_mut().for_each(|value| *value /= length);
    }
    all
}

/// The mean squared error, and the mean inner product with the original.
fn loss(name: &str, vectors: &[f32], dim: usize) -> (f64, f64) {
    let mut rounded = vectors.to_vec();
    name.parse::<KvType>().unwrap().round(&mut rounded, dim);
    let (count, overlap) = ((vectors.len() / dim) as f64, dot(vectors, &rounded));
    ((dot(vectors, vectors) - 2.0 * overlap + dot(&rounded, &rounded)) / count, overlap / count)
}

/// Run with `--nocapture`, this prints the table in docs/kv-cache.md.
#[test]
fn distortion_is_the_lloyd_max_optimum_and_the_other_form_is_unbiased() {
    println!("| head | bits | optimum | error | ⟨x, x̃⟩ | -ip: error | -ip: ⟨x, x̃⟩ |");
    for dim in [64, 96, 128] {
        let vectors = unit_vectors(dim, 8000);
        for (bits, optimum) in (1..).zip(OPTIMUM) {
            let [(error, overlap), (ip_error, ip_overlap)] =
                ["", "-ip"].map(|form| loss(&format!("tq{bits}{form}"), &vectors, dim));
            println!(
                "| {dim} | {bits} | {optimum} | {error:.4} | {overlap:.4} | {ip_error:.4} | {ip_overlap:.4} |"
            );
            // A coordinate of a unit vector has lighter tails than a normal variable.
            assert!((0.94..=1.0).contains(&(error / optimum)), "{dim} {bits}");
            assert!((overlap - (1.0 - optimum)).abs() < 0.005 && (ip_overlap - 1.0).abs() < 0.002);
            let before_signs = if bits == 1 { 1.0 } else { OPTIMUM[bits - 2] };
            assert!(ip_error < before_signs * (std::f64::consts::FRAC_PI_2 - 1.0));
        }
    }
}

#[test]
fn an_outlier_channel_is_spread_at_any_head_size() {
    for dim in [48, 64, 80, 96, 127] {
        let mut vectors = unit_vectors(dim, dim);
        vectors.iter_mut().for_each(|value| *value *= 0.3);
        vectors.iter_mut().step_by(dim + 1).for_each(|value| *value = 0.95);
        assert!(loss("tq4", &vectors, dim).0 < 1.25 * OPTIMUM[3], "{dim}");
    }
}

#[test]
fn four_bits_take_under_two_sevenths_of_f16() {
    let mut config = open("llama3").config().clone();
    config.head_dim = 64;
    let bytes = |name: &str| {
        config.kv_bytes_per_token(name.parse().unwrap()) / (2 * config.layers * config.kv_heads)
    };
    assert_eq!(
        ["f32", "f16", "q8_0", "tq4", "tq4-ip", "tq3", "tq1"].map(bytes),
        [256, 128, 68, 34, 36, 26, 10]
    );
}

#[test]
fn every_type_is_deterministic_and_fewer_bits_lose_more() {
    let (model, tokens) =
        (open("builtin/model.gguf"), Vec::from_iter((0..140).map(|i| i * i % 97)));
    let engine = |kv_type, threads| {
        let mut options = EngineOptions::default();
        (options.kv_type, options.threads) = (kv_type, threads);
        Engine::new(&model, &options).unwrap()
    };
    let plain = all_logits(&mut engine(KvType::F32, 1), &tokens, 999);
    let errors = Vec::from_iter(KvType::all().map(|kv_type| {
        let found = all_logits(&mut engine(kv_type, 1), &tokens, 999);
        assert!(found == all_logits(&mut engine(kv_type, 3), &tokens, 1), "{kv_type}");
        found.iter().zip(&plain).map(|(a, b)| (a - b).powi(2)).sum::<f32>()
    }));
    assert!(errors[2..7].is_sorted() && errors[7..].is_sorted() && errors[2] > 0.0, "{errors:?}");
    assert!(engine(KvType::Tq4, 1).forward(&mut engine(KvType::F16, 1).new_cache(), &[1]).is_err());
}
