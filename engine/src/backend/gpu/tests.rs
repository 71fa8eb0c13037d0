//! These need an adapter, such as lavapipe. `verify` checks each family's operations against
//! PyTorch; here are the paths that its short traces do not take.

use std::ops::ControlFlow;

use half::f16;

use super::Gpu;
use crate::graph::{Attention, Builder, Function, Routing};
use crate::kernels::gpu::context::{Context, MIB};
use crate::measure::{KernelCase, random_model, random_model_in};
use crate::{
    Adapter, DType, Device, Engine, EngineOptions, Error, Event, Feed, GenerateOptions, KvType,
    Logits, Model, Session, SessionOptions,
};

fn fixture(name: &str) -> Model {
    Model::open(format!("{}/../fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn on_gpu() -> EngineOptions {
    EngineOptions { device: Device::Gpu(None), cache_dir: None, ..EngineOptions::default() }
}

fn context(change: impl FnOnce(&mut Adapter)) -> Context {
    let mut adapter = Device::Gpu(None).adapter().unwrap().unwrap();
    change(&mut adapter);
    Context::open(adapter, None).unwrap()
}

fn engine_in(model: &Model, context: Context) -> Engine {
    let gpu = Gpu::new(model, context, KvType::F16, false).unwrap();
    Engine::assemble(model, &on_gpu(), Some(Box::new(gpu)), None).unwrap()
}

fn tokens(model: &Model, len: usize) -> Vec<u32> {
    (0..len).map(|at| ((at * at * 31 + 7) % model.config().vocab_size) as u32).collect()
}

/// Every token's logits, from steps of these lengths in turn.
fn logits(engine: &mut Engine, mut tokens: &[u32], lens: &[usize]) -> Vec<f32> {
    let mut cache = engine.new_cache().with_limit(usize::MAX);
    let mut all = Vec::new();
    for &len in lens.iter().cycle() {
        let Some(step) = tokens.split_off(..len.min(tokens.len())).filter(|it| !it.is_empty())
        else {
            break;
        };
        all.extend(engine.step(&mut [Feed::new(&mut cache, step).logits(Logits::All)]).unwrap());
    }
    all
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], share: f32) {
    assert_eq!(found.len(), expected.len());
    let peak = expected.iter().fold(0.0f32, |peak, value| peak.max(value.abs()));
    let apart = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
    assert!(peak > 0.0 && apart.unwrap() <= share * peak, "{apart:?} of {peak}");
}

fn exact_logits(model: &Model, tokens: &[u32]) -> Vec<f32> {
    let options = EngineOptions { exact: true, ..EngineOptions::default() };
    logits(&mut Engine::new(model, &options).unwrap(), tokens, &[128])
}

#[test]
fn every_type_is_multiplied_alike_by_all_three_kernels() {
    // Neither whole panels of rows nor an even share of groups for the lanes.
    const ROWS: usize = 70;
    const VOCABULARY: usize = 96;
    for dtype in DType::ALL.into_iter().filter(|&dtype| dtype != DType::Q8_K) {
        let columns = (19 * 32usize).next_multiple_of(dtype.block_len());
        let mut graph = Builder::default();
        let embedded = graph.embedding("embed", VOCABULARY, columns, 1.0);
        graph.begin_logits();
        graph.matmul("logits", embedded, ROWS);
        let model = random_model_in(graph.finish(), dtype);
        let [table, weights] = [0, 1].map(|node| &model.graph().nodes()[node].weights[0]);
        assert_eq!(weights.dtype(), dtype);
        let tokens = tokens(&model, 70);
        let [inputs, weights] = [table, weights].map(|matrix| matrix.to_vec());
        let products = tokens.iter().flat_map(|&token| {
            let input = &inputs[token as usize * table.columns()..];
            weights.chunks(columns).map(move |row| {
                row.iter().zip(input).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum::<f64>()
                    as f32
            })
        });
        let mut engine = Engine::new(&model, &on_gpu()).unwrap();
        let tiled = logits(&mut engine, &tokens, &[70]);
        assert_close(&tiled, &Vec::from_iter(products), 1e-6);
        assert!(logits(&mut engine, &tokens, &[1, 7]) == tiled, "{dtype}");
    }
}

#[test]
fn small_buffers_and_memory_of_its_own_change_no_bit() {
    let mut graph = Builder::default();
    let x = graph.embedding("embed", 600, 256, 1.0);
    graph.begin_layer(0);
    let scores = graph.matmul("router", x, 6);
    let chosen = graph.top_k("experts", scores, 2, Routing::PLAIN);
    // One of the first outgrows a buffer, and three of the second fill one.
    let wide = graph.expert_matmul("wide", x, chosen, [6, 320, 256]);
    let narrow = graph.expert_matmul("narrow", wide, chosen, [6, 64, 320]);
    let mixed = graph.conv("conv", narrow, 3, Function::Silu);
    let out = graph.matmul("out", mixed, 256);
    graph.begin_logits();
    graph.logits(out, 600, None);
    let model = random_model(graph.finish());
    let tokens = tokens(&model, 120);
    let whole = logits(&mut Engine::new(&model, &on_gpu()).unwrap(), &tokens, &[120]);
    assert_close(&whole, &exact_logits(&model, &tokens), 1e-5);
    let small = context(|it| (it.binding_bytes, it.shares_memory) = (MIB / 4, false));
    assert!(logits(&mut engine_in(&model, small), &tokens, &[1, 119]) == whole);
}

#[test]
fn a_sequence_has_the_same_bits_in_any_steps_and_among_any_others() {
    // A window; experts, a convolution and a scan; the delta rule; latent attention; shared keys.
    for name in ["gemma3", "jamba", "qwen3-next", "deepseek2-lite", "gemma4"] {
        let model = fixture(name);
        // Two slabs, and more pages than attention has splits.
        let (tokens, width) = (tokens(&model, 600), model.config().vocab_size);
        let mut engine = Engine::new(&model, &EngineOptions { exact: true, ..on_gpu() }).unwrap();
        let whole = logits(&mut engine, &tokens, &[600]);
        assert_close(&whole, &exact_logits(&model, &tokens), 1e-4);
        assert!(logits(&mut engine, &tokens, &[1, 90, 5, 200]) == whole, "{name}");

        let mut first = engine.new_cache().with_limit(usize::MAX);
        engine.forward(&mut first, &tokens[..70]).unwrap();
        let (mut fork, mut other) = (first.clone(), engine.new_cache());
        let feeds = &mut [
            Feed::new(&mut fork, &tokens[300..330]).logits(Logits::None),
            Feed::new(&mut first, &tokens[70..73]),
            Feed::new(&mut other, &tokens[..2]).logits(Logits::All),
        ];
        let expected = [&whole[72 * width..73 * width], &whole[..2 * width]].concat();
        assert!(engine.step(feeds).unwrap() == expected, "{name}");
        fork.truncate(70);
        for at in 70..74 {
            let found = engine.forward(&mut fork, &tokens[at..=at]).unwrap();
            assert!(found == &whole[at * width..][..width], "{name}");
        }
    }
}

#[test]
fn what_does_not_fit_runs_on_the_cpu_and_is_named() {
    for name in ["gemma4", "jamba"] {
        let model = fixture(name);
        let limited = |bytes| {
            Engine::new(&model, &EngineOptions { exact: true, gpu_memory: Some(bytes), ..on_gpu() })
        };
        let limits = std::iter::successors(Some(MIB / 16), |bytes| Some(bytes + bytes / 64));
        let mut engine = limits.take(600).find_map(|bytes| limited(bytes).ok()).unwrap();
        let nodes = model.graph().nodes();
        let in_layers = Vec::from_iter(nodes.iter().filter(|node| node.layer.is_some()));
        assert!(engine.why_on_cpu(in_layers[0]).unwrap().contains("does not fit"));
        assert_eq!(engine.device_at(in_layers[in_layers.len() - 1]), engine.options().device);
        assert!(engine.warnings().iter().any(|it| it.contains("run on the CPU (layer")));
        let tokens = tokens(&model, 100);
        let expected = exact_logits(&model, &tokens);
        assert_close(&logits(&mut engine, &tokens, &[30, 1]), &expected, 1e-4);
        let last = engine.forward(&mut engine.new_cache().with_limit(100), &tokens).unwrap();
        assert_close(last, &expected[expected.len() - last.len()..], 1e-4);
        let refusal = limited(MIB / 16).unwrap_err().to_string();
        assert!(refusal.contains("too little memory"), "{refusal}");
    }
}

#[test]
fn keys_and_values_are_rounded_to_the_nearest_half() {
    let mut graph = Builder::default();
    let x = graph.embedding("embed", 32, 32, 1.0);
    let values = graph.activation("v", Function::Identity, x);
    let settings = Attention {
        heads: 1,
        kv_heads: 1,
        key_dim: 32,
        value_dim: 32,
        scale: 1.0,
        window: None,
        score_cap: None,
        is_latent: false,
    };
    let attended = graph.attention("attn", [x, x, values], settings);
    graph.begin_logits();
    graph.logits(attended, 32, None);
    let mut engine = Engine::new(&random_model(graph.finish()), &on_gpu()).unwrap();
    let (unit, least) = (2f32.powi(-11), 2f32.powi(-24));
    let ties = [1.0 + unit, 1.0 + 3.0 * unit, 1.0 + 1.001 * unit, 2.0 - unit, 0.5 * least];
    let ends = [1.5 * least, 0.51 * least, 1023.6 * least, 65519.0, 65520.0, 1e30, f32::NAN];
    let edges = Vec::from_iter(ties.into_iter().chain(ends).flat_map(|it| [it, -it]));
    let mut found = Vec::new();
    let mut cache = engine.new_cache();
    let tap = |mut tap: crate::Tap<'_>| {
        match tap.name() {
            "v" => tap.values_mut()[..edges.len()].copy_from_slice(&edges),
            _ => found = tap.values().to_vec(),
        }
        Ok(())
    };
    engine.step_with_taps(&mut [Feed::new(&mut cache, &[3])], &["v", "attn"], tap).unwrap();
    for (&edge, &found) in edges.iter().zip(&found) {
        let expected = f16::from_f32(edge).to_f32();
        assert!(found == expected || found.is_nan() && edge.is_nan(), "{edge} became {found}");
    }
}

