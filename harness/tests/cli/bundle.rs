//! `bundle`, and what its models do on a board. scripts/tests/test_bundle.py damages bundles.

use std::env::consts::ARCH;
use std::process::Command;

use sha2::{Digest, Sha256};

use crate::support::{Finished, Sandbox, finish, fixture};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const EMPTY_ZIP: &[u8] = b"PK\x03\x04PK\x05\x06";

/// Runs a shell command with nothing of the machine that made the bundle.
fn on(board: &Sandbox, line: &str) -> Finished {
    let mut shell = Command::new("sh");
    shell.args(["-c", line]).current_dir(board.path("")).env_clear().env("HOME", board.path(""));
    shell.env("PATH", format!("{}:/usr/bin:/bin", board.path("opt/bin").display()));
    finish(shell.env("HF_HUB_OFFLINE", "1").env("TOKSCOPE_PYTHON", "no-python"))
}

/// An executable for that CPU, of one segment.
fn elf(machine: u8, text: &str) -> Vec<u8> {
    let mut file = vec![0; 120];
    file[..6].copy_from_slice(b"\x7fELF\x02\x01");
    file[18] = machine;
    file[24] = 1;
    file[32] = 64;
    file[56] = 1;
    file[96] = 120 + text.len() as u8;
    [&file, text.as_bytes()].concat()
}

#[test]
fn models_verify_and_run_on_a_board_by_their_names() {
    let (host, board) = (Sandbox::new(), Sandbox::new());
    let commit = "1".repeat(40);
    let builtin = std::fs::read(fixture("builtin/model.gguf")).unwrap();
    let download = |home: &Sandbox, folder: &str, file: &str, bytes: &[u8]| {
        home.write(&format!("{folder}/refs/main"), &commit);
        home.write(&format!("{folder}/snapshots/{commit}/{file}"), bytes);
    };
    download(&host, "hf/hub/models--owner--name", "m-F16.gguf", &builtin);
    download(&host, "hf/hub/models--owner--any", "m-F16.gguf", &builtin);
    host.copy_fixture("llama-odd", "odd:7b");
    host.copy_fixture("llama-odd", "my/models/odd");
    let wheel = format!("tokscope-{VERSION}-cp39-abi3-manylinux2014_{ARCH}.whl");
    host.write(&format!("dist/{wheel}"), EMPTY_ZIP);
    let (own, odd) = ("builtin/trace.safetensors", "traces/llama-odd.safetensors");
    let traces = [own, odd, odd, own].map(fixture);
    let mut line = vec!["bundle", "-m", "owner/name:f16", "-m", "my/models/odd", "-o", "b.run"];
    line.extend(["-m", "odd:7b", "-m", "owner/any"]);
    line.extend(["--arch", ARCH, "--binary", env!("CARGO_BIN_EXE_tokscope")]);
    line.extend(traces.iter().flat_map(|trace| ["--reference", trace]));
    let made = host.json(&line, 0);
    let bytes = std::fs::read(host.path("b.run")).unwrap();
    let sum: String = Sha256::digest(&bytes).iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(made["sha256"], sum);
    let generate = "run owner/name:F16 -p Once -n 12 --seed 1";
    let expected = host.run_line(generate).with_status(0).out;
    drop(host);

    board.write("b.run", bytes);
    let printed = on(&board, "sh b.run --prefix opt").with_status(0).out;
    assert!(printed.contains("verify owner/name:F16\n") && printed.contains("verify odd\n"));
    assert!(printed.contains("opt/share/tokscope/wheels/tokscope-"), "{printed}");
    for name in ["owner/name:f16", "odd", "my/models/odd", "odd:7b"] {
        let report = on(&board, &format!("tokscope verify {name}")).with_status(0).out;
        assert!(report.contains("PASS"), "{report}");
    }
    assert_eq!(on(&board, &format!("tokscope {generate}")).with_status(0).out, expected);
    assert!(on(&board, "tokscope models").out.contains("owner/name:F16"));
    assert!(on(&board, "tokscope inspect odd:Q8_0").with_status(0).out.contains("Q8_0"));
    on(&board, "tokscope run owner/name -p a").refused_for("has installed owner/name:F16");
    assert!(on(&board, "tokscope pull owner/name:F16").errors.contains("a bundle installed"));
    // The repository's own file of a type comes before one made from the bundled file.
    let path = || on(&board, "tokscope pull owner/any:Q8_0").with_status(0).out;
    assert!(path().contains(".cache/tokscope/"));
    let theirs = std::fs::read(path().trim_end()).unwrap();
    download(&board, ".cache/huggingface/hub/models--owner--any", "m-Q8_0.gguf", &theirs);
    assert!(path().contains(".cache/huggingface/"));
    // The trace is of one input, and of the weights as they came.
    on(&board, "tokscope verify odd --tokens 1,2").refused_for("no-python");
    on(&board, "tokscope verify odd:Q8_0").refused_for("no-python");
    on(&board, "mkdir odd && tokscope verify odd").with_status(2);

    on(&board, "tokscope models --remove owner/any").refused_for("delete ");
    let model = on(&board, "tokscope pull owner/any").with_status(0).out;
    let mut damaged = builtin.clone();
    damaged[builtin.len() / 2] ^= 1;
    std::fs::write(model.trim_end(), &damaged).unwrap();
    on(&board, "tokscope verify owner/any").refused_for("run its bundle again");
    std::fs::write(model.trim_end(), &damaged[..1000]).unwrap();
    on(&board, "tokscope run owner/any -p a").refused_for("its bundle repairs it");
}

