//! What every build says about devices.

use crate::support::Sandbox;

#[test]
fn the_cpu_is_listed_first_and_bad_choices_are_refused() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.json(&["devices"], 0)["devices"][0]["device"], "cpu");
    sandbox.run_line("run -p a --device cuda").refused_for("expected cpu, gpu or gpu:N");
    sandbox.run_line("run -p a --gpu-memory 9").refused_for("needs --device gpu");
    sandbox.run_line("train --data x -o out --device gpu").refused_for("only on the CPU");
}

#[test]
#[cfg(not(feature = "gpu"))]
fn a_build_without_the_feature_says_how_to_get_it() {
    let (sandbox, fix) = (Sandbox::new(), "cargo install --locked --path harness --features gpu");
    for line in ["run -p a", "serve", "trace -p a -o t", "verify", "eval", "bench", "devices"] {
        sandbox.run_line(&format!("{line} --device gpu")).refused_for(fix);
    }
    assert!(sandbox.run_line("devices").with_status(0).errors.contains(fix));
}
