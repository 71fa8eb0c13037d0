use std::ops::ControlFlow;

use serde_json::{Value, json};
use tokscope_engine::{Finish, GenerateOptions, Model, Quant, Sampling, TextStream, Tokenizer};

use crate::{edit_json, fixture, json_fixture, open, scratch_copy, session};

fn expected() -> Value {
    json_fixture("builtin/expected.json")
}

#[test]
fn both_kinds_of_tokenizer_give_the_ids_of_the_tokenizers_library() {
    for tokenizer in [
        Tokenizer::open(fixture("builtin")).unwrap(),
        open("builtin/model.gguf").tokenizer().unwrap(),
    ] {
        for case in expected()["encodings"].as_array().unwrap() {
            assert_eq!(
                json!(tokenizer.encode(case["text"].as_str().unwrap()).unwrap()),
                case["tokens"]
            );
        }
    }
}

#[test]
fn greedy_generation_gives_the_tokens_of_transformers() {
    let (model, expected) = (open("builtin/model.gguf"), &expected()["greedy"]);
    let (mut session, prompt) =
        (session(&model, true, |_| {}), expected["prompt"].as_str().unwrap());
    let mut options = GenerateOptions::default();
    options.sampling = Sampling::greedy();
    let mut streamed = String::new();
    let generation = session.generate(prompt, &options, |token| {
        streamed.push_str(&token.text);
        ControlFlow::Continue(())
    });
    let generation = generation.unwrap();
    assert_eq!(
        (&json!(generation.tokens), generation.finish),
        (&expected["tokens"], Finish::EndToken)
    );
    assert_eq!([&generation.text, &streamed], [&expected["text"]; 2]);

    (options.ignore_eos, options.max_tokens) = (true, 90);
    let longer = session.generate(prompt, &options, |_| ControlFlow::Continue(())).unwrap();
    assert_eq!((longer.tokens.len(), longer.finish), (90, Finish::MaxTokens));
    let cancelled = session.generate(prompt, &options, |_| ControlFlow::Break(())).unwrap();
    assert_eq!((cancelled.tokens.len(), cancelled.finish), (1, Finish::Cancelled));
}

#[test]
fn generation_stops_at_the_end_of_the_context() {
    let folder = scratch_copy("llama-odd");
    edit_json(&folder.path().join("config.json"), |config| {
        config["max_position_embeddings"] = json!(6)
    });
    let mut session = session(&Model::open(folder.path()).unwrap(), false, |_| {});
    let mut options = GenerateOptions::default();
    options.ignore_eos = true;
    let generation = session.generate("1234", &options, |_| ControlFlow::Continue(())).unwrap();
    assert_eq!((generation.tokens.len(), generation.finish), (3, Finish::ContextFull));
}

#[test]
fn streaming_never_splits_a_character() {
    let (tokenizer, text) =
        (Tokenizer::open(fixture("builtin")).unwrap(), "🦊🦊🦊 naïve 東京東京東京.");
    let mut stream = TextStream::new(&tokenizer, &tokenizer.encode("é東東").unwrap()).unwrap();
    let pieces: Vec<_> = tokenizer
        .encode(text)
        .unwrap()
        .into_iter()
        .map(|token| stream.push(token).unwrap())
        .collect();
    assert_eq!(pieces[..4], ["", "", "", "🦊"]);
    assert_eq!(pieces.concat(), text);
    assert_eq!(stream.push(tokenizer.encode("🦊").unwrap()[0]).unwrap(), "");
    assert_eq!(stream.held_back().unwrap(), "\u{fffd}");
}

#[test]
fn a_tokenizer_survives_conversion_to_gguf() {
    let with_bos = json!({
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<|end|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<|end|>": {"id": "<|end|>", "ids": [0], "tokens": ["<|end|>"]}},
    });
    for (key, value, warnings) in [
        ("post_processor", json!(null), 0),
        ("post_processor", with_bos, 0),
        ("normalizer", json!({"type": "Lowercase"}), 1),
    ] {
        let folder = scratch_copy("llama-biased");
        let (file, out) = (folder.path().join("tokenizer.json"), folder.path().join("out.gguf"));
        std::fs::write(&file, std::fs::read(fixture("builtin/tokenizer.json")).unwrap()).unwrap();
        edit_json(&file, |tokenizer| {
            tokenizer[key] = value;
            tokenizer["model"]["merges"] = json!([["a", "b"]]);
            let vocab = tokenizer["model"]["vocab"].as_object_mut().unwrap();
            vocab.retain(|_, id| id.as_u64().unwrap() < 130);
            vocab.insert("ab".into(), json!(130));
        });
        let original = Model::open(folder.path()).unwrap();
        assert_eq!(original.write_gguf(Quant::F16, &out, |_, _| {}).unwrap().len(), warnings);
        let tokens = |model: Model| model.tokenizer().unwrap().encode("Abab12<|end|>ab").unwrap();
        assert_eq!(tokens(Model::open(&out).unwrap()), tokens(original));
    }
}
