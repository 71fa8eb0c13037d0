use std::ops::ControlFlow;

use serde_json::json;
use tokscope_engine::{Error, Finish, GenerateOptions, Message, Sampling, Tokenizer};

use crate::{edit_json, fixture, json_fixture, open, session};

/// Three windows long.
const LEN: usize = 70_000;

#[test]
fn a_long_text_has_the_tokens_that_the_library_gives_it_whole() {
    let awkward = json_fixture("tokenizers/expected.json");
    let awkward: String =
        awkward["texts"].as_array().unwrap().iter().flat_map(|it| it.as_str()).collect();
    let texts = [
        awkward.repeat(LEN / awkward.len() + 1),
        format!("x{}", "1".repeat(LEN)),
        format!("the{}\n the", " ".repeat(LEN)),
        format!("{0}</s>{1}{0}", "東京".repeat(4000), " ".repeat(LEN / 4)),
    ];
    let digits = json!({"type": "Split", "pattern": {"Regex": r"\d{1,3}|\s*\n|\s+(?!\S)"},
        "behavior": "Isolated", "invert": false});
    let spaces =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    let words =
        ["<unk>", "</s>", "1", "11", "1111", " ", "  ", "▁", "▁▁", "▁1", "t", "h", "th", "\n"];
    for pre_tokenizer in [digits, spaces] {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("tokenizer.json");
        std::fs::write(&file, "{}").unwrap();
        edit_json(&file, |it| {
            let vocab: serde_json::Map<_, _> =
                words.iter().zip(0..).map(|(word, id)| (word.to_string(), json!(id))).collect();
            let merges = [["▁", "1"], ["1", "1"], ["11", "11"], [" ", " "], ["▁", "▁"], ["t", "h"]];
            it["model"] =
                json!({"type": "BPE", "unk_token": "<unk>", "vocab": vocab, "merges": merges});
            it["added_tokens"] = json!([{"id": 1, "content": "</s>", "special": true,
                "normalized": false, "single_word": false, "lstrip": false, "rstrip": true}]);
            it["pre_tokenizer"] = pre_tokenizer;
            it["post_processor"] =
                json!({"type": "BertProcessing", "cls": ["t", 10], "sep": ["h", 11]});
        });
        let library = tokenizers::Tokenizer::from_file(&file).unwrap();
        let tokenizer = Tokenizer::open(&file).unwrap();
        for text in &texts {
            let expected = library.encode_fast(text.as_str(), true).unwrap();
            assert!(tokenizer.encode(text).unwrap() == expected.get_ids(), "{text:.9}");
        }
    }
}

#[test]
fn a_text_is_read_no_further_than_its_limit_needs() {
    let tokenizer = Tokenizer::open(fixture("tokenizers/sentencepiece.gguf")).unwrap();
    let text = "the ".repeat(LEN);
    let tokens = tokenizer.encode(&text).unwrap();
    assert!(tokenizer.decode(&tokens).unwrap() == text);
    assert!(tokenizer.encode_within(&text, tokens.len()).unwrap() == tokens);
    assert!(tokenizer.encode_within(&text, tokens.len() - 1).is_err());

    let mut session = session(&open("builtin/model.gguf"), false, |_| {});
    let (huge, options) = ("1234567,".repeat(2 << 20), GenerateOptions::default());
    let messages = [Message::new("user", &huge)];
    for refused in [session.submit(&*huge, &options), session.submit(&messages[..], &options)] {
        assert!(matches!(refused, Err(Error::ContextFull { needed: ..LEN, .. })), "{refused:?}");
    }
}

#[test]
fn a_stop_string_may_be_the_name_of_a_special_token() {
    let expected = &json_fixture("builtin/expected.json")["greedy"];
    let mut session = session(&open("builtin/model.gguf"), true, |_| {});
    let mut options = GenerateOptions::default();
    (options.sampling, options.ignore_eos) = (Sampling::greedy(), true);
    options.stop = vec!["<|end|>".into()];
    let prompt = expected["prompt"].as_str().unwrap();
    let generation = session.generate(prompt, &options, |_| ControlFlow::Continue(())).unwrap();
    assert_eq!(
        json!([generation.tokens, generation.text]),
        json!([expected["tokens"], expected["text"]])
    );
    assert_eq!(generation.finish, Finish::StopString);
}