#[test]
fn what_does_not_fit_the_board_is_refused_with_the_fix() {
    let host = Sandbox::new();
    let mark = format!("tokscope build={VERSION} commit\n");
    host.write("arm", elf(183, &mark));
    host.write("x86", elf(62, &mark));
    host.write("old", elf(183, "tokscope build=0.0.1 commit\n"));
    host.write("other", elf(183, "another program"));
    host.write("cut", &elf(183, &mark)[..130]);
    let mut library = elf(183, &mark);
    library[24] = 0;
    host.write("library", library);
    let refusal = |line: &str, reasons: [&str; 2]| {
        let finished = host.run_line(&format!("bundle {line} -o b.run"));
        assert!(finished.errors.contains(reasons[1]), "{}", finished.errors);
        finished.refused_for(reasons[0]);
        assert!(!host.path("b.run").exists());
    };
    refusal("--binary x86", ["found a binary for x86_64", "cargo build-pi"]);
    refusal("--binary arm --arch x86_64", ["found a binary for aarch64", "cargo build-x86"]);
    refusal("--binary old", ["found tokscope 0.0.1", "cargo build-pi"]);
    refusal("--binary other", ["found another program", "cargo build-pi"]);
    refusal("--binary library", ["expected a whole binary", "cargo build-pi"]);
    refusal("--binary cut", ["expected a whole binary", "cargo build-pi"]);

    for (version, platform, bytes, reason) in [
        ("0.0.1", "manylinux2014_aarch64", EMPTY_ZIP, "found a wheel of tokscope 0.0.1"),
        (VERSION, "manylinux2014_x86_64", EMPTY_ZIP, "found a wheel for manylinux2014_x86_64"),
        (VERSION, "macosx_11_0_arm64", EMPTY_ZIP, "found a wheel for macosx"),
        (VERSION, "manylinux2014_aarch64", &EMPTY_ZIP[..6], "expected a whole zip"),
    ] {
        let name = format!("tokscope-{version}-cp39-abi3-{platform}.whl");
        host.write(&name, bytes);
        refusal(&format!("--binary arm --wheel {name}"), [reason, "build_wheel.sh aarch64"]);
    }

    host.copy_fixture("llama-odd", "a/model");
    host.copy_fixture("llama-odd", "b/model");
    host.write("trace", std::fs::read(fixture("traces/llama-odd.safetensors")).unwrap());
    host.write("wrong", std::fs::read(fixture("traces/qwen2.safetensors")).unwrap());
    let bare = "--binary arm --no-wheel";
    refusal(&format!("{bare} a/model b/model"), ["would be called model", "rename"]);
    refusal(&format!("{bare} --reference trace"), ["--reference", "once for each"]);
    refusal(&format!("{bare} a/model --reference wrong"), ["cannot be the reference", "wrong"]);
    for output in ["arm", "trace", "a/model/config.json"] {
        host.run_line(&format!("bundle {bare} a/model --reference trace -o {output}"))
            .refused_for("is an input");
    }
}
