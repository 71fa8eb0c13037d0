//! The search for a cause ends with a verdict at every kind of hook, in every family.

use itertools::Itertools;

use crate::*;

#[test]
fn noise_at_any_hook_is_blamed_on_that_hook() {
    let names = [
        "deepseek3",
        "deepseek4",
        "gemma4",
        "gemma4-moe",
        "granite-hybrid",
        "lfm2-moe",
        "mamba3-hybrid",
        "ministral3",
        "nemotron-h-moe",
        "qwen35-moe",
    ];
    let tokens: Vec<_> = (0..12).map(|index| (index * 37 + 5) % 101).collect();
    for name in names {
        let model = Model::open(fixture(name)).unwrap();
        let healthy = Recording::of(oracle_trace(&model, &tokens, None).unwrap());
        let nodes = model.graph().nodes().iter().filter(|node| !node.op.is_choice());
        for node in nodes.unique_by(|node| (node.role(), node.width)) {
            let noisy = healthy.with(&node.name, |token, row| {
                let size = 0.1 * (1.0 + dot(&row, &row).sqrt());
                (0..row.len()).map(|at| row[at] + size * noise(token, at)).collect()
            });
            let report = Verifier::new(&model).check(&noisy.trace(Precision::F32)).unwrap();
            let blamed = report.failures().first().map(|failure| &failure.hook);
            assert_eq!(blamed, Some(&node.name), "{name}");
        }
    }
}
