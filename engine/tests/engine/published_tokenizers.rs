//! Tokenizers as other programs write them.

use serde_json::{Value, json};
use tempfile::TempDir;
use tokscope_engine::{ChatTemplate, Message, Model, Quant, Tokenizer};

use crate::{converted, fixture, json_fixture, patched, scratch_copy};

/// A model with these files beside it.
fn folder_with(model: &str, files: &Value) -> TempDir {
    let folder = scratch_copy(model);
    for (name, contents) in files.as_object().unwrap() {
        let text = contents.as_str().map_or_else(|| contents.to_string(), String::from);
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

/// A GGUF file of metadata alone. Later tokens score less, and those in brackets are special.
fn gguf(architecture: &str, tokens: &[&str], settings: Value) -> tempfile::NamedTempFile {
    fn encode(value: &Value, is_score: bool) -> (u32, Vec<u8>) {
        match value {
            Value::Bool(flag) => (7, vec![(*flag).into()]),
            Value::Number(_) if is_score => {
                (6, (value.as_f64().unwrap() as f32).to_le_bytes().into())
            }
            Value::Number(_) => (5, (value.as_i64().unwrap() as i32).to_le_bytes().into()),
            Value::String(text) => {
                (8, [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat())
            }
            _ => {
                let items = value.as_array().unwrap().iter().map(|item| encode(item, is_score));
                let (kinds, items): (Vec<_>, Vec<_>) = items.unzip();
                let len = (items.len() as u64).to_le_bytes();
                (9, [&kinds[0].to_le_bytes()[..], &len, &items.concat()].concat())
            }
        }
    }
    let kinds: Vec<_> =
        tokens.iter().map(|it| if it.starts_with(['<', '[']) { 3 } else { 1 }).collect();
    let mut keys = json!({
        "general.architecture": architecture,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.scores": Vec::from_iter((0..tokens.len() as i32).map(|id| -id)),
    });
    let keys = keys.as_object_mut().unwrap();
    keys.extend(settings.as_object().unwrap().clone());
    keys.retain(|_, value| !value.is_null());
    let mut bytes = [&b"GGUF\x03\0\0\0"[..], &[0; 8], &(keys.len() as u64).to_le_bytes()].concat();
    for (key, value) in keys {
        let (kind, value) = encode(value, key.ends_with("scores"));
        bytes.extend([encode(&json!(key), false).1, kind.to_le_bytes().into(), value].concat());
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn spelt(architecture: &str, tokens: &[&str], settings: Value, text: &str) -> String {
    let ids = Tokenizer::open(gguf(architecture, tokens, settings)).unwrap().encode(text).unwrap();
    ids.into_iter().map(|id| tokens[id as usize]).collect::<Vec<_>>().join(" ")
}

fn pieces<'a>(markers: &[&'a str]) -> Vec<&'a str> {
    [&["<unk>", "<s>", "</s>", "▁a", "▁", "a", "\n"], markers].concat()
}

#[test]
fn each_form_of_folder_and_its_gguf_give_the_ids_of_transformers() {
    let expected = json_fixture("tokenizers/expected.json");
    for (name, case) in expected["folders"].as_object().unwrap() {
        let (folder, text) =
            (folder_with("llama3", &case["files"]), case["text"].as_str().unwrap());
        let model = Model::open(folder.path()).unwrap();
        for model in [converted(&model, Quant::F32), model] {
            let tokenizer = model.tokenizer().unwrap();
            let tokens = tokenizer.encode(text).unwrap();
            let turns = [Message::new("user", text)];
            let chat = model.chat_template().unwrap().encode(&turns, &tokenizer).unwrap();
            assert_eq!(
                json!([tokens, tokenizer.decode(&tokens).unwrap(), chat]),
                json!([case["tokens"], case["decoded"], case["chat"]]),
                "{name}, {model:?}"
            );
        }
    }
}

#[test]
fn a_tokenizer_model_gives_the_ids_of_sentencepiece() {
    let config = json!({"tokenizer_class": "LlamaTokenizer", "add_bos_token": true});
    let folder = folder_with("mistral", &json!({"tokenizer_config.json": config}));
    let file = folder.path().join("tokenizer.model");
    let bytes = std::fs::read(fixture("tokenizers/sentencepiece.model")).unwrap();
    std::fs::write(&file, &bytes).unwrap();
    let (tokenizer, expected) =
        (Tokenizer::open(folder.path()).unwrap(), json_fixture("tokenizers/expected.json"));
    let checksums = expected["checksums"]["sentencepiece"].as_str().unwrap();
    for (index, text) in expected["texts"].as_array().unwrap().iter().enumerate() {
        let tokens = format!("{:?}", tokenizer.encode(text.as_str().unwrap()).unwrap());
        let checksum = format!("{:03x}", crc32fast::hash(tokens.as_bytes()) % 4096);
        assert_eq!(checksum, checksums[3 * index..][..3], "{text}");
    }
    std::fs::write(&file, &bytes[..bytes.len() - 9]).unwrap();
    assert!(Tokenizer::open(&file).unwrap_err().to_string().contains("tokenizer.model"));
}

#[test]
fn phi_3_is_known_by_its_architecture_or_markers_and_not_by_its_name() {
    let (text, named) = ("<|user|>\na<|end|>\n", |name| json!({"general.name": name}));
    let few = pieces(&["<|user|>", "<|end|>"]);
    let all = pieces(&["<|user|>", "<|end|>", "<|assistant|>", "<|placeholder1|>"]);
    let stripped = "<s> <|user|> ▁a <|end|>";
    assert_eq!(spelt("phi3", &few, named("Checkpoint 500"), text), stripped);
    assert_eq!(spelt("llama", &all, json!({}), text), stripped);
    assert_eq!(spelt("llama", &few, named("Like Phi-3"), text), "<s> <|user|> ▁ \n a <|end|> ▁ \n");

    let phi_4 = json!({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gpt-4o",
        "tokenizer.ggml.merges": ["a a"]});
    let tokens = ["a", "aa", "Ċ", "<|user|>", "<|end|>"];
    assert_eq!(spelt("phi3", &tokens, phi_4, text), "<|user|> Ċ a <|end|> Ċ");
}

#[test]
fn mistral_gets_the_spaces_that_mistral_common_writes() {
    let tokens = pieces(&["[INST]", "[/INST]"]);
    // As the published templates write a conversation, the newer and the older.
    for text in ["[INST] a[/INST] a</s>[INST]  a[/INST]", "[INST] a[/INST]a</s>[INST]  a[/INST]"] {
        assert_eq!(
            spelt("llama", &tokens, json!({}), text),
            "<s> [INST] ▁a [/INST] ▁a </s> [INST] ▁ ▁a [/INST]"
        );
    }
}

#[test]
fn gemma_needs_no_key_to_go_without_a_space_or_to_begin_with_its_own_token() {
    let tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "▁a", "▁", "a", "<s>"];
    for architecture in ["gemma", "gemma2", "gemma3"] {
        assert_eq!(spelt(architecture, &tokens, json!({}), "a<eos>a a"), "<bos> a <eos> a ▁a");
    }
    let asked = json!({"tokenizer.ggml.add_space_prefix": true});
    assert_eq!(spelt("gemma", &tokens, asked, "a"), "<bos> ▁a");
}

#[test]
fn an_old_file_may_lack_scores_ids_and_the_type_of_its_end_token() {
    let tokens = pieces(&["<|im_end|>"]);
    let settings = json!({
        "tokenizer.ggml.scores": null,
        "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 1, 1],
        "tokenizer.ggml.padding_token_id": -1,
        "tokenizer.chat_template": "{{ bos_token ~ eos_token ~ pad_token }}",
    });
    assert_eq!(spelt("llama", &tokens, settings.clone(), "a<|im_end|>"), "<s> ▁a <|im_end|>");
    let rendered = |settings| ChatTemplate::open(gguf("llama", &tokens, settings))?.render(&[]);
    assert_eq!(rendered(settings).unwrap(), "<s></s>");
    let refused = rendered(json!({"tokenizer.chat_template": "mistral-v7-tekken"})).unwrap_err();
    assert!(refused.to_string().contains("give the template"), "{refused}");
}

#[test]
fn a_file_that_names_no_pre_tokenizer_is_recognised_or_refused() {
    let digits = ["1", "11", "111", "1111"];
    for pre in [Value::Null, json!("default")] {
        let settings = json!({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": pre,
            "tokenizer.ggml.merges": ["1 1", "11 11", "11 1"]});
        for (architecture, markers, expected) in [
            ("qwen2", &[][..], "1 1 1 1"),
            ("mamba", &["<|padding|>"], "1111"),
            ("llama", &["<|begin_of_text|>", "<|start_header_id|>"], "<|begin_of_text|> 111 1"),
            ("phi3", &["<|im_sep|>", "<|dummy_0|>"], "111 1"),
        ] {
            let tokens = [&digits, markers].concat();
            assert_eq!(spelt(architecture, &tokens, settings.clone(), "1111"), expected);
        }
        let refused = Tokenizer::open(gguf("llama", &digits, settings)).unwrap_err();
        assert!(refused.to_string().contains("tokenizer.json"), "{refused}");
    }
}

#[test]
fn a_merge_that_makes_no_token_is_refused() {
    let open = |merge: &str| {
        let settings = json!({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gpt-2",
            "tokenizer.ggml.merges": [merge]});
        Tokenizer::open(gguf("gpt2", &["a", "b", "ab"], settings).path())
    };
    assert!(open("a b").is_ok());
    for merge in ["b a", "ab ab", "ab"] {
        assert!(open(merge).unwrap_err().to_string().contains("damaged"), "{merge}");
    }
}

/// The GGUF file of a model with these files beside it, which must need no embedded tokenizer.
fn exactly_converted(files: &Value) -> Vec<u8> {
    let folder = folder_with("llama3", files);
    let out = folder.path().join("out.gguf");
    let model = Model::open(folder.path()).unwrap();
    let warnings = model.write_gguf(Quant::F32, &out, |_, _| {}).unwrap();
    assert!(!warnings.iter().any(|it| it.contains("embedded")), "{warnings:?}");
    std::fs::read(out).unwrap()
}

fn has_setting(file: &[u8], key: &str, value: &str) -> bool {
    let len = (value.len() as u64).to_le_bytes();
    let entry =
        [b"tokenizer.ggml.", key.as_bytes(), &[8, 0, 0, 0], &len, value.as_bytes()].concat();
    file.windows(entry.len()).any(|window| window == entry)
}

fn saved_files(name: &str) -> Value {
    json_fixture("tokenizers/expected.json")["folders"][name]["files"].take()
}

#[test]
fn a_converted_tokenizer_has_the_name_that_llama_cpp_knows() {
    for (name, key, value) in
        [("Qwen3.5", "pre", "qwen35"), ("Gemma 4", "model", "gemma4"), ("Tekken", "pre", "tekken")]
    {
        assert!(has_setting(&exactly_converted(&saved_files(name)), key, value), "{name}");
    }
    // As DeepSeek V3 and LFM2.5-8B-A1B spell their patterns.
    let deepseek = [
        r"\p{N}{1,3}",
        "[一-龥぀-ゟ゠-ヿ]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ];
    let lfm = [
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s",
    ];
    for (patterns, name) in [(&deepseek[..], "deepseek-v3"), (&lfm, "dbrx")] {
        let split = |it| json!({"type": "Split", "pattern": {"Regex": it}, "behavior": "Isolated", "invert": false});
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let steps: Vec<_> = patterns.iter().map(split).chain([bytes]).collect();
        let mut files = saved_files("named");
        files["tokenizer.json"]["pre_tokenizer"] =
            json!({"type": "Sequence", "pretokenizers": steps});
        assert!(has_setting(&exactly_converted(&files), "pre", name), "{name}");
    }
}

#[test]
fn a_converted_gemma_4_shows_the_markers_of_its_thoughts() {
    let mut files = saved_files("Gemma 4");
    files["tokenizer_config.json"]["soc_token"] = json!("<|channel>");
    let model = Model::from_gguf_bytes("m", exactly_converted(&files)).unwrap();
    let tokenizer = model.tokenizer().unwrap();
    let tokens = tokenizer.encode("<|turn><|channel> a<turn|>").unwrap();
    assert_eq!(tokenizer.decode(&tokens).unwrap(), "<|channel> a");
}

#[test]
fn ends_that_a_file_does_not_declare_are_known_by_their_names() {
    for (name, ends) in [("Gemma 4", "<turn|>"), ("Tekken", "</s>")] {
        let mut files = saved_files(name);
        files["tokenizer_config.json"]["eos_token"] = json!("<s>");
        // As llama.cpp's converter writes it, without our list.
        let file = patched(exactly_converted(&files), b"eos_token_ids", b"eos_token_idz");
        let file = patched(file, b"eot_token_id", b"eot_token_iz");
        let model = Model::from_gguf_bytes("m", file).unwrap();
        let id = model.tokenizer().unwrap().id_of(ends).unwrap();
        assert!(model.stop_tokens().contains(&id), "{name}");
    }
}

#[test]
fn a_tekken_file_needs_no_settings_and_a_damaged_one_is_refused() {
    let whole = saved_files("Tekken")["tekken.json"].take();
    let template = "{{ bos_token }}{{ eos_token }}";
    let folder =
        folder_with("llama3", &json!({"tekken.json": whole, "chat_template.jinja": template}));
    assert_eq!(ChatTemplate::open(folder.path()).unwrap().render(&[]).unwrap(), "<s></s>");
    for (pointer, value) in [
        ("/config/default_vocab_size", json!(1)),
        ("/config/default_vocab_size", json!(u64::MAX)),
        ("/config/default_num_special_tokens", json!(2)),
        ("/config/pattern", json!("(")),
        ("/vocab/0/token_bytes", json!("")),
        ("/vocab/0/token_bytes", json!("é")),
        ("/vocab/0/token_bytes", whole["vocab"][1]["token_bytes"].clone()),
        ("/vocab", Value::Null),
    ] {
        let mut damaged = whole.clone();
        *damaged.pointer_mut(pointer).unwrap() = value;
        let folder = folder_with("llama3", &json!({"tekken.json": damaged}));
        let message = Tokenizer::open(folder.path()).unwrap_err().to_string();
        assert!(message.contains("tekken.json") && message.contains("damaged"), "{message}");
    }
}

#[test]
fn a_vocab_json_is_cut_as_its_model_is_and_not_as_its_class_says() {
    let tokens = |model_type: &str| {
        let files = json!({
            "config.json": {"model_type": model_type},
            "tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer"},
            // The letter x, and the two bytes of a combining accent.
            "vocab.json": {"x": 0, "Ì": 1, "ģ": 2, "xÌ": 3},
            "merges.txt": "x Ì",
        });
        Tokenizer::open(folder_with("llama3", &files).path())?.encode("x\u{301}")
    };
    assert_eq!(tokens("qwen3_next").unwrap(), [0, 1, 2]);
    assert_eq!(tokens("qwen3_5").unwrap(), [3, 2]);
    assert!(tokens("granite").unwrap_err().to_string().contains("tokenizer.json"));
}
