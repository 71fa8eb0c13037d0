//! `--device gpu`, on whatever adapter the machine has. Without a GPU, that is lavapipe.

use rayon::prelude::*;
use serde_json::{Value, json};
use tokscope::engine::{Family, Model};

use crate::support::{Finished, Sandbox, finish, fixture};

const SHADERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../engine/src/kernels/gpu/shaders");

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn verify(model: &str, trace: &str) -> String {
    let trace = fixture(&format!("traces/{trace}.safetensors"));
    format!("verify -m {} --reference {trace} --device gpu", fixture(model))
}

fn is_emulated(sandbox: &Sandbox) -> bool {
    sandbox.json(&["devices"], 0)["devices"][1]["emulated"].as_bool().unwrap()
}

#[test]
fn every_familys_fixture_passes() {
    let traces = std::fs::read_dir(fixture("traces")).unwrap();
    let names =
        traces.map(|it| it.unwrap().path().file_stem().unwrap().to_str().unwrap().to_owned());
    let mut pairs = Vec::from_iter(names.map(|name| (name.clone(), name)));
    pairs.retain(|(model, _)| std::path::Path::new(&fixture(model)).is_dir());
    pairs.push(("llama-mixed.gguf".into(), "llama-mixed".into()));
    let families = pairs.par_iter().map(|(model, trace)| {
        let report = Sandbox::new().json(&words(&verify(model, trace)), 0);
        assert_eq!(json!([report["verdict"], report["device"]]), json!(["pass", "gpu:0"]));
        assert!(!report["unchecked"].to_string().contains("GPU"), "{model}");
        let notes = report["notes"].to_string();
        assert!(!notes.contains("other bits"), "{model}: {notes}");
        assert_eq!(notes.contains("run on the CPU"), model == "deepseek4", "{model}: {notes}");
        Model::open(fixture(model)).unwrap().config().family
    });
    let families: Vec<Family> = families.collect();
    assert_eq!(Family::ALL.iter().find(|it| !families.contains(it)), None);
}

fn with_edited_shader(line: &str, file: &str, old: &str, new: &str) -> Finished {
    let sandbox = Sandbox::new();
    let text = std::fs::read_to_string(format!("{SHADERS}/{file}.wgsl")).unwrap();
    assert_eq!(text.matches(old).count(), 1, "{file}: {old}");
    sandbox.write(&format!("shaders/{file}.wgsl"), text.replace(old, new));
    finish(sandbox.command(&words(line)).env("TOKSCOPE_SHADERS", "shaders"))
}

#[test]
fn faults_in_the_shaders_are_located() {
    #[rustfmt::skip]
    let faults = [
        ("rows", "select(-sine, sine, is_second)", "select(sine, -sine, is_second)", "qwen2", "layers.0.q_rope", ""),
        ("attention", "min(slot + 1u - page * PAGE, PAGE)", "min(max(slot, 1u) - page * PAGE, PAGE)", "qwen2", "layers.0.attn", ""),
        ("matvec", "other < LANES", "other + 1u < max(LANES, 2u)", "qwen2", "layers.0.q", ""),
        ("matvec", "min(first + token, last)", "min(first + token % 2u, last)", "lfm2", "layers.0.conv_b", "only in steps of a few tokens"),
        ("matmul", "fma(w[3], x.wwww", "fma(w[3], x.zzzz", "lfm2", "layers.0.conv_b", ""),
        ("routing", "weight / total * how.scale", "weight * how.scale", "mixtral", "layers.0.expert_weights", ""),
        ("conv", "remember(state + (tap - 1u) * WIDTH, window[tap])", "remember(state + (tap - 1u) * WIDTH, window[tap - 1u])", "mamba", "layers.0.ssm_conv", "tokens 9 to 10"),
        ("scan", "step * value * arena[b + index]", "value * arena[b + index]", "mamba", "layers.0.ssm_scan", ""),
        ("math", "+ 0xfffu + ((size >> 13u) & 1u)", "", "qwen2", "layers.0.attn", ""),
        ("rows", "stage.only == 0u ||", "(stage.only == 0u && operation != 2u) ||", "qwen2", "layers.0.attn", "fused"),
        ("matmul", "min(first + thread / 4u", "min(thread / 4u", "qwen2", "layers.0.q", "in a batch of two"),
        ("attention", "fma(sums[part], rescale, page_sums[part])", "sums[part] + page_sums[part]", "qwen2", "layers.0.attn", "in a batch of two"),
        ("common", "row_word(row, 1u + table)", "row_word(0u, 1u + table)", "qwen2", "layers.0.attn", "in a batch of two"),
        ("route", "expert * choices + place", "expert * row_count() + place", "mixtral", "layers.0.expert_gate", "in a batch of two"),
    ];
    faults.par_iter().for_each(|&(file, old, new, model, hook, detail)| {
        let done = with_edited_shader(&(verify(model, model) + " --json -o page"), file, old, new);
        let report: Value = serde_json::from_str(&done.with_status(1).out).unwrap();
        let first = &report["first_failure"];
        assert_eq!(first["hook"], hook, "{file}: {first}");
        assert!(first["detail"].as_str().unwrap().contains(detail), "{file}: {first}");
        assert!(report["notes"].to_string().contains(&format!("replaces {file}.wgsl")));
    });
    let line = "run -p a --device gpu";
    with_edited_shader(line, "math", "const LOWEST =", "const LOWEST")
        .refused_for("math.wgsl:4 does not compile");
    // As when a driver aborts a submission and says nothing.
    with_edited_shader(line, "receipt", "+ 1u", "").refused_for("gave up some of its work");
}

