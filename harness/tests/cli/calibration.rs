//! `quantize` with a text, an importance matrix, overrides or a size; `imatrix`; `eval --per-tensor`.

use crate::support::{Sandbox, fixture};

fn with_text() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("text", &std::fs::read(fixture("held-out/prose.txt")).unwrap()[..3000]);
    sandbox
}

#[test]
fn a_calibrated_file_passes_for_a_conversion_until_a_matrix_is_scaled() {
    let sandbox = with_text();
    let verify = |status| {
        sandbox.run_line("trace -m m.gguf --exact --tokens 1,2,3 -o t").with_status(0);
        sandbox.json(&["verify", "-m", "m.gguf", "--base", "built-in", "--reference", "t"], status)
    };
    for quant in ["Q2_K", "Q3_K_M", "Q5_K_M", "Q8_0", "IQ4_XS", "Q4_0"] {
        let line = format!("quantize -q {quant} --calibrate text --only-text -o m.gguf");
        sandbox.run_line(&line).with_status(0);
        verify(0);
    }
    let mut bytes = std::fs::read(sandbox.path("m.gguf")).unwrap();
    let model = tokscope::engine::Model::from_gguf_bytes("m", bytes.clone()).unwrap();
    let matrix = model.weight("layers.1.ffn_out".parse().unwrap()).unwrap();
    let start = bytes.windows(matrix.row(0).len()).position(|it| it == matrix.row(0)).unwrap();
    for block in bytes[start..][..matrix.size_bytes()].chunks_mut(18) {
        let scale = block.first_chunk_mut().unwrap();
        *scale = (half::f16::from_le_bytes(*scale) * half::f16::from_f32(1.05)).to_le_bytes();
    }
    sandbox.write("m.gguf", bytes);
    assert_eq!(verify(1)["first_failure"]["hook"], "layers.1.ffn_out");
}

#[test]
fn the_built_in_text_is_used_alone_mixed_in_or_left_out_and_the_user_is_told() {
    let sandbox = with_text();
    let run = |options: &str| {
        let line = format!("quantize -q Q4_0 --chunks 1 -o m.gguf --calibrate{options}");
        let said = sandbox.run_line(&line).with_status(0).errors;
        (said, std::fs::read(sandbox.path("m.gguf")).unwrap())
    };
    let [alone, mixed, left_out] = ["", " text", " text --only-text"].map(run);
    assert!(alone.0.contains("tokens of the built-in text"));
    assert!(mixed.0.contains("512 tokens of text, and") && !left_out.0.contains("built-in"));
    assert!(alone.1 != mixed.1 && mixed.1 != left_out.1);
    sandbox.write("text", format!("\u{feff}{}", sandbox.read("text").replace('\n', "\r\n")));
    assert!(run(" text --only-text").1 == left_out.1);
    let again = sandbox.run_line("quantize -m m.gguf -q Q4_0 --calibrate text -o again.gguf");
    assert!(again.with_status(0).errors.contains("nothing was fitted"));
}

#[test]
fn a_size_shows_its_choice_and_plots_the_curve() {
    let sandbox = with_text();
    let line = "quantize --size 0.75 --calibrate text --only-text -o m.gguf --plot kl.svg";
    let table = sandbox.run_line(line).with_status(0).out;
    assert!(table.contains("ffn_down") && table.contains("token_embd: Q"), "{table}");
    assert!(sandbox.read("kl.svg").contains("Predicted KL divergence against size"));
    let chosen = sandbox.json(&Vec::from_iter(line.split(' ')), 0);
    assert_eq!(chosen["bytes"], sandbox.path("m.gguf").metadata().unwrap().len());
    assert!(chosen["bytes"].as_u64().unwrap() <= 768 << 10);

    let measured = sandbox.json(&["eval", "-m", "m.gguf", "--base", "built-in", "--per-tensor"], 0);
    let [chosen, measured] = [&chosen, &measured].map(|it| {
        let tensors = it["tensors"].as_array().unwrap().iter();
        Vec::from_iter(tensors.map(|it| [&it["name"], &it["type"], &it["bytes"]]))
    });
    assert!(chosen == measured && chosen.len() == 15);
}

#[test]
fn an_importance_matrix_is_written_and_used_but_not_another_models_or_a_damaged_one() {
    let sandbox = with_text();
    let quantize =
        |imatrix: &str| sandbox.run(&["quantize", "-q", "Q4_0", "-o", "m", "--imatrix", imatrix]);
    for name in ["i.gguf", "i.dat"] {
        sandbox.run(&["imatrix", "-f", "text", "-o", name]).with_status(0);
        assert_eq!(quantize(name).with_status(0).errors, "");
        let other = fixture("imatrix/F16.gguf");
        sandbox
            .run(&["quantize", "-m", &other, "-q", "Q4_0", "-o", "m", "--imatrix", name])
            .refused_for("found 256 values for blk.0.attn_q.weight, expected 96");
        let mut bytes = std::fs::read(sandbox.path(name)).unwrap();
        let middle = bytes.len() / 2;
        sandbox.write("cut", &bytes[..middle]);
        quantize("cut").refused_for("cut: ");
        bytes[middle + 200..][..8].fill(0xff);
        sandbox.write("nan", bytes);
        quantize("nan").refused_for("NaN");
    }
    quantize("text").refused_for("found no importance matrix");
    quantize(&fixture("imatrix/F16.gguf")).refused_for("is no importance matrix");
}

#[test]
fn bad_requests_are_refused_and_write_nothing() {
    let sandbox = with_text();
    sandbox.write("empty", "");
    sandbox.write("short", "Once upon a time");
    sandbox.write("text.svg", sandbox.read("text"));
    for (options, reason) in [
        ("-q Q4_0 --calibrate empty", "empty: found 0 tokens, expected at least 512"),
        ("--size 1 --calibrate short", "expected at least 512"),
        ("-q Q4_0 --calibrate absent", "absent"),
        ("-q Q4_0 --calibrate --only-text", "needs a file"),
        ("-q Q4_0 --calibrate text --imatrix text", "cannot be used with"),
        ("-q Q4_0 --chunks 4", "--calibrate"),
        ("-q Q4_0 --size 1", "cannot be used with"),
        ("--size 0.1", "the smallest file of this model takes 0.4"),
        ("--size nan", "expected a positive number"),
        ("--size 1 --calibrate text.svg --plot text.svg", "is an input"),
        ("-q Q4_0 --tensor-type attn_v", "expected one GLOB=TYPE"),
        ("-q Q4_0 --tensor-type output.weight=q8_0", "tied to its embedding"),
        ("-q Q4_0 --tensor-type attn_(q|k)=q8_0", "not a regex"),
        ("-q Q4_0 --plot kl.svg", "needs --size"),
        ("-q Q4_0 --tensor-type attn_v=q4_k_m", "choose from: F32"),
        ("-q Q4_0 --tensor-type v_proj=q8_0", "blk.0.attn_v.weight"),
    ] {
        sandbox.run_line(&format!("quantize -o m.gguf {options}")).refused_for(reason);
        assert!(!sandbox.path("m.gguf").exists());
    }
    sandbox.run_line("quantize -q Q4_0 --calibrate text -o text").refused_for("is an input");
}