#[test]
fn a_tap_inside_a_fused_kernel_replaces_what_follows_and_can_fail() {
    let model = fixture("qwen3-moe");
    let tokens = tokens(&model, 80);
    let names = ["layers.0.q_norm", "layers.0.resid_mid", "layers.1.experts"];
    let [on_cpu, (found, mut engine)] = [Device::Cpu, Device::Gpu(None)].map(|device| {
        let mut engine =
            Engine::new(&model, &EngineOptions { device, exact: true, ..on_gpu() }).unwrap();
        let mut cache = engine.new_cache().with_limit(80);
        let found =
            engine.step_with_taps(&mut [Feed::new(&mut cache, &tokens)], &names, |mut tap| {
                // The second makes both of a token's choices one expert.
                let factor = if tap.node().op.is_choice() { -1.0 } else { 0.5 };
                tap.rows_mut()
                    .skip(3)
                    .for_each(|(_, row)| row.iter_mut().for_each(|it| *it *= factor));
                Ok(())
            });
        (found.unwrap().to_vec(), engine)
    });
    assert_close(&found, &on_cpu.0, 1e-4);
    let mut cache = engine.new_cache().with_limit(80);
    let failed =
        engine.step_with_taps(&mut [Feed::new(&mut cache, &tokens)], &names, |_| Err("no".into()));
    assert!(matches!(failed, Err(Error::Hook { .. })) && cache.is_empty());
    let plain = engine.forward(&mut cache, &tokens).unwrap();
    assert_close(plain, &exact_logits(&model, &tokens)[79 * plain.len()..], 1e-4);
    assert!(plain != found);
    let foreign = engine.forward(&mut on_cpu.1.new_cache(), &[1]).unwrap_err();
    assert!(foreign.to_string().contains("the engine that made it"));
}

