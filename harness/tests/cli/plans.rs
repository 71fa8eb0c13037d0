use proptest::prelude::*;
use serde_json::json;

use crate::support::{Sandbox, finish, fixture};

const SMALL: &str =
    "kl = false\nthreads = [1]\nprompt_tokens = [3]\ngenerated_tokens = [2]\nrepetitions = 1\n";

#[test]
fn a_mistake_in_a_plan_names_its_line_and_the_fix() {
    let sandbox = Sandbox::new();
    for (plan, complaint) in [
        ("models = []\ntreads = [1]", "line 2: unknown key `treads`; did you mean `threads`?"),
        ("\n[[boards]]\nhots = 'a'", "line 3: unknown key `hots`; did you mean `host`?"),
        ("[[board]]\nhost = 'a'", "line 1: unknown key `board`; did you mean `boards`?"),
        (
            "[[boards]]\nhost = 'a'\ndepths = [1]",
            "line 3: `depths` is not a key of [[boards]]; move it",
        ),
        ("threads = [1,\n 0]", "line 2: found 0, expected a whole number from 1"),
        ("# nothing", "the plan is empty"),
        ("threads = 4", "line 1: invalid type: integer `4`, expected a list; put it in [ ]"),
        ("kl = true\nmodels = ['a'", "line 2"),
        ("[[boards]]\nname = 'pi'", "has no `host`"),
        ("[[boards]]\nhost = '-oProxyCommand=x'", "expected user@host"),
        ("[[boards]]\n[[boards]]", "two boards are called"),
        ("[[boards]]\nbinary = 'plan.toml'", "expected tokscope built for 64-bit Linux"),
        (&format!("depths = {}", "[".repeat(100_000)), "line 1"),
    ] {
        sandbox.write("plan.toml", plan);
        sandbox.run_line("bench --plan plan.toml --dry-run").refused_for(complaint);
    }
}

#[test]
fn a_dry_run_lists_the_cells_and_what_will_not_fit() {
    let sandbox = Sandbox::new();
    sandbox.copy_fixture("llama-biased", "plans/model");
    let boards = "[[boards]]\nhost = 'tiny'\nmemory_mib = 64\n[[boards]]\nhost = 'large'\nmemory_mib = 4096\nthreads = [1, 4]";
    sandbox.write(
        "plans/a.toml",
        format!("\u{feff}models = ['model']\n{SMALL}{boards}").replace('\n', "\r\n"),
    );
    let listing = sandbox.run_line("bench --plan plans/a.toml --dry-run -o out").with_status(0).out;
    assert!(listing.ends_with("6 cells, of which 2 will not fit in memory.\n"), "{listing}");
    assert!(!sandbox.path("out").exists());
    let chosen = sandbox
        .run_line("bench --plan plans/a.toml --dry-run --board large -t 2 -p 0")
        .with_status(0);
    assert!(chosen.out.contains("1 cells, of which 0"));
}

#[test]
fn shards_merge_into_the_whole_sweep() {
    let sandbox = Sandbox::new();
    sandbox.write("plan.toml", format!("{SMALL}depths = [0, 5]"));
    for part in 1..=3 {
        sandbox
            .run_line(&format!("bench --plan plan.toml --shard {part}/3 -o {part}"))
            .with_status(0);
    }
    sandbox.run_line("report 1 2 3 2 -o all").with_status(0);
    let cells: Vec<_> = sandbox
        .rows("all")
        .iter()
        .map(|row| json!([row["board"], row["phase"], row["depth"]]))
        .collect();
    let expected =
        [0, 5].map(|depth| ["prefill", "decode"].map(|phase| json!(["local", phase, depth])));
    assert_eq!(cells, expected.concat());
    sandbox.run_line("bench --shard 0/3 -o x").refused_for("I from 1 to N");
}

