//! The library on the built-in model, with the engine's own forward pass as the judge.

use std::path::PathBuf;

use tokscope_engine::internal::ImatrixFile;
use tokscope_engine::{DType, Engine, EngineOptions, Feed, Logits, Model, Quant, Tensor};
use tokscope_quantize::{
    Calibration, Imatrix, Options, Outcome, Target, Weighting, quantize, tensor_costs,
};

fn fixture(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../../fixtures", name].iter().collect()
}

fn original() -> Model {
    Model::open(fixture("builtin/model.gguf")).unwrap()
}

fn prose() -> Vec<u32> {
    let text = std::fs::read_to_string(fixture("held-out/prose.txt")).unwrap();
    original().tokenizer().unwrap().encode(&text).unwrap()
}

/// The first windows of the prose.
fn text(windows: usize) -> Calibration {
    let first = original().tokenizer().unwrap().first_token();
    Calibration::from_tokens(&original(), &prose()[..512 * windows], first, windows).unwrap()
}

fn held_out() -> Vec<Vec<u32>> {
    prose().rchunks_exact(128).take(8).map(<[u32]>::to_vec).collect()
}

fn written(target: Target, weighting: Weighting, types: &[&str]) -> (Vec<u8>, Outcome) {
    let mut options = Options::new(target);
    options.weighting = weighting;
    options.tensor_types = types.iter().map(|it| it.parse().unwrap()).collect();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.gguf");
    let outcome = quantize(&original(), &options, &path, |_| ()).unwrap();
    (std::fs::read(path).unwrap(), outcome)
}

fn model_of(quant: Quant, weighting: Weighting, types: &[&str]) -> Model {
    Model::from_gguf_bytes("m", written(Target::Recipe(quant), weighting, types).0).unwrap()
}

/// From the original, over all but the first eighth of each window.
fn divergence(model: &Model) -> f64 {
    let logprobs = |model: &Model| {
        let mut options = EngineOptions::default();
        (options.threads, options.cache_dir) = (1, None);
        let mut engine = Engine::new(model, &options).unwrap();
        let mut all = Vec::new();
        for window in held_out() {
            let mut cache = engine.new_cache();
            let logits = engine.step(&mut [Feed::new(&mut cache, &window).logits(Logits::All)]);
            for row in logits.unwrap().chunks(model.config().vocab_size).skip(window.len() / 8) {
                let total = row.iter().map(|&it| f64::from(it).exp()).sum::<f64>().ln();
                all.push(Vec::from_iter(row.iter().map(|&it| f64::from(it) - total)));
            }
        }
        all
    };
    let (theirs, ours) = (logprobs(&original()), logprobs(model));
    let pairs = theirs.iter().flatten().zip(ours.iter().flatten());
    pairs.map(|(p, q)| p.exp() * (p - q)).sum::<f64>() / ours.len() as f64
}

fn types_of(model: &Model) -> Vec<DType> {
    model.tensors().map(Tensor::dtype).collect()
}

#[test]
fn calibration_keeps_the_types_and_lowers_the_divergence_on_other_text() {
    for quant in [Quant::Q2_K, Quant::Q3_K_M, Quant::IQ4_XS, Quant::Q4_0, Quant::Q4_K_M] {
        let plain = model_of(quant, Weighting::None, &[]);
        let calibrated = model_of(quant, Weighting::Text(text(4)), &[]);
        assert_eq!(types_of(&calibrated), types_of(&plain));
        let (before, after) = (divergence(&plain), divergence(&calibrated));
        assert!(after < 0.7 * before, "{quant}: {after} against {before}");
    }
}

#[test]
fn the_file_does_not_depend_on_the_threads() {
    let [one, three] = [1, 3].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| written(Target::Size(800 << 10), Weighting::Text(text(1)), &[]).0)
    });
    assert!(one == three);
}

#[test]
fn a_size_is_filled_but_not_passed_and_beats_the_recipe_of_that_size() {
    let (recipe, _) = written(Target::Recipe(Quant::Q3_K_M), Weighting::Text(text(4)), &[]);
    let limit = recipe.len();
    let (sized, outcome) = written(Target::Size(limit), Weighting::Text(text(4)), &[]);
    assert!((limit * 98 / 100..=limit).contains(&sized.len()) && outcome.bytes == sized.len());
    let curve = outcome.allocation.unwrap().curve;
    assert!(curve.len() > 8 && curve.is_sorted_by(|a, b| a.1 >= b.1), "{curve:?}");
    let [recipe, sized] =
        [recipe, sized].map(|bytes| divergence(&Model::from_gguf_bytes("m", bytes).unwrap()));
    assert!(sized < recipe, "{sized} against {recipe}");
}