fn session(engine: Engine) -> Session {
    let tokenizer = engine.model().tokenizer().unwrap();
    let options = SessionOptions { context: Some(4096), ..SessionOptions::default() };
    Session::new(engine, tokenizer, &options).unwrap()
}

#[test]
fn a_full_device_fails_only_what_cannot_fit() {
    let model = fixture("builtin/model.gguf");
    // Room for a cache of 512 tokens.
    let page_bytes = 64 * model.config().kv_bytes_per_token(KvType::F16) / model.config().layers;
    let mut engine = engine_in(&model, context(|it| it.binding_bytes = 8 * page_bytes));
    let tokens = tokens(&model, 600);
    let mut cache = engine.new_cache().with_limit(600);
    let expected = engine.forward(&mut cache.clone(), &tokens[..20]).unwrap().to_vec();
    engine.forward(&mut cache, &tokens[..10]).unwrap();
    let error = engine.forward(&mut cache, &tokens[10..]).unwrap_err();
    assert!(matches!(&error, Error::Device(it) if it.contains("out of memory")), "{error}");
    assert!(engine.forward(&mut cache, &tokens[10..20]).unwrap() == expected);
    drop(cache);

    let mut session = session(engine);
    let options = GenerateOptions { max_tokens: 1, ..GenerateOptions::default() };
    let mut generate =
        |prompt: &[u32]| session.generate(prompt, &options, |_| ControlFlow::Continue(()));
    assert!(matches!(generate(&tokens), Err(Error::Device(_))));
    // The second fits only once the first has left the prefix cache.
    generate(&tokens[..260]).unwrap();
    generate(&tokens[1..261]).unwrap();
    // These fit one after another.
    for start in 2..5 {
        session.submit(&tokens[start..start + 200], &options).unwrap();
    }
    let events = Vec::from_iter((0..20).flat_map(|_| session.step()));
    assert_eq!(events.iter().filter(|(_, it)| matches!(it, Event::Finished(Ok(_)))).count(), 3);
}

