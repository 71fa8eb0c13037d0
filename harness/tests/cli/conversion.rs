//! `verify --base`: what a conversion may change, and what it may not.

use safetensors::tensor::{SafeTensors, TensorView};
use serde_json::{Value, json};

use crate::support::{Sandbox, fixture};

const TEMPLATE: &str =
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|turn|>";

fn edit_json(sandbox: &Sandbox, name: &str, change: impl FnOnce(&mut Value)) {
    let mut value = serde_json::from_str(&sandbox.read(name)).unwrap();
    change(&mut value);
    sandbox.write(name, value.to_string());
}

/// The built-in model's tokenizer with two more special tokens, in the place of two rare bytes.
fn add_tokenizer(sandbox: &Sandbox, folder: &str) {
    let name = format!("{folder}/tokenizer.json");
    sandbox.write(&name, std::fs::read(fixture("builtin/tokenizer.json")).unwrap());
    edit_json(sandbox, &name, |tokenizer| {
        for (id, text) in [(100, "<|turn|>"), (101, "<|tool|>")] {
            let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
            vocabulary.retain(|_, found| *found != id);
            vocabulary.insert(text.into(), id.into());
            let mut token = tokenizer["added_tokens"][0].clone();
            (token["id"], token["content"]) = (id.into(), text.into());
            tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
        }
    });
    let settings = json!({"chat_template": TEMPLATE, "eos_token": "<|end|>"});
    sandbox.write(&format!("{folder}/tokenizer_config.json"), settings.to_string());
    set_end_tokens(sandbox, folder, &[0, 101]);
}

fn set_end_tokens(sandbox: &Sandbox, folder: &str, ids: &[u32]) {
    for file in ["config.json", "generation_config.json"] {
        edit_json(sandbox, &format!("{folder}/{file}"), |it| it["eos_token_id"] = json!(ids));
    }
}

/// Verifies the folder `m` against `base`, which start out alike.
fn after(change: impl FnOnce(&Sandbox), status: i32) -> Value {
    let (sandbox, trace) = (Sandbox::new(), fixture("traces/llama-biased.safetensors"));
    for folder in ["m", "base"] {
        sandbox.copy_fixture("llama-biased", folder);
        add_tokenizer(&sandbox, folder);
    }
    change(&sandbox);
    sandbox.json(&["verify", "-m", "m", "--base", "base", "--reference", &trace], status)
}

fn unmark(sandbox: &Sandbox, id: u32) {
    edit_json(sandbox, "m/tokenizer.json", |it| {
        it["added_tokens"].as_array_mut().unwrap().retain(|token| token["id"] != id);
    });
}

fn set_setting(sandbox: &Sandbox, key: &str, value: Value) {
    edit_json(sandbox, "m/tokenizer_config.json", |it| it[key] = value);
}

#[test]
fn a_conversion_that_breaks_text_or_chat_fails() {
    let swap_letters = |it: &mut Value| {
        let vocabulary = &mut it["model"]["vocab"];
        (vocabulary["Y"], vocabulary["Z"]) = (vocabulary["Z"].clone(), vocabulary["Y"].clone());
    };
    let other_end = |it: &Sandbox| {
        set_setting(it, "eos_token", json!("<|tool|>"));
        set_end_tokens(it, "m", &[101]);
    };
    type Change<'a> = &'a dyn Fn(&Sandbox);
    let cases: [(Change, _, _); 10] = [
        (&|it| it.write("m/tokenizer.json", "{}"), "tokenizer", "tokenizer.json"),
        (&|it| unmark(it, 100), "tokenizer", "a chat gets other tokens"),
        (
            &|it| edit_json(it, "m/tokenizer.json", swap_letters),
            "tokenizer",
            r#"is "Z" in one and "Y" in the other"#,
        ),
        (
            &|it| edit_json(it, "m/tokenizer.json", |it| it["model"]["merges"] = json!([])),
            "tokenizer",
            "a text gets other",
        ),
        (
            &|it| set_setting(it, "chat_template", json!("{{ 'Bot:' }}")),
            "chat_template",
            r#"writes "Bot:""#,
        ),
        (
            &|it| set_setting(it, "chat_template", Value::Null),
            "chat_template",
            "the model has none",
        ),
        (&|it| set_setting(it, "chat_template", json!("{% if")), "chat_template", "fails where"),
        (&|it| set_setting(it, "eos_token", json!("<|turn|>")), "end_tokens", "ends only at"),
        (&other_end, "end_tokens", "would not stop"),
        (&|it| set_end_tokens(it, "m", &[0, 101, 14]), "end_tokens", "stop at ordinary text"),
    ];
    for (change, part, words) in cases {
        let report = after(change, 1);
        let cause = report["first_failure"]["cause"].as_str().unwrap();
        assert!(report["failures"] == json!([part]) && cause.contains(words), "{cause}");
        assert!(!cause.contains("--template"), "{cause}");
    }
}

