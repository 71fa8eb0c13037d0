//! These need OpenSSH's server, qemu and `cargo build-pi`: `cargo test --workspace -- --ignored`.

use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;

use crate::sshd::{Sshd, wait_until};
use crate::support::{Sandbox, column, fixture};

const AWKWARD: &str = r#"it's a "board" $(touch hacked) \ !x"#;

fn pi_binary() -> String {
    let target =
        PathBuf::from(env!("CARGO_TARGET_TMPDIR")).with_file_name("aarch64-unknown-linux-gnu");
    target.join("release/tokscope").display().to_string()
}

fn write_plan(sandbox: &Sandbox, settings: &str, with_arm: bool) {
    let board = |name: &str| {
        format!(
            "[[boards]]\nname = {:?}\nhost = 'board'\nfolder = {:?}\n",
            name,
            format!("{AWKWARD}/{name}")
        )
    };
    let arm = format!(
        "{}binary = {:?}\nlauncher = ['qemu-aarch64', '-cpu', 'cortex-a53']\n",
        board("arm"),
        pi_binary()
    );
    let common = "kl = false\nthreads = [1]\nrepetitions = 2\nprompt_tokens = [0]";
    sandbox.write(
        "plan.toml",
        format!("{common}\n{settings}\n{}{}", board("native"), if with_arm { &arm } else { "" }),
    );
}

fn start_sweep(sandbox: &Sandbox) -> Child {
    sandbox
        .command(&["bench", "--plan", "plan.toml", "-o", "out"])
        .stdout(Stdio::null())
        .spawn()
        .unwrap()
}

/// Each process that runs in a board's folder, with whether it has a model open.
fn on_boards(sandbox: &Sandbox) -> Vec<(PathBuf, bool)> {
    let processes = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let ours = processes.filter(|path| {
        path.join("cwd").read_link().is_ok_and(|cwd| cwd.starts_with(sandbox.path("home")))
    });
    let has_model = |path: &PathBuf| {
        std::fs::read_to_string(path.join("maps")).is_ok_and(|maps| maps.contains("/models/"))
    };
    ours.map(|path| (path.clone(), has_model(&path))).collect()
}

fn wait_for_cell(sandbox: &Sandbox, rows: usize) {
    let is_running =
        || sandbox.rows("out").len() >= rows && on_boards(sandbox).iter().any(|(_, busy)| *busy);
    wait_until("a cell runs", is_running);
}

#[test]
#[ignore = "needs sshd, qemu and cargo build-pi"]
fn two_boards_come_through_a_dropped_connection_and_a_killed_runner() {
    let sandbox = Sandbox::new();
    let (sshd, model) = (Sshd::start(&sandbox), format!("a {AWKWARD}"));
    sandbox.copy_fixture("llama-biased", &model);
    let models = [model.clone(), format!("{model}:Q4_0")];
    write_plan(
        &sandbox,
        &format!("models = {models:?}\ngenerated_tokens = [300]\ndepths = [0, 9]"),
        true,
    );

    let mut runner = start_sweep(&sandbox);
    wait_for_cell(&sandbox, 1);
    sshd.network.cut();
    wait_for_cell(&sandbox, sandbox.rows("out").len() + 1);
    runner.kill().unwrap();
    runner.wait().unwrap();
    wait_until("the boards are idle", || on_boards(&sandbox).is_empty());
    let before = sandbox.rows("out");
    assert!((2..8).contains(&before.len()));

    let resumed = sandbox.run_line("bench --plan plan.toml -o out").with_status(0);
    let rows = sandbox.rows("out");
    assert!(before.iter().all(|row| rows.contains(row)) && resumed.errors.contains("resuming"));
    assert_eq!(column(&rows, "board"), json!([["native"; 4], ["arm"; 4]].concat()));
    assert_eq!(column(&rows, "emulated"), json!([[false; 4], [true; 4]].concat()));
    assert_eq!((&rows[7]["kernels"], &rows[7]["model"]), (&json!("neon"), &json!(model)));
    assert!(
        sandbox.read("out/devices.csv").lines().skip(1).all(|line| line.starts_with("native,"))
    );
    assert!(
        !sandbox.path("home/hacked").exists()
            && sandbox.path("home").join(AWKWARD).join("arm/models").exists()
    );

    let again = sandbox.run_line("bench --plan plan.toml -n 2 -d 0 -o other").with_status(0);
    assert!(!again.errors.contains("copying"), "{}", again.errors);
}

#[test]
#[ignore = "needs sshd"]
fn a_broken_copy_is_resumed_and_a_damaged_one_replaced() {
    let sandbox = Sandbox::new();
    let sshd = Sshd::start(&sandbox);
    let bench = |model: &str| {
        sshd.network.sent_bytes.store(0, SeqCst);
        let arguments = [
            "bench", "--board", "board", "-m", model, "-t", "1", "-p", "0", "-n", "2", "--fresh",
            "-o", "out",
        ];
        (sandbox.run(&arguments).with_status(0).errors, sshd.network.sent_bytes.load(SeqCst))
    };
    bench(&fixture("llama-mixed.gguf"));
    let original = std::fs::read(fixture("builtin/model.gguf")).unwrap();
    let folders = || {
        let models = sandbox.path("home/.cache/tokscope/board/models").read_dir().unwrap();
        models.map(|folder| folder.unwrap().path())
    };
    sshd.network.stall_after_bytes.store(original.len() * 2 / 3, SeqCst);
    let (log, sent) = std::thread::scope(|scope| {
        let sweep = scope.spawn(|| bench("built-in"));
        let held = |folder: PathBuf| {
            folder.join("model.gguf.partial").metadata().map_or(0, |file| file.len())
        };
        wait_until("half arrives", || {
            folders().any(|folder| held(folder) > original.len() as u64 / 2)
        });
        sshd.network.cut();
        sweep.join().unwrap()
    });
    assert!(log.contains("resuming the copy") && sent < original.len() * 5 / 4, "{sent}: {log}");

    let mut copies = folders().map(|folder| folder.join("model.gguf"));
    let copy = copies.find(|path| std::fs::read(path).unwrap() == original).unwrap();
    std::fs::write(&copy, [&original[..original.len() - 1], b"x"].concat()).unwrap();
    bench("built-in");
    assert!(std::fs::read(&copy).unwrap() == original);
}

