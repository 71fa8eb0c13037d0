use crate::support::{Sandbox, fixture};

const REPOSITORY: &str = "hf/hub/models--owner--tiny";

#[test]
fn hub_ids_are_found_in_the_standard_cache() {
    let sandbox = Sandbox::new();
    sandbox.run(&["inspect", "-m", "owner/tiny"]).refused_for("HF_HUB_OFFLINE");
    sandbox.write(&format!("{REPOSITORY}/refs/main"), "abc");
    sandbox.copy_fixture("llama-odd", &format!("{REPOSITORY}/snapshots/abc"));
    assert_eq!(sandbox.json(&["inspect", "-m", "owner/tiny"], 0)["quant"], "F32");
    assert_eq!(sandbox.json(&["inspect", "-m", "owner/tiny:F16"], 0)["quant"], "F16");

    sandbox.write(
        &format!("{REPOSITORY}/snapshots/abc/tiny-Q8_0.gguf"),
        std::fs::read(fixture("llama-mixed.gguf")).unwrap(),
    );
    assert_eq!(sandbox.json(&["inspect", "-m", "owner/tiny:q8_0"], 0)["config"]["vocab_size"], 131);
}

#[test]
fn models_removes_our_files_and_no_others() {
    let sandbox = Sandbox::new();
    sandbox.write(&format!("{REPOSITORY}/refs/main"), "abc");
    sandbox.copy_fixture("llama-odd", &format!("{REPOSITORY}/snapshots/abc"));
    sandbox.write("cache/models/precious.gguf", "the user's");
    for quant in ["F16", "BF16"] {
        sandbox.run(&["pull", "-m", &format!("owner/tiny:{quant}")]).with_status(0);
    }
    let listed = sandbox.json(&["models"], 0);
    assert_eq!(listed["models"][0]["model"], "owner/tiny");
    assert_eq!(listed["derived"].as_array().unwrap().len(), 2);

    sandbox.run_line("models --remove owner/tiny").refused_for("made nothing called");
    let left = sandbox.json(&["models", "--remove", "owner/tiny:F16"], 0);
    assert_eq!(left["derived"][0]["holds"], "owner/tiny:BF16");
    let left = sandbox.json(&["models", "--remove", "all"], 0);
    assert_eq!((&left["models"], &left["derived"]), (&listed["models"], &serde_json::json!([])));
    assert_eq!(sandbox.path("cache/models").read_dir().unwrap().count(), 1);
}