#[test]
fn a_difference_that_no_chat_meets_is_a_note() {
    let healthy = after(|_| (), 0);
    assert_eq!((&healthy["notes"], &healthy["partial"]), (&json!([]), &json!(false)));
    let respaced = TEMPLATE.replace("{{ m.role }}", "{{m['role']}}");
    assert_eq!(
        after(|it| set_setting(it, "chat_template", json!(respaced)), 0)["notes"],
        json!([])
    );
    for (old, new) in [
        ("m.content", "m.content|trim"),
        ("%}<|turn|>{{", "%}{{ '<|turn|>' if add_generation_prompt }}{{"),
    ] {
        let changed = json!(TEMPLATE.replace(old, new));
        let report = after(|it| set_setting(it, "chat_template", changed), 0);
        assert!(report["notes"].to_string().contains("a finished chat"), "{new}");
    }
    assert!(after(|it| unmark(it, 101), 0)["notes"].to_string().contains("<|tool|>"));
    assert!(
        after(|it| set_end_tokens(it, "m", &[0]), 0)["notes"].to_string().contains("still ends")
    );
    let without = after(|it| std::fs::remove_file(it.path("base/tokenizer.json")).unwrap(), 0);
    assert!(without["unchecked"].to_string().contains("were not compared"));
}

#[test]
fn an_embedding_may_lose_or_gain_padding_rows_but_no_token() {
    let sandbox = Sandbox::new();
    ["short", "long"].iter().for_each(|folder| sandbox.copy_fixture("llama-biased", folder));
    let bytes = std::fs::read(sandbox.path("long/model.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let trimmed = file.iter().map(|(name, view)| match view.shape() {
        &[131, width] => {
            let data = &view.data()[..view.data().len() / 131 * 120];
            (name, TensorView::new(view.dtype(), vec![120, width], data).unwrap())
        }
        _ => (name, view),
    });
    sandbox.write("short/model.safetensors", safetensors::serialize(trimmed, None).unwrap());
    edit_json(&sandbox, "short/config.json", |it| it["vocab_size"] = json!(120));
    let verify = |model: &str, base: &str| {
        sandbox.run_line(&format!("trace -m {model} --exact --tokens 1,2,3 -o t")).with_status(0);
        sandbox.run_line(&format!("verify -m {model} --base {base} --reference t"))
    };
    for (model, base) in [("short", "long"), ("long", "short")] {
        let out = verify(model, base).with_status(0).out;
        assert!(out.contains("taken for padding") && out.contains("PASS in part"), "{out}");
        assert!(out.contains("logits 0 for"), "{out}");
    }
    add_tokenizer(&sandbox, "long");
    verify("short", "long").refused_for("only one has token 120");
}

#[test]
fn llama_cpps_file_with_an_importance_matrix_passes_until_it_is_damaged() {
    let (sandbox, base) = (Sandbox::new(), fixture("imatrix/F16.gguf"));
    let healthy = std::fs::read(fixture("imatrix/Q4_0.gguf")).unwrap();
    let model = tokscope::engine::Model::open(fixture("imatrix/Q4_0.gguf")).unwrap();
    let matrix = model.weight("layers.0.ffn_up".parse().unwrap()).unwrap();
    let start = healthy.windows(matrix.row(0).len()).position(|it| it == matrix.row(0)).unwrap();
    // A block of Q4_0 is an f16 scale and 16 bytes of codes.
    let verify = |blocks: &[usize], factor: f32, status| {
        let mut bytes = healthy.clone();
        for block in blocks {
            let scale = bytes[start + 18 * block..].first_chunk_mut().unwrap();
            *scale = half::f16::from_f32(half::f16::from_le_bytes(*scale).to_f32() * factor)
                .to_le_bytes();
        }
        sandbox.write("m.gguf", bytes);
        sandbox.run_line("trace -m m.gguf --exact --tokens 1,2,3 -o t").with_status(0);
        sandbox.json(&["verify", "-m", "m.gguf", "--base", &base, "--reference", "t"], status)
    };
    verify(&[], 1.0, 0);
    let all = Vec::from_iter(0..matrix.size_bytes() / 18);
    let last_of_each_row = Vec::from_iter(all.iter().copied().skip(2).step_by(3));
    for (blocks, factor) in [
        (&[7][..], 0.0),
        (&[7], -1.0),
        (&[7], 4.0),
        (&all, 0.97),
        (&all, 1.07),
        (&last_of_each_row, 0.5),
    ] {
        assert_eq!(verify(blocks, factor, 1)["failures"], json!(["layers.0.ffn_up"]), "{factor}");
    }
}