#[test]
fn a_step_that_finds_no_memory_leaves_a_recurrent_state_as_it_was() {
    let model = fixture("jamba");
    let options = EngineOptions { gpu_memory: Some(16 * MIB), ..on_gpu() };
    let mut engine = Engine::new(&model, &options).unwrap();
    let tokens = tokens(&model, 20_000);
    let mut cache = engine.new_cache().with_limit(usize::MAX);
    engine.forward(&mut cache, &tokens[..3]).unwrap();
    let expected = engine.forward(&mut cache.clone(), &[1]).unwrap().to_vec();
    let error = engine.step(&mut [Feed::new(&mut cache, &tokens)]).unwrap_err();
    assert!(error.to_string().contains("and it may use 16"), "{error}");
    assert!(cache.len() == 3 && !cache.is_stale);
    assert!(engine.forward(&mut cache, &[1]).unwrap() == expected);
}

#[test]
fn a_lost_device_ends_every_request_with_an_error() {
    let context = context(|_| {});
    let device = context.raw();
    let mut session = session(engine_in(&fixture("builtin/model.gguf"), context));
    for prompt in ["Once upon", "The fox"] {
        session.submit(prompt, &GenerateOptions::default()).unwrap();
    }
    assert!(!session.step().is_empty());
    device.destroy();
    let events = Vec::from_iter((0..8).flat_map(|_| session.step()));
    assert!(session.is_idle() && events.len() == 2 && session.engine().check_device().is_err());
    for (_, event) in events {
        let Event::Finished(Err(error)) = event else { panic!("{event:?}") };
        assert!(error.to_string().contains("was lost"), "{error}");
    }
}

#[test]
fn the_gates_cases_time_their_own_kernels() {
    let is_of_a_type =
        |name: &str| name.starts_with(char::is_uppercase) && !name.starts_with("Q4_0");
    let cases = KernelCase::all_on_gpu().into_iter().filter(|it| it.name().ends_with("/decode"));
    for case in cases.filter(|it| !is_of_a_type(it.name()) && !it.name().starts_with("model")) {
        let on_cpu = EngineOptions { exact: true, ..EngineOptions::default() };
        let expected = case.prepare(&on_cpu).unwrap().run(1).to_vec();
        let mut prepared = case.prepare(&on_gpu()).unwrap();
        let (found, time) = prepared.try_run(2).unwrap();
        assert_close(found, &expected, 1e-3);
        assert!(!time.unwrap().is_zero(), "{}", case.name());
    }
}