#[test]
fn the_first_override_that_matches_counts_even_within_a_size() {
    let types = ["blk.1.attn_v=f32", "attn_{k,v}.weight=Q5_1"];
    for target in [Target::Recipe(Quant::Q4_0), Target::Size(800 << 10)] {
        let (bytes, _) = written(target, Weighting::Text(text(1)), &types);
        assert!(bytes.len() <= 800 << 10);
        let model = Model::from_gguf_bytes("m", bytes).unwrap();
        let found = ["layers.0.v", "layers.1.k", "layers.1.v"]
            .map(|hook| model.weight(hook.parse().unwrap()).unwrap().dtype());
        assert_eq!(found, [DType::Q5_1, DType::Q5_1, DType::F32]);
    }
}

#[test]
fn a_tensors_cost_is_the_divergence_of_a_file_with_only_that_tensor_quantized() {
    let all = model_of(Quant::Q4_0, Weighting::None, &["token_embd=q4_0"]);
    let costs = tensor_costs(&all, &original(), &held_out(), |_| ()).unwrap();
    assert_eq!(costs.len(), 15);
    for name in ["token_embd.weight", "blk.0.attn_k.weight", "blk.1.ffn_down.weight"] {
        let alone = model_of(Quant::F16, Weighting::None, &[&format!("{name}=q4_0")]);
        let cost = costs.iter().find(|it| it.name == name).unwrap();
        approx::assert_relative_eq!(cost.kl, divergence(&alone), max_relative = 1e-2);
    }
}

#[test]
fn importance_matrices_match_llama_cpps_in_both_formats() {
    let ours = Imatrix::collect(&original(), &text(2), "prose.txt", |_| ()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    for name in ["built-in.imatrix.gguf", "built-in.imatrix.dat"] {
        ours.write(folder.path().join(name)).unwrap();
        let paths = [folder.path().join(name), fixture("imatrix").join(name)];
        let [found, expected] = paths.each_ref().map(|it| ImatrixFile::read(it).unwrap().tensors);
        assert!(found.keys().eq(expected.keys()));
        for (found, expected) in found.values().zip(expected.values()) {
            assert_eq!(found.counts, expected.counts);
            // llama.cpp rounds activations to f16.
            approx::assert_relative_eq!(&found.sums[..], &expected.sums[..], max_relative = 1e-2);
        }
        let weighted = Weighting::Imatrix(Imatrix::read(&paths[1]).unwrap());
        let [before, after] =
            [Weighting::None, weighted].map(|it| divergence(&model_of(Quant::Q4_0, it, &[])));
        assert!(after < before, "{after} against {before}");
    }
}

#[test]
fn an_importance_matrix_keeps_its_means_from_one_format_to_the_other() {
    let folder = tempfile::tempdir().unwrap();
    let means = |path: PathBuf| -> Vec<f32> {
        let tensors = ImatrixFile::read(&path).unwrap().tensors.into_values();
        tensors.flat_map(|it| it.sums.into_iter().map(move |sum| sum / it.counts[0])).collect()
    };
    for [from, to] in [["gguf", "dat"], ["dat", "gguf"]] {
        let from = fixture("imatrix/built-in.imatrix").with_added_extension(from);
        let to = folder.path().join("copy").with_extension(to);
        Imatrix::read(&from).unwrap().write(&to).unwrap();
        approx::assert_relative_eq!(&means(from)[..], &means(to)[..], max_relative = 1e-6);
    }
}

#[test]
fn in_every_family_a_tensor_that_is_put_in_its_own_place_costs_nothing() {
    let windows = [Vec::from_iter(3..43)];
    let folders = fixture("").read_dir().unwrap().map(|entry| entry.unwrap().path());
    for folder in folders.filter(|it| it.join("config.json").exists()) {
        let model = Model::open(&folder).unwrap();
        let costs = tensor_costs(&model, &model, &windows, |_| ()).unwrap();
        assert!(costs.len() > 4 && costs.iter().all(|it| it.kl < 1e-7), "{folder:?}: {costs:?}");
    }
}
