use super::*;

fn listed(names: &str) -> Vec<String> {
    names.split_whitespace().map(String::from).collect()
}

fn choice(names: &str, quant: Option<&str>) -> Result<Choice> {
    choose(&listed(names), quant, &|name| Ok(name.into()))
}

#[track_caller]
fn gives(names: &str, quant: Option<&str>, parts: &str) {
    assert_eq!(choice(names, quant).unwrap(), Choice::Gguf(listed(parts)));
}

#[test]
fn a_type_selects_only_its_own_file() {
    let parts = "Q8_0/m-Q8_0-00001-of-00002.gguf Q8_0/m-Q8_0-00002-of-00002.gguf";
    let names =
        &format!("m-BF16.gguf m-f16.gguf mmproj-f16.gguf m.Q4_0_4_4.gguf m.q4_0.gguf {parts}");
    gives(names, Some("F16"), "m-f16.gguf");
    gives(names, Some("Q4_0"), "m.q4_0.gguf");
    gives(names, Some("Q8_0"), parts);
    assert!(choice(names, Some("Q6_K")).is_err() && choice(names, None).is_err());
    gives("._a.gguf a.gguf", None, "a.gguf");
    let pickle = choice("adapter_model.safetensors pytorch_model.bin", None);
    assert_eq!(pickle.unwrap(), Choice::Checkpoint(Format::Pickle));
    let checkpoint = choice(&format!("{names} model.safetensors"), Some("Q6_K"));
    assert_eq!(checkpoint.unwrap(), Choice::Checkpoint(Format::Safetensors));
}

#[test]
fn a_type_is_found_in_any_spelling_but_not_in_the_name_of_its_source() {
    let names = "qwen-fp16.gguf qwen.FP32.gguf qwen-bfloat16.gguf qwen-q4km.gguf";
    gives(names, Some("F16"), "qwen-fp16.gguf");
    gives(names, Some("F32"), "qwen.FP32.gguf");
    gives(names, Some("BF16"), "qwen-bfloat16.gguf");
    gives(names, Some("Q4_K_M"), "qwen-q4km.gguf");
    gives("m-f16.gguf m-bf16.gguf", Some("FP16"), "m-f16.gguf");
    assert!(choice("m-fp16.Q4_0.gguf m-fp16.Q8_0.gguf", Some("F16")).is_err());
    gives("m-qat-q4_0-f16.gguf m-qat-q4_0-Q4_0.gguf", Some("Q4_0"), "m-qat-q4_0-Q4_0.gguf");
    gives("m-qat-q4_0-f16.gguf m-qat-q4_0-Q4_0.gguf", Some("F16"), "m-qat-q4_0-f16.gguf");
}

#[test]
fn side_files_are_not_the_model() {
    let model = "a-model-with-a-long-name-Q8_0.gguf";
    for side in listed(
        "eagle3-m-Q8_0.gguf mtp-m-Q8_0.gguf dflash-m-Q8_0.gguf dspark-m-Q8_0.gguf m-mtp-Q8_0.gguf \
         m-Q8_0-MTP.gguf MTP/m-Q8_0.gguf m-draft-Q8_0.gguf MMPROJ-Q8_0.gguf m.mmproj-Q8_0.gguf \
         imatrix.gguf imatrix_unsloth.gguf m-Q8_0.imatrix.gguf ggml-vocab-m.gguf mtp.safetensors",
    ) {
        gives(&format!("{side} {model}"), None, model);
        gives(&format!("{side} {model}"), Some("Q8_0"), model);
    }
    assert!(choice("mtp-m-Q8_0.gguf m-Q4_0.gguf m-f16.gguf", Some("Q8_0")).is_err());
    let alone = choice("eagle3-m-f16.gguf", None).unwrap_err().to_string();
    assert!(alone.contains("side files") && alone.contains("eagle3-m-f16.gguf"), "{alone}");
    for whole in listed("m-MTP-Q8_0.gguf m-imatrix-Q8_0.gguf m-Q8_0-imatrix.gguf smtp-m-Q8_0.gguf")
    {
        gives(&format!("{whole} mmproj-f16.gguf"), Some("Q8_0"), &whole);
    }
}

#[test]
fn only_types_that_never_run_are_refused_by_name() {
    let refused = |name: &String| unsupported_label(name).is_some();
    let never = "m.i1-iq1_m.gguf m-nvfp4.gguf m-TQ1_0.gguf m-Q4_0_4_8.gguf \
                 x/m-UD-IQ1_S-00001-of-00002.gguf";
    assert!(listed(never).iter().all(refused));
    let may = "m-IQ4_XS.gguf m-Q4_0.gguf m-MXFP4_MOE.gguf m-mxfp4-Q8_0.gguf m-Q2_K.gguf m.gguf \
               m-IQ2_XXS.gguf m.i1-iq3_m.gguf m-mxfp4.gguf";
    assert!(!listed(may).iter().any(refused));
}

#[test]
fn weights_are_found_under_every_name_that_transformers_gives_them() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    let needed = |names: &str| {
        let names = listed(names);
        let find = |name: &str| Ok(folder.path().join(name));
        let Choice::Checkpoint(format) = choose(&names, None, &find)? else { panic!("{names:?}") };
        anyhow::Ok(Vec::from_iter(format.weight_files(&names, &find)?).join(" "))
    };
    for (names, file) in [
        ("model.fp16.safetensors model.safetensors", "model.safetensors"),
        ("consolidated.safetensors model.fp16.safetensors", "model.fp16.safetensors"),
        ("consolidated.safetensors weights.safetensors", "weights.safetensors"),
        ("consolidated.safetensors pytorch_model.bin", "pytorch_model.bin"),
        ("pytorch_model.fp16.bin training_args.bin", "pytorch_model.fp16.bin"),
    ] {
        assert_eq!(needed(names).unwrap(), file);
    }
    let shards = "model.fp16-00001-of-00002.safetensors model.fp16-00002-of-00002.safetensors";
    let [a, b] = &listed(shards)[..] else { panic!() };
    let index = "model.safetensors.index.fp16.json";
    write(index, &serde_json::json!({"weight_map": {"a": a, "b": b}}).to_string());
    assert_eq!(needed(&format!("{index} consolidated.safetensors {shards}")).unwrap(), shards);
    assert!(needed(&format!("{index} {a}")).unwrap_err().to_string().contains(b));
    assert!(needed("pytorch_model.fp16.bin pytorch_model.bf16.bin").is_err());

    write(CONFIG, r#"{"transformers_weights": "hf/w.safetensors"}"#);
    for others in ["", "model.safetensors", "pytorch_model.bin"] {
        let names = format!("config.json hf/w.safetensors {others}");
        assert_eq!(needed(&names).unwrap(), "hf/w.safetensors");
    }
}