#[test]
fn adapters_converted_weights_and_a_compressed_cache_pass() {
    let sandbox = Sandbox::new();
    let [base, adapter, trace] =
        ["phi3", "gradients/adapter", "gradients/phi3.safetensors"].map(fixture);
    let tuned = format!("verify {base} --lora {adapter} --reference {trace} --device gpu");
    sandbox.run_line(&tuned).with_status(0);

    let model = fixture("scaled/gptq-4");
    sandbox.run_line(&format!("trace {model} --tokens 1,2,3,4 --exact -o t")).with_status(0);
    let report = sandbox.json(&words(&format!("verify {model} --reference t --device gpu")), 0);
    let notes = report["notes"].as_array().unwrap().iter().map(|it| it.as_str().unwrap());
    let on_cpu = Vec::from_iter(notes.filter(|note| note.contains("run on the CPU")));
    assert!(matches!(on_cpu[..], [only] if only.starts_with("in exact mode")), "{report}");

    let report = sandbox.json(&words(&(verify("qwen2", "qwen2") + " --kv-type q8_0")), 0);
    assert!(report["notes"].to_string().contains("no GPU kernel for a q8_0 cache"), "{report}");
}

#[test]
fn run_trace_and_eval_agree_with_the_cpu_and_name_their_device() {
    let sandbox = Sandbox::new();
    let run = "run -p Once -n 24 --temp 0";
    let expected = sandbox.json(&words(run), 0);
    assert_eq!(expected["device"], "cpu");
    for more in ["", " --draft built-in:Q4_0 --draft-tokens 3"] {
        let done = sandbox.run_line(&format!("{run} --device gpu --json{more}")).with_status(0);
        let found: Value = serde_json::from_str(&done.out).unwrap();
        assert_eq!(json!([found["tokens"], found["device"]]), json!([expected["tokens"], "gpu:0"]));
        assert_eq!(found["accepted_tokens"] != 0, !more.is_empty());
        assert_eq!(done.errors.contains("is emulated"), found["adapter"]["emulated"] == true);
    }

    sandbox.run_line("trace -p Once --device gpu -o gpu.safetensors").with_status(0);
    sandbox.run_line("verify --reference gpu.safetensors").with_status(0);
    assert_eq!(
        tokscope::Trace::open(sandbox.path("gpu.safetensors")).unwrap().metadata()["device"],
        "gpu:0"
    );

    let [cpu, gpu] = ["cpu", "gpu"].map(|device| {
        sandbox.json(
            &words(&format!("eval built-in:Q8_0 -c 64 --chunks 2 --exact --device {device}")),
            0,
        )
    });
    let [expected, found] = [&cpu, &gpu].map(|it| it["perplexity"].as_f64().unwrap());
    approx::assert_relative_eq!(found, expected, max_relative = 1e-4);
    assert_eq!(gpu["device"], "gpu:0");
}

