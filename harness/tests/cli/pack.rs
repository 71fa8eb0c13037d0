//! `pack` and `unpack`.

use crate::support::Sandbox;

#[test]
fn a_packed_model_runs_alone_and_gives_its_gguf_file_back() {
    let sandbox = Sandbox::new();
    let bytes = |name| std::fs::read(sandbox.path(name)).unwrap();
    let text = |model| {
        sandbox.run_line(&format!("run -m {model} -p Once -n 12 --seed 1")).with_status(0).out
    };
    sandbox.run_line("quantize -q Q4_K_M -o m.gguf").with_status(0);
    sandbox.write("m.bin", bytes("m.gguf"));
    sandbox.run_line("pack -m m.bin -o m.bin").refused_for("is an input");
    sandbox.run_line("pack -m m.gguf -o m.tokscope").with_status(0);
    let (gguf, expected) = (bytes("m.gguf"), text("m.gguf"));
    std::fs::remove_file(sandbox.path("m.gguf")).unwrap();

    assert_eq!(text("m.tokscope"), expected);
    sandbox.run_line("unpack -m m.tokscope -o m.tokscope").refused_for("is an input");
    sandbox.run_line("unpack -m m.tokscope -o back.gguf").with_status(0);
    assert!(bytes("back.gguf") == gguf);
    sandbox.run_line("pack -m back.gguf -o other.gguf").refused_for("no GGUF file");

    sandbox.run_line("unpack -m m.tokscope --check").with_status(0);
    let mut damaged = bytes("m.tokscope");
    let middle = damaged.len() / 2;
    damaged[middle..middle + 4096].fill(0);
    sandbox.write("m.tokscope", damaged);
    sandbox.run_line("unpack -m m.tokscope --check").with_status(2);
}

#[test]
fn pytorchs_side_asks_for_the_gguf_file_even_beside_a_checkpoint() {
    let sandbox = Sandbox::new();
    sandbox.copy_fixture("smollm3", "m");
    sandbox.run_line("pack -m m:Q8_0 -o m/m.tokscope").with_status(0);
    for line in ["verify -m m/m.tokscope", "dump -m m/m.tokscope --tokens 1,2 -o trace"] {
        sandbox.run_line(line).refused_for("tokscope unpack -m m/m.tokscope");
    }
}
