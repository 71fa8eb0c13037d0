use approx::assert_relative_eq;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::support::{Sandbox, finish, fixture};

#[test]
fn the_demo_works_even_where_nothing_can_be_cached() {
    let sandbox = Sandbox::new();
    sandbox.write("cache", "a file in the folder's place");
    let demo = sandbox.run(&["demo", "-o", "out"]).with_status(0);
    assert!(
        demo.out.contains("layers.1.q_rope is wrong from token 1 on")
            && demo.out.contains("neighbouring")
    );
    assert!(sandbox.read("out/index.html").contains("<svg"));
}

#[test]
fn run_streams_what_transformers_writes() {
    let sandbox = Sandbox::new();
    let expected: Value =
        serde_json::from_slice(&std::fs::read(fixture("builtin/expected.json")).unwrap()).unwrap();
    let (expected, tokenizer) = (&expected["greedy"], fixture("builtin/tokenizer.json"));
    let arguments = [
        "run",
        "-p",
        expected["prompt"].as_str().unwrap(),
        "--temp",
        "0",
        "--exact",
        "-tok",
        &tokenizer,
    ];
    assert_eq!(sandbox.run(&arguments).with_status(0).out.trim_end_matches('\n'), expected["text"]);
    let result = sandbox.json(&[&arguments[..], &["--kernels", "scalar"]].concat(), 0);
    assert_eq!((&result["tokens"], &result["kernels"]), (&expected["tokens"], &json!("scalar")));
}

#[test]
fn a_seed_repeats_a_sample_on_any_number_of_threads() {
    let sandbox = Sandbox::new();
    let sample = |seed, threads| {
        sandbox
            .json(&["run", "-m", "built-in:Q4_K_M", "-p", "Once", "--seed", seed, "-t", threads], 0)
            ["tokens"]
            .clone()
    };
    assert_eq!(sample("5", "1"), sample("5", "3"));
    assert_ne!(sample("5", "1"), sample("6", "1"));
}

#[test]
fn mistakes_are_status_2_with_the_fix() {
    let (sandbox, odd) = (Sandbox::new(), fixture("llama-odd"));
    for (arguments, reason) in [
        (&["run", "-p", "a", "--kernels", "sse9"][..], "scalar"),
        (&["run", "-p", "a", "--top-p", "2"], "expected 0 to 1"),
        (&["run", "-p", "a", "-t", "0"], "1..=1024"),
        (&["run", "-p", ""], "no tokens"),
        (&["run", "-p", "a", "-m", &odd], "--tokenizer"),
        (&["inspect", "-m", "models/missing.gguf"], "no such file"),
        (&["inspect", "-m", "built-in:Q9_9"], "Q4_K_M"),
        (&["trace", "--tokens", "1,9999", "-o", "t"], "ids run from 0"),
        (&["trace", "--tokens", "1", "--hooks", "layer.0.*", "-o", "t"], "matches no hook"),
        (&["trace", "--tokens", "1", "-o", "."], "name a file"),
        (&["verify", "-m", &odd], "TOKSCOPE_PYTHON"),
        (&["bench", "-p", "0", "-n", "0", "-o", "b"], "nothing to measure"),
        (&["eval"], "--base"),
    ] {
        sandbox.run(arguments).refused_for(reason);
    }
    assert!(!sandbox.path("t").exists());
}

#[test]
fn quantize_writes_a_file_that_inspect_describes_and_never_replaces_its_source() {
    let sandbox = Sandbox::new();
    sandbox.run(&["quantize", "-q", "q6_k", "-o", "new folder/m.gguf"]).with_status(0);
    let found = sandbox.json(&["inspect", "-m", "new folder"], 0);
    assert_eq!((&found["quant"], &found["parameters"]), (&json!("Q6_K"), &json!(1_229_312)));
    assert_eq!(found["memory"]["kv_bytes_per_token"], 2 * 2 * 64 * 2);
    sandbox
        .run(&["quantize", "-m", "new folder/m.gguf", "-q", "Q4_0", "-o", "new folder/./m.gguf"])
        .refused_for("is an input");
}

#[test]
fn a_quantized_copy_is_made_once_and_again_when_its_source_changes() {
    let sandbox = Sandbox::new();
    sandbox.copy_fixture("llama-biased", "m");
    let quantizes =
        || sandbox.run(&["inspect", "-m", "m:Q8_0"]).with_status(0).errors.contains("quantizing");
    assert_eq!([quantizes(), quantizes()], [true, false]);
    sandbox.write("m/config.json", sandbox.read("m/config.json").replace("500.0", "600.0"));
    assert!(quantizes());
}

