use std::process::Command;

use crate::support::{Sandbox, finish, fixture};

#[test]
fn hostile_sizes_are_refused_in_200_megabytes() {
    let gguf = |tensors: u64, keys: u64, rest: &[u8]| {
        [b"GGUF\x03\0\0\0", &tensors.to_le_bytes()[..], &keys.to_le_bytes(), rest].concat()
    };
    let key = |kind: u32, rest: &[u8]| {
        [&1u64.to_le_bytes()[..], b"k", &kind.to_le_bytes(), rest].concat()
    };
    let list = |kind: u32, count: u64| [&kind.to_le_bytes()[..], &count.to_le_bytes()].concat();
    let config = std::fs::read_to_string(fixture("qwen3/config.json")).unwrap();
    for (name, contents, cause) in [
        ("m/x.gguf", gguf(1 << 60, 0, &[]), "count of"),
        ("m/x.gguf", gguf(0, 1 << 60, &[]), "count of"),
        ("m/x.gguf", gguf(0, 1, &key(8, &u64::MAX.to_le_bytes())), "cut short"),
        ("m/x.gguf", gguf(0, 1, &key(9, &list(8, 1 << 40))), "count of"),
        ("m/x.gguf", gguf(0, 1, &key(9, &list(9, 1).repeat(100_000))), "nested"),
        ("m/model.safetensors", [&(1u64 << 50).to_le_bytes()[..], b"{}"].concat(), "cut short"),
        ("m/config.json", format!("{{\"a\":{}", "[".repeat(100_000)).into(), "recursion"),
        ("m/config.json", format!("{{\"a\":[{}0]}}", "0,".repeat(9 << 20)).into(), "at most"),
        ("m/config.json", config.replace("layers\": 2,", "layers\": 1e12,").into(), "layer count"),
        (
            "m/pytorch_model.bin",
            b"version https://git-lfs.github.com/spec/v1".into(),
            "git lfs pull",
        ),
        ("m/pytorch_model.bin", b"PK\x03\x04 and no more".into(), "cut short"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.copy_fixture("qwen3", "m");
        sandbox.write(name, contents);
        let mut command = Command::new("sh");
        command.args([
            "-c",
            "ulimit -v 200000; exec \"$0\" inspect -m \"$1\"",
            env!("CARGO_BIN_EXE_tokscope"),
        ]);
        let finished =
            finish(command.arg(sandbox.path(if name.ends_with(".json") { "m" } else { name })));
        assert!(finished.errors.contains(name), "{}", finished.errors);
        finished.refused_for(cause);
    }
}
