//! How a verdict reads, in the terminal, in Markdown and on its page.

use approx::assert_relative_eq;

use crate::support::{Edited, Sandbox, fixture};

const MODEL: &str = "llama-biased";
const TRACE: &str = "traces/llama-biased.safetensors";

/// The terminal's text and the page, for a trace of the model.
fn judged(model: &str, trace: &Edited, status: i32) -> (String, String) {
    let sandbox = Sandbox::new();
    trace.save(&sandbox, "t");
    let arguments = ["verify", "-m", model, "--reference", "t", "-o", "out"];
    (sandbox.run(&arguments).with_status(status).out, sandbox.read("out/index.html"))
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    let (_, rest) = text.split_once(start).unwrap_or_else(|| panic!("found no {start}"));
    rest.split_once(end).unwrap().0
}

#[test]
fn a_fault_in_every_layer_is_one_entry() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    for hook in ["layers.0.attn", "layers.1.attn"] {
        (5..9).for_each(|token| trace.row(hook, token)[30] += 1.0);
    }
    trace.save(&sandbox, "t");
    let arguments = ["verify", "-m", &fixture(MODEL), "--reference", "t", "-o", "out"];
    let terminal = sandbox.run(&arguments).with_status(1).out;
    for text in [terminal, sandbox.read("out/report.md"), sandbox.read("out/index.html")] {
        assert!(text.contains("attn, all 2 layers, tokens 5 to 8"), "{text}");
        assert!(
            text.contains("layers.0.attn is wrong") && !text.contains("layers.1.attn is wrong")
        );
    }
    // In a diff the second may be the effect of the first.
    let diffed = sandbox.run(&["diff", &fixture(TRACE), "t"]).with_status(1).out;
    assert!(!diffed.contains("all 2 layers") && diffed.matches("is wrong").count() == 1);
}

#[test]
fn the_page_shows_the_values_and_the_attention_of_the_failing_head() {
    let mut trace = Edited::of(TRACE);
    // Six heads of 24 channels share two of keys.
    let (head, channel) = (4, 4 * 24 + 3);
    let expected = trace.row("layers.1.attn", 2)[channel];
    trace.row("layers.1.attn", 2)[channel] = 77.0;
    let (_, page) = judged(&fixture(MODEL), &trace, 1);

    let numbers = |row: &str| -> Vec<f32> {
        let cells = between(&page, &format!(">{row}</td>"), "</tr>").split(['<', '>']);
        cells.filter_map(|cell| cell.parse().ok()).collect()
    };
    let column = numbers("found").iter().position(|&value| value == 77.0).unwrap();
    assert_relative_eq!(numbers("expected")[column], expected, max_relative = 1e-3);
    assert!(page.contains(&format!(">ch. {channel}<")) && page.contains("Attention of head 4"));

    // The weights must mix PyTorch's values into PyTorch's output.
    let mixed = (0..=2).map(|key| {
        let weight = between(&page, &format!("<title>token 2 gives token {key} a weight of "), "<");
        weight.parse::<f32>().unwrap() * trace.row("layers.1.v", key)[head / 3 * 24 + 3]
    });
    assert_relative_eq!(mixed.sum::<f32>(), expected, epsilon = 5e-3);
    assert!(!page.contains("token 2 gives token 3 "));
    assert!(!page.contains("<script") && !page.contains("href") && !page.contains("src="));
}

#[test]
fn tokens_appear_as_text_and_stay_text() {
    let sandbox = Sandbox::new();
    sandbox.run(&["trace", "--exact", "-p", "Once upon <a> & \"b\"\n", "-o", "t"]).with_status(0);
    let mut trace = Edited::of(sandbox.path("t"));
    trace.row("layers.0.attn", 1)[0] += 1.0;
    let (_, page) = judged("built-in", &trace, 1);
    let marked = between(&page, "<span class=\"marked\" title=\"token 1,", "</span>");
    assert!(marked.ends_with("> upon") && page.contains("<title>token 1 “ upon”, head 0: "));
    assert!(page.contains("“&gt;”") && page.contains("“\\n”") && !page.contains("“>”"));
}

#[test]
fn our_kernels_step_aside_for_another_engine_but_stay_in_the_json() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    trace.metadata.insert("producer".into(), "another engine".into());
    let (terminal, page) = judged(&fixture(MODEL), &trace, 0);
    for text in [terminal, page] {
        assert!(!text.contains("kernel") && !text.contains("fast drift"), "{text}");
    }
    trace.save(&sandbox, "t");
    let report = sandbox.json(&["verify", "-m", &fixture(MODEL), "--reference", "t"], 0);
    assert!(report["hooks"][3]["kernel"].is_object() && report["hooks"][3]["fast_drift"].is_f64());
    let of_our_engine = sandbox.run_line("verify").with_status(0).out;
    assert!(of_our_engine.contains("kernel error") && of_our_engine.contains("fast drift"));
}