#[test]
fn tokens_past_a_capped_context_are_refused_with_their_whole_count() {
    let (sandbox, model, tokens) = (Sandbox::new(), fixture("gpt2"), ["1"; 700].join(","));
    let common = ["-m", &model, "--tokens", &tokens];
    for command in [&["trace", "-o", "t"][..], &["verify"]] {
        sandbox.run(&[command, &common].concat()).refused_for("a context of 700 tokens");
    }
}

#[test]
fn trace_writes_the_chosen_hooks_as_plain_safetensors() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&["trace", "-p", "Once upon", "--hooks", "*.{q,k},", "-o", "t"])
        .refused_for("matches no hook");
    sandbox
        .run(&[
            "trace",
            "-p",
            "Once upon",
            "--hooks",
            "layers.1.{q,k}",
            "--hooks",
            "embed,logits",
            "-o",
            "t",
        ])
        .with_status(0);
    let bytes = std::fs::read(sandbox.path("t")).unwrap();
    let (file, header) =
        (SafeTensors::deserialize(&bytes).unwrap(), SafeTensors::read_metadata(&bytes).unwrap().1);
    let mut names = file.names();
    names.sort_unstable();
    assert_eq!(names, ["embed", "layers.1.k", "layers.1.q", "logits", "positions", "tokens"]);
    assert_eq!(file.tensor("layers.1.k").unwrap().shape(), [2, 64]);
    let (ours, pytorch) = (
        header.metadata().as_ref().unwrap(),
        crate::support::Edited::of("builtin/trace.safetensors").metadata,
    );
    for key in ["format", "version", "weights_hash"] {
        assert_eq!(ours[key], pytorch[key]);
    }
}

#[test]
fn a_header_larger_than_its_room_moves_the_data() {
    let (sandbox, hook) = (Sandbox::new(), tokscope::engine::Hook::LOGITS);
    let values: Vec<f32> = (0..200_000).map(|value| value as f32).collect();
    let mut writer =
        tokscope::TraceWriter::create(sandbox.path("t"), &[4, 5], tokscope::Precision::F32)
            .unwrap();
    writer.set_metadata("prompt", &"long ".repeat(150_000));
    writer.append(hook, 100_000, &values).unwrap();
    assert!(writer.append(hook, 100_000, &values).is_err());
    writer.finish().unwrap();
    let trace = tokscope::Trace::open(sandbox.path("t")).unwrap();
    assert!(trace.tokens() == [4, 5] && trace.row(hook, 1).unwrap() == values[100_000..]);
}

#[test]
fn eval_gives_the_perplexity_of_pytorchs_logits() {
    let (sandbox, mut trace) =
        (Sandbox::new(), crate::support::Edited::of("builtin/trace.safetensors"));
    let scored = trace.tokens.len() / 2..trace.tokens.len() - 1;
    let surprises = scored.clone().map(|token| {
        let (next, logits) = (trace.tokens[token + 1] as usize, trace.row("logits", token));
        logits.iter().map(|&logit| f64::from(logit - logits[next]).exp()).sum::<f64>().ln()
    });
    let expected = (surprises.sum::<f64>() / scored.len() as f64).exp();
    sandbox.write("story.txt", format!("\u{feff}{}\r\n", trace.metadata["prompt"]));
    let same = sandbox.json(&["eval", "--base", "built-in", "-f", "story.txt", "--exact"], 0);
    assert_relative_eq!(same["perplexity"].as_f64().unwrap(), expected, max_relative = 1e-5);
    assert_eq!((&same["kl_mean"], &same["top1_agreement"]), (&json!(0.0), &json!(1.0)));

    let divergence =
        |model| sandbox.json(&["eval", "-m", model, "-c", "64"], 0)["kl_mean"].as_f64().unwrap();
    assert!(divergence("built-in:Q4_0") > 10.0 * divergence("built-in:Q8_0"));
}

#[test]
fn a_reader_that_leaves_early_causes_no_panic() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let sandbox = Sandbox::new();
    assert!(
        !finish(sandbox.command(&["run", "-p", "Once"]).stdout(writer))
            .with_status(0)
            .errors
            .contains("panic")
    );
}