#[test]
fn a_sweep_resumes_but_never_with_another_models_or_binarys_rows() {
    let sandbox = Sandbox::new();
    sandbox.write("model.gguf", std::fs::read(fixture("llama-mixed.gguf")).unwrap());
    sandbox.write("plan.toml", format!("{SMALL}models = ['model.gguf']"));
    let bench = |more: &str| {
        sandbox.run_line(&format!("bench --plan plan.toml -o out{more}")).with_status(0);
        sandbox.rows("out")
    };
    let (part, whole) = (bench(" -n 0"), bench(""));
    assert!(
        part[0] == whole[0] && whole.len() == 2 && !sandbox.path("out/earlier-1.json").exists()
    );

    let mut bytes = std::fs::read(sandbox.path("model.gguf")).unwrap();
    *bytes.iter_mut().nth_back(99).unwrap() ^= 1;
    sandbox.write("model.gguf", bytes);
    let saved = sandbox.read("out/results.json");
    let changed = bench("");
    assert!(
        changed.len() == 2 && changed.iter().all(|row| row["model_hash"] != whole[0]["model_hash"])
    );
    assert_eq!(sandbox.read("out/earlier-1.json"), saved);

    let hash = changed[0]["binary_hash"].as_str().unwrap();
    sandbox.write("out/results.json", sandbox.read("out/results.json").replace(hash, "other"));
    assert!(bench("").iter().all(|row| row["binary_hash"] == hash && !changed.contains(row)));
}

#[test]
fn a_cell_that_times_out_is_a_row_and_the_sweep_goes_on() {
    let sandbox = Sandbox::new();
    sandbox.write("plan.toml", format!("{SMALL}time_limit_seconds = 3\ncooling_seconds = 0"));
    sandbox.run_line("bench --plan plan.toml -p 0 -n 900000,2 -o out").with_status(1);
    let rows = sandbox.rows("out");
    assert_eq!(
        json!([rows[0]["status"], rows[1]["status"]]),
        json!(["timed out after 3 s; raise --time-limit", "ok"])
    );
}

#[test]
#[cfg(unix)]
fn a_hot_throttled_board_is_waited_for_retried_and_marked() {
    let sandbox = Sandbox::new();
    sandbox.write_script("bin/vcgencmd", r#"echo $1 >> asked; case $1 in
        get_throttled) echo throttled=0x50005;; measure_temp) echo "temp=75.0'C";;
        measure_clock) echo 'frequency(48)=600000000';; *) echo 'error=1 error_msg="Command not registered"';; esac"#);
    sandbox.write("plan.toml", format!("{SMALL}cooling_seconds = 1"));
    finish(&mut sandbox.command(&[
        "bench",
        "--plan",
        "plan.toml",
        "-p",
        "0",
        "-r",
        "2",
        "-o",
        "out",
    ]))
    .with_status(0);
    let row = &sandbox.rows("out")[0];
    assert_eq!(
        json!([
            row["status"],
            row["doubtful"],
            row["retried"],
            row["temperature_c"],
            row["frequency_mhz"]
        ]),
        json!(["ok", true, 2, 75.0, 600.0])
    );
    for doubt in ["under-voltage in 2 of 2 samples", "throttled in 2 of 2 samples"] {
        assert!(
            row["warnings"].as_array().unwrap().contains(&json!(doubt))
                && sandbox.read("out/index.html").contains(doubt)
        );
    }
    assert!(sandbox.read("asked").starts_with("get_throttled\npmic_read_adc\nmeasure_temp\n"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 150,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_plan_is_listed_or_refused_by_name(at in 0..SMALL.len(), byte in any::<u8>(), is_cut in any::<bool>()) {
        let (sandbox, mut bytes) = (Sandbox::new(), SMALL.as_bytes().to_vec());
        bytes[at] = byte;
        sandbox.write("plan.toml", if is_cut { &bytes[..at] } else { &bytes });
        let finished = sandbox.run_line("bench --plan plan.toml --dry-run");
        prop_assert!(finished.status == 0 || (finished.status == 2 && finished.errors.contains("plan.toml")), "{}", finished.errors);
    }
}