#[test]
#[ignore = "needs sshd"]
fn a_board_that_drops_off_or_kills_a_cell_leaves_rows_that_say_so() {
    let sandbox = Sandbox::new();
    let sshd = Sshd::start(&sandbox);
    write_plan(&sandbox, "generated_tokens = [2, 900000, 900001, 3]\nreconnect_seconds = 0", false);
    let mut runner = start_sweep(&sandbox);
    wait_for_cell(&sandbox, 1);
    let (process, _) = on_boards(&sandbox).into_iter().find(|(_, busy)| *busy).unwrap();
    let kill = format!("kill -ILL {}", process.file_name().unwrap().display());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    wait_for_cell(&sandbox, 2);
    sshd.network.is_down.store(true, SeqCst);
    sshd.network.cut();
    assert_eq!(runner.wait().unwrap().code(), Some(1));
    wait_until("the board is idle", || on_boards(&sandbox).is_empty());
    let rows = sandbox.rows("out");
    assert_eq!(rows.len(), 4);
    for (row, start) in
        rows.iter().zip(["ok", "crashed (signal 4)", "no connection", "no connection"])
    {
        assert!(row["status"].as_str().unwrap().starts_with(start), "{}", row["status"]);
    }
}

#[test]
#[ignore = "needs sshd and cargo build-pi"]
fn a_board_that_cannot_be_used_says_why() {
    let sandbox = Sandbox::new();
    let _sshd = Sshd::start(&sandbox);
    let status = |host: &str| {
        sandbox
            .run(&[
                "bench",
                "--board",
                host,
                "--board-binary",
                &pi_binary(),
                "-p",
                "0",
                "-o",
                "out",
            ])
            .with_status(1);
        sandbox.rows("out")[0]["status"].as_str().unwrap().to_owned()
    };
    assert!(status("stranger").contains("Host key verification failed"));
    sandbox.write_script("remote-bin/df", "echo heading; echo disk 9 8 1 99% /");
    assert!(status("board").contains("1.00 KiB of disk space free"));
    for (cpu, reason) in [("armv7l", "32-bit system"), ("riscv64", "--board-binary")] {
        sandbox
            .write_script("remote-bin/uname", &format!("[ $1 = -m ] && echo {cpu} || echo Linux"));
        assert!(status("board").contains(reason));
    }
}

#[test]
#[ignore = "needs sshd, qemu and cargo build-pi"]
fn verify_runs_on_the_board_and_reports_here() {
    let sandbox = Sandbox::new();
    let _sshd = Sshd::start(&sandbox);
    let mut trace = crate::support::Edited::of("traces/llama-biased.safetensors");
    trace.row("logits", 2).iter_mut().for_each(|value| *value *= 1.01);
    trace.save(&sandbox, "faulty.safetensors");
    let model = fixture("llama-biased");
    let arguments = [
        "verify",
        "--board",
        "board",
        "-m",
        &model,
        "--reference",
        "faulty.safetensors",
        "-o",
        "out",
    ];
    assert_eq!(sandbox.json(&arguments, 1)["failures"], json!(["logits"]));
    assert!(sandbox.read("out/index.html").contains("logits"));

    for (folder, template) in [("m", "{{ 1 }}"), ("base", "{{ 2 }}")] {
        sandbox.copy_fixture("llama-biased", folder);
        let tokenizer = std::fs::read(fixture("builtin/tokenizer.json")).unwrap();
        sandbox.write(&format!("{folder}/tokenizer.json"), tokenizer);
        sandbox.write(&format!("{folder}/chat_template.jinja"), template);
    }
    let trace = fixture("traces/llama-biased.safetensors");
    let converted =
        ["verify", "--board", "board", "-m", "m", "--base", "base", "--reference", &trace];
    assert_eq!(sandbox.json(&converted, 1)["failures"], json!(["chat_template"]));

    // A board that says it is ARM gets the ARM binary, which `chmod` wraps in an emulator.
    sandbox.write_script("remote-bin/uname", "[ $1 = -m ] && echo aarch64 || echo Linux");
    let wrap = r#"cp "$2" arm && /bin/chmod +x arm && echo 'exec qemu-aarch64 -cpu cortex-a76 ./arm "$@"' > "$2""#;
    sandbox.write_script("remote-bin/chmod", &format!(r#"{wrap} && /bin/chmod +x "$2""#));
    let report = sandbox.json(&["verify", "--board", "board", "--board-binary", &pi_binary()], 0);
    assert_eq!(report["kernels"], "dotprod");
    assert!(report["title"].as_str().unwrap().ends_with("emulated"));
}
