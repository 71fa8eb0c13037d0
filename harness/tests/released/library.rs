//! What the signatures in `api.rs` cannot hold: defaults, names, and the two crates at work.

use std::ops::ControlFlow;

use serde_json::json;
use tokscope::{Check, Precision, Trace, TraceWriter, Verifier, diff};
use tokscope_engine::{
    DType, Engine, EngineOptions, Family, Feed, Finish, GenerateOptions, Hook, KvType, Logits,
    Model, Point, Quant, Sampling, Session, SessionOptions,
};

use crate::support::{Folder, fixture};

fn options() -> EngineOptions {
    let mut options = EngineOptions::default();
    options.exact = true;
    options.threads = 1;
    options
}

#[test]
fn names_are_parsed_and_written_as_they_were() {
    fn round_trip<T: std::str::FromStr + ToString>(names: &str) {
        for name in names.split(' ') {
            assert_eq!(name.parse::<T>().ok().map(|it| it.to_string()).as_deref(), Some(name));
        }
    }
    round_trip::<Quant>(
        "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S \
         Q5_K_M Q6_K IQ4_NL IQ4_XS",
    );
    round_trip::<KvType>("f32 f16 q8_0 tq1 tq2 tq3 tq4 tq1-ip tq2-ip tq3-ip tq4-ip");
    round_trip::<Precision>("f64 f32 f16 bf16 int8 f16-cache llama.cpp");
    assert_eq!(DType::IQ4_XS.to_string(), "IQ4_XS");
    use Finish::*;
    assert_eq!(
        json!([
            EndToken,
            StopString,
            MaxTokens,
            ContextFull,
            Cancelled,
            KvType::Tq4Ip,
            Check::Reference,
            Check::Kernel
        ]),
        json!([
            "end_token",
            "stop_string",
            "max_tokens",
            "context_full",
            "cancelled",
            "tq4-ip",
            "reference",
            "kernel"
        ])
    );
    use Family::*;
    assert_eq!(
        json!([Llama, Qwen2, Qwen3, Phi3, Gemma, Gemma2, Gemma3, Qwen3Moe, Mamba, Jamba]),
        json!([
            "llama", "qwen2", "qwen3", "phi3", "gemma", "gemma2", "gemma3", "qwen3moe", "mamba",
            "jamba"
        ])
    );
}

#[test]
fn defaults_are_as_they_were() {
    let engine = EngineOptions::default();
    assert_eq!((engine.exact, engine.kv_type), (false, KvType::F16));
    assert_eq!(SessionOptions::default().max_batch, 16);
    let GenerateOptions { max_tokens, ignore_eos, sampling, .. } = GenerateOptions::default();
    assert_eq!((max_tokens, ignore_eos), (256, false));
    let Sampling { temperature, top_k, top_p, min_p, repetition_penalty, .. } = sampling;
    assert_eq!((temperature, top_k, top_p, min_p, repetition_penalty), (0.8, 40, 0.95, 0.0, 1.0));
}

#[test]
fn a_session_generates() {
    let model = Model::open(fixture("builtin/model.gguf")).unwrap();
    let engine = Engine::new(&model, &options()).unwrap();
    let mut session =
        Session::new(engine, model.tokenizer().unwrap(), &SessionOptions::default()).unwrap();
    let mut request = GenerateOptions::default();
    request.max_tokens = 2;
    request.sampling = Sampling::greedy();
    let generation =
        session.generate("Once upon", &request, |_| ControlFlow::Continue(())).unwrap();
    assert_eq!((generation.text.as_str(), generation.finish), (" a time", Finish::MaxTokens));
}

#[test]
fn a_fault_is_traced_and_located() {
    let (folder, model) = (Folder::new(), Model::open(fixture("llama-biased")).unwrap());
    let mut engine = Engine::new(&model, &options()).unwrap();
    let mut record = |name: &str, faulty: Option<Hook>| {
        let (tokens, mut cache) = ([3, 1, 4, 1, 5], engine.new_cache());
        let mut writer = TraceWriter::create(folder.path(name), &tokens, Precision::F32).unwrap();
        let hooks = |hook: Hook, rows: &mut [f32]| {
            if Some(hook) == faulty {
                rows.iter_mut().for_each(|value| *value *= 1.5);
            }
            writer.append(hook, model.config().width(hook.point()), rows).unwrap();
        };
        engine
            .step_with_hooks(&mut [Feed::new(&mut cache, &tokens).logits(Logits::All)], hooks)
            .unwrap();
        writer.finish().unwrap();
        Trace::open(folder.path(name)).unwrap()
    };
    let (good, bad) = (record("good", None), record("bad", Some(Point::FfnUp.at(1))));
    let verifier = Verifier::new(&model).options(options());
    verifier.assert_passes(&good);
    for report in [verifier.check(&bad).unwrap(), diff(&good, &bad, None).unwrap()] {
        assert!(!report.passed());
        assert_eq!(
            (report.failures()[0].hook.as_str(), report.failures()[0].token),
            ("layers.1.ffn_up", 0)
        );
    }
}
