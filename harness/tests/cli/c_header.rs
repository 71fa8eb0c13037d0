//! `adapters/tokscope_trace.h`, with the C compiler that Rust links through.

use std::process::Command;

use safetensors::SafeTensors;
use serde_json::json;

use crate::support::{Edited, Finished, Sandbox, finish, fixture};

const TRACE: &str = "traces/llama-biased.safetensors";

/// A folder with the program `replay`, and PyTorch's activations for it to record.
fn built(language: [&str; 2]) -> Sandbox {
    let (sandbox, trace) = (Sandbox::new(), Edited::of(TRACE));
    let mut compiler = Command::new("cc");
    compiler.args(language).args(["-Wall", "-Wextra", "-pedantic", "-Werror"]);
    compiler.arg(fixture("../adapters/tests/replay.c")).arg("-o").arg(sandbox.path("replay"));
    finish(&mut compiler).with_status(0);
    let ids: Vec<_> = trace.tokens.iter().map(|&id| id as i32).collect();
    sandbox.write("tokens", bytemuck::cast_slice(&ids));
    let mut list = String::new();
    for (name, values) in &trace.hooks {
        sandbox.write(name, bytemuck::cast_slice(values));
        list += &format!("{name} {}\n", values.len() / ids.len());
    }
    sandbox.write("list", list);
    sandbox
}

fn replay(sandbox: &Sandbox, arguments: &[&str]) -> Finished {
    let list = std::fs::File::open(sandbox.path("list")).unwrap();
    let mut command = Command::new(sandbox.path("replay"));
    finish(command.args(arguments).current_dir(sandbox.path("")).stdin(list))
}

#[test]
fn chunks_and_decode_steps_make_one_trace_from_c_and_from_cpp() {
    let has_cpp = Command::new("c++").arg("--version").output().is_ok();
    if !has_cpp {
        println!("SKIPPED the C header as C++: install a C++ compiler");
    }
    for language in
        [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]].into_iter().take(1 + usize::from(has_cpp))
    {
        let (sandbox, expected) = (built(language), Edited::of(TRACE));
        replay(&sandbox, &["out"]).with_status(0);
        let bytes = std::fs::read(sandbox.path("out")).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        for (name, values) in &expected.hooks {
            assert_eq!(file.tensor(name).unwrap().data(), bytemuck::cast_slice::<_, u8>(values));
        }
        let half = half::bf16::from_f32(1.5).to_le_bytes();
        assert_eq!(file.tensor("a \"half\"").unwrap().data(), half.repeat(expected.tokens.len()));
        let metadata = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap();
        assert_eq!(metadata["producer"], "a \"C\" engine\\\né");
        let order: Vec<String> = serde_json::from_str(&metadata["order"]).unwrap();
        assert!(order[0] == "a \"half\"" && order[1..].iter().eq(expected.hooks.keys()));

        let report =
            sandbox.json(&["verify", "-m", &fixture("llama-biased"), "--reference", "out"], 0);
        assert_eq!(report["hooks"].as_array().unwrap().len(), expected.hooks.len());
        assert_eq!(report["precision"], json!("f32"));
    }
}

#[test]
fn a_mistake_is_named_and_leaves_the_old_file() {
    let sandbox = built(["-xc", "-std=c99"]);
    sandbox.write("out", "old");
    replay(&sandbox, &["out", "rows"]).refused_for("record it once for every token");
    replay(&sandbox, &["out", "width"]).refused_for("embed: these rows have another width");
    replay(&sandbox, &["out", "name"]).refused_for("reserved");
    replay(&sandbox, &["missing/out"]).refused_for("missing/out: No such file");
    assert!(sandbox.read("out") == "old" && !sandbox.path("out.partial").exists());
}
