//! A hub that is busy or refuses, and the variables that steer the client.

use std::time::{Duration, Instant};

use crate::mock_hub::MockHub;

const PULL: &str = "pull -m owner/tiny";

#[test]
fn a_busy_hub_is_waited_out_at_every_kind_of_request() {
    let hub = MockHub::with_checkpoint();
    let dated =
        "503 -\nDate: Wed, 21 Oct 2015 07:28:00 GMT\nRetry-After: Wed, 21 Oct 2015 07:28:01 GMT";
    hub.state().failures = [
        ("/api/", "429 -\nRetry-After: 1"),
        ("HEAD", dated),
        ("GET /owner/tiny/resolve/main/model", "429 -\nRateLimit: \"resolvers\";r=0;t=0"),
    ]
    .into();
    let started = Instant::now();
    let errors = hub.run(PULL).with_status(0).errors;
    assert!(started.elapsed() >= Duration::from_secs(3));
    assert_eq!(errors.matches("trying again in 1s").count(), 3, "{errors}");
}

#[test]
fn a_wait_beyond_the_bound_is_reported_at_once() {
    let hub = MockHub::with_checkpoint();
    let weights = "GET /owner/tiny/resolve/main/model.safetensors";
    hub.state().failures = [(weights, "429 -\nRetry-After: 3600")].into();
    hub.run(PULL).refused_for("asks for a wait of 3600s, but a request waits 360s at most");
    assert_eq!(hub.downloads(), ["config.json", "model.safetensors"]);
}

#[test]
fn a_stale_token_is_told_from_a_missing_model() {
    let hub = MockHub::with_checkpoint();
    let refusal = |answer, token| {
        hub.state().failures = [("/api/", answer)].into();
        hub.run_with(PULL, &[("HF_TOKEN", token)]).with_status(2).errors
    };
    let stale = "does not accept the token in HF_TOKEN";
    for (answer, token, expected) in [
        ("401 -\nX-Error-Message: Invalid credentials in Authorization header", "hf_x", stale),
        ("401 -\nX-Error-Message: User Access Token \"old\" is expired", "hf_x", stale),
        ("401 -", "hf_x", stale),
        ("401 -", "hf_x\u{2026}", "the token in HF_TOKEN has characters"),
        ("401 -\nX-Error-Message: Invalid username or password.", "", "no such model"),
        ("404 -\nX-Error-Code: RepoNotFound", "hf_x", "no such model"),
        ("403 -\nX-Error-Code: GatedRepo", "hf_x", "gated; accept its terms"),
        ("403 -\nX-Error-Message: Access to this resource is disabled.", "", "disabled"),
        ("403 -\nX-Error-Message: Enable gated repositories", "hf_x", "Enable gated repositories"),
    ] {
        let errors = refusal(answer, token);
        assert!(errors.contains(expected) && !errors.contains("hf_x"), "{answer}: {errors}");
        assert_eq!(errors.contains("no such model"), expected == "no such model");
    }
}

#[test]
fn paths_may_start_at_home_or_at_a_variable() {
    let hub = MockHub::with_checkpoint();
    for (variables, cache) in [
        (&[("HF_HOME", "~/a")][..], "home/a/hub"),
        (&[("HF_HUB_CACHE", "~/b")], "home/b"),
        (&[("HUGGINGFACE_HUB_CACHE", "${HOME}/c")], "home/c"),
        (&[("HF_HOME", ""), ("XDG_CACHE_HOME", "~/d")], "home/d/huggingface/hub"),
    ] {
        hub.run_with(PULL, variables).with_status(0);
        assert!(hub.sandbox.path(cache).join("models--owner--tiny/refs/main").exists(), "{cache}");
    }
    assert!(!hub.sandbox.path("~").exists());
    hub.sandbox.write("home/key", "stored\n");
    hub.run_with(PULL, &[("HF_TOKEN_PATH", "~/key")]).with_status(0);
    assert_eq!(hub.state().last_token.as_deref(), Some("stored"));
}

#[test]
fn variables_forbid_requests_the_token_and_symlinks() {
    let hub = MockHub::with_checkpoint();
    let offline = ("TRANSFORMERS_OFFLINE", "True");
    hub.run_with(PULL, &[offline]).refused_for("TRANSFORMERS_OFFLINE forbids");
    assert!(hub.requests().is_empty());

    hub.sandbox.write("hf/token", "stored");
    let variables = [
        offline,
        ("HF_HUB_OFFLINE", "0"),
        ("HF_TOKEN", "named"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("HF_HUB_DISABLE_SYMLINKS", "yes"),
    ];
    let folder = hub.run_with(PULL, &variables).with_status(0).out;
    assert_eq!(hub.state().last_token, None);
    let config = std::path::Path::new(folder.trim()).join("config.json");
    assert!(config.is_file() && !config.is_symlink());
}