#[test]
#[cfg(unix)]
fn the_server_gives_a_batch_what_run_gives_one_request() {
    let server = crate::server::Server::start("--device gpu");
    let expected = server.sandbox.json(&words("run -p Once -n 12 --temp 0 --device gpu"), 0);
    let body =
        json!({"prompt": ["The fox went far", "Once"], "max_tokens": 12, "temperature": 0, "n": 2});
    let (_, answer) = server.post("completions", &body);
    assert_eq!(answer["choices"][3]["text"], expected["text"], "{answer}");
}

#[test]
fn a_sweep_has_the_gpus_ceilings_and_profile_and_never_recommends_it() {
    let sandbox = Sandbox::new();
    let line = "bench --device cpu,gpu -t 1 -p 0 -n 2 -r 1 --profile --no-kl -o out";
    sandbox.run_line(line).with_status(0);
    let [cpu, gpu] = &sandbox.rows("out")[..] else { panic!("expected two rows") };
    assert_eq!(json!([cpu["device"], cpu["emulated"]]), json!(["cpu", false]));
    assert_eq!(json!([gpu["device"], gpu["emulated"]]), json!(["gpu", is_emulated(&sandbox)]));
    let profile = gpu["profile"].as_array().unwrap();
    let fused = profile.iter().find(|it| it["name"] == "residual sums + norms").unwrap();
    assert!(fused["seconds"].as_f64().unwrap() > 0.0);
    sandbox.run_line("report out -o merged").with_status(0);
    let results: Value = serde_json::from_str(&sandbox.read("merged/results.json")).unwrap();
    assert!(results["gpu_ceilings"][0]["read_bytes_per_s"].as_f64().unwrap() > 1e6);
    assert!(sandbox.read("out/results.md").contains("Limits of the GPUs"));
    assert!(!sandbox.read("out/recommendations.json").contains("--device"));
}

#[test]
#[cfg(unix)]
fn the_gate_compares_a_gpus_kernels_and_refuses_a_build_without_them() {
    let (sandbox, real) = (Sandbox::new(), env!("CARGO_BIN_EXE_tokscope"));
    let text = std::fs::read_to_string(format!("{SHADERS}/conv.wgsl")).unwrap();
    sandbox.write("shaders/conv.wgsl", text.replace("ACTIVATION", "SIGMOID"));
    let folder = sandbox.path("shaders");
    sandbox
        .write_script("new", &format!("TOKSCOPE_SHADERS={} exec {real} \"$@\"", folder.display()));
    let line =
        format!("gate --base {real} --device gpu --only */convolution/decode --time-limit 1");
    let found = sandbox.json(&words(&format!("{line} --head new")), 1);
    let kernel = &found["kernels"][0];
    let set = if is_emulated(&sandbox) { "gpu-emulated" } else { "gpu" };
    assert_eq!(kernel["name"], format!("{set}/convolution/decode"));
    assert!(kernel["same_output"] == false && found["notes"].to_string().contains("replaces conv"));
    assert_eq!(found["device"], "gpu");

    sandbox.write_script(
        "old",
        r#"read line; echo '{"protocol":1,"sets":["avx2"],"cases":[]}'; read line"#,
    );
    sandbox.run_line(&format!("{line} --head old")).refused_for("has no kernels for a GPU");
}

#[test]
fn what_cannot_be_had_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.run_line("run -p a --device gpu:99").refused_for("choose from: gpu:0");
    sandbox.run_line("run -p a --device gpu --gpu-memory 1").refused_for("too little memory");
    sandbox.run_line("verify --gradients --device gpu").refused_for("only on the CPU");
    let plan = sandbox.json(&words("devices built-in"), 0);
    let on_cpu = plan["operations"].as_array().unwrap().iter().filter(|it| it["device"] == "cpu");
    assert_eq!(Vec::from_iter(on_cpu.map(|it| &it["hook"])), ["embed"]);
    for line in ["run -p a --device gpu", "bench --device gpu"] {
        let mut command = sandbox.command(&words(line));
        finish(command.env("WGPU_BACKEND", "noop")).refused_for("found no GPU");
    }
}
