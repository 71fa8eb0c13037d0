use serde_json::{Value, json};
use tokscope_engine::{Model, Quant, TextStream, Tokenizer};

use crate::{edit_json, fixture, json_fixture, patched, scratch_copy};

fn texts(expected: &Value) -> impl Iterator<Item = &str> {
    expected["texts"].as_array().unwrap().iter().map(|text| text.as_str().unwrap())
}

fn tokenizer(name: &str) -> Tokenizer {
    Tokenizer::open(fixture(&format!("tokenizers/{name}.gguf"))).unwrap()
}

#[test]
fn gguf_tokenizers_give_the_ids_of_tokenizers_and_sentencepiece() {
    let expected = json_fixture("tokenizers/expected.json");
    for (name, checksums) in expected["checksums"].as_object().unwrap() {
        let tokenizer = tokenizer(name);
        for (index, text) in texts(&expected).enumerate() {
            let tokens = format!("{:?}", tokenizer.encode(text).unwrap());
            let checksum = format!("{:03x}", crc32fast::hash(tokens.as_bytes()) % 4096);
            assert_eq!(checksum, checksums.as_str().unwrap()[3 * index..][..3], "{name} {text:?}");
        }
    }
}

#[test]
fn pieces_stream_back_whole_characters_and_every_space() {
    let (expected, tokenizer) =
        (json_fixture("tokenizers/expected.json"), tokenizer("sentencepiece"));
    for text in texts(&expected).filter(|text| !text.contains('<')) {
        let tokens = tokenizer.encode(text).unwrap();
        let mut stream = TextStream::new(&tokenizer, &tokens[..1]).unwrap();
        let pieces: String = tokens[1..].iter().map(|&token| stream.push(token).unwrap()).collect();
        assert_eq!([pieces, tokenizer.decode(&tokens).unwrap()], [text; 2]);
    }
}

#[test]
fn the_bytes_of_tokens_join_into_their_text() {
    let expected = json_fixture("tokenizers/expected.json");
    for (name, prefix) in [("sentencepiece", " "), ("llama-bpe", ""), ("gemma4", "")] {
        let tokenizer = tokenizer(name);
        for text in texts(&expected).filter(|text| !text.contains('<')).take(300) {
            let tokens = tokenizer.encode_plain(text).unwrap().into_iter();
            let bytes = tokens.flat_map(|token| tokenizer.bytes_of(token)).collect();
            assert_eq!(String::from_utf8(bytes).unwrap(), format!("{prefix}{text}"));
        }
        assert_eq!(tokenizer.bytes_of(tokenizer.id_of("</s>").unwrap()), b"</s>");
    }
}

#[test]
fn a_damaged_tokenizer_json_is_refused() {
    let (folder, whole) = (tempfile::tempdir().unwrap(), json_fixture("builtin/tokenizer.json"));
    let with = |pointer: &str, value: Value| {
        let mut changed = whole.clone();
        *changed.pointer_mut(pointer).unwrap() = value;
        changed.to_string()
    };
    let longest = whole["model"]["vocab"].as_object().unwrap().keys().max_by_key(|it| it.len());
    let undefined = json!({"type": "TemplateProcessing", "pair": [], "special_tokens": {},
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}]});
    for text in [
        r#"{"decoder": {"type": "Byte"#.into(),
        with("/model/merges", json!([[longest, longest]])),
        with("/model/continuing_subword_prefix", json!("####")),
        with("/normalizer", json!({"type": "Sequence", "normalizers": [{"type": "Precompiled"}]})),
        with("/post_processor", undefined),
    ] {
        std::fs::write(folder.path().join("tokenizer.json"), text).unwrap();
        assert!(Tokenizer::open(folder.path()).unwrap_err().to_string().contains("tokenizer.json"));
    }
}

#[test]
fn a_file_decides_on_its_beginning_token_and_an_unknown_splitter_is_refused() {
    let original = std::fs::read(fixture("builtin/model.gguf")).unwrap();
    let with = |old: &[u8], new: &[u8]| {
        Model::from_gguf_bytes("m", patched(original.clone(), old, new)).unwrap().tokenizer()
    };
    let off = b"add_bos_token\x07\0\0\0\0";
    assert_eq!(with(off, off).unwrap().first_token(), None);
    assert_eq!(with(off, b"add_bos_token\x07\0\0\0\x01").unwrap().first_token(), Some(0));
    let message = with(b"smollm", b"novel1").unwrap_err().to_string();
    assert!(message.contains("\"novel1\"") && message.contains("tokenizer.json"), "{message}");
}

#[test]
fn a_sentencepiece_tokenizer_json_keeps_its_ids_in_gguf() {
    let bytes =
        "é🦊\u{301}\n\t-<x>[P]0123456789ABCDEF".bytes().map(|byte| format!("<0x{byte:02X}>"));
    let words = ["<unk>", "<s>", "▁", "a", "b", "▁a", "ab", "▁ab"].map(String::from);
    let vocab: serde_json::Map<_, _> =
        words.into_iter().chain(bytes).zip((0..).map(Value::from)).collect();
    let prepend = json!({"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]});
    let first_only =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    for (key, step, merges, warnings) in [
        ("normalizer", &prepend, json!([["a", "b"], ["▁", "a"], ["▁", "ab"], ["▁a", "b"]]), 0),
        ("pre_tokenizer", &first_only, json!(["▁ a", "a b", "▁a b"]), 1),
    ] {
        let folder = scratch_copy("mistral");
        let (file, out) = (folder.path().join("tokenizer.json"), folder.path().join("out.gguf"));
        std::fs::write(&file, "{}").unwrap();
        edit_json(&file, |tokenizer| {
            let added = |id: usize, text| {
                json!({"id": id, "content": text, "special": true, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false})
            };
            tokenizer["added_tokens"] = json!([added(0, "<unk>"), added(1, "<s>")]);
            tokenizer["model"] = json!({"type": "BPE", "byte_fallback": true, "unk_token": "<unk>", "vocab": vocab, "merges": merges});
            tokenizer[key] = step.clone();
        });
        let original = Model::open(folder.path()).unwrap();
        let found = original.write_gguf(Quant::F16, &out, |_, _| {}).unwrap();
        assert_eq!(
            found.iter().filter(|it| it.contains("tokenizer.json")).count(),
            warnings,
            "{found:?}"
        );
        let tokens = |model: Model| model.tokenizer().unwrap().encode(" abab<s>a é🦊 ab").unwrap();
        assert_eq!(tokens(Model::open(&out).unwrap()), tokens(original));
    }
}
