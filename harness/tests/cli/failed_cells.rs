//! A model that cannot be had, and whatever hangs, cost their own cells and no more.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::{Sandbox, fixture};

const SMALL: &str = "bench -t 1 -p 0 -n 2 -r 1 --no-kl -o out";

#[track_caller]
fn assert_statuses(rows: &[Value], expected: &[&str]) {
    let found: Vec<_> = rows.iter().map(|row| row["status"].as_str().unwrap()).collect();
    let agree = found.iter().zip(expected).all(|(found, expected)| match *expected {
        "ok" => *found == "ok",
        _ => found.contains(expected),
    });
    assert!(agree && found.len() == expected.len(), "{found:?}");
}

/// Whatever hangs in these tests does so for ten minutes, so the bound is no speed target.
fn failed_rows(sandbox: &Sandbox, flags: &str) -> Vec<Value> {
    let started = Instant::now();
    sandbox.run_line(&format!("{SMALL} {flags}")).with_status(1);
    assert!(started.elapsed() < Duration::from_secs(100));
    sandbox.rows("out")
}

#[test]
fn a_bad_model_quantization_or_draft_fails_only_its_own_cells() {
    let (sandbox, good) = (Sandbox::new(), std::fs::read(fixture("llama-mixed.gguf")).unwrap());
    sandbox.write("cut.gguf", &good[..good.len() / 2]);
    sandbox.write("text", "Once");
    sandbox.copy_fixture("qwen3", "alien");
    let config =
        sandbox.read("alien/config.json").replace("qwen3", "alien").replace("Qwen3", "Alien");
    sandbox.write("alien/config.json", config);
    let flags = "-m absent.gguf,cut.gguf,built-in,alien,built-in:Q9_9";
    let rows = failed_rows(&sandbox, flags);
    assert_statuses(&rows, &["no such file", "cut.gguf", "ok", "alien", "Q9_9"]);
    assert_eq!(rows[0]["model"], "absent.gguf");
    let listing = sandbox.run_line(&format!("{SMALL} {flags} --dry-run")).with_status(1).out;
    assert_eq!(listing.matches("cannot run").count(), 4);

    sandbox.write("cut.gguf", good);
    let mended = failed_rows(&sandbox, flags);
    assert!(mended[1]["status"] == "ok" && mended[2] == rows[2]);
    assert_statuses(
        &failed_rows(&sandbox, "--draft absent --draft-text text"),
        &["ok", "the draft"],
    );
    assert_statuses(&failed_rows(&sandbox, "-m built-in,absent --shard 2/2"), &["no such file"]);
    sandbox.run_line(&format!("{SMALL} -m absent,alien")).refused_for("absent: no such file");
}

#[test]
fn the_time_limit_is_not_stretched_by_the_allowance_for_cooling() {
    let rows = failed_rows(&Sandbox::new(), "-d 900000 --time-limit 1");
    assert_statuses(&rows, &["timed out after 1 s"]);
}

#[cfg(target_os = "linux")]
mod elsewhere {
    use super::*;

    /// An `ssh` that runs its command here, with the programs in `remote-bin` first.
    fn write_ssh(sandbox: &Sandbox, prologue: &str) {
        let body = "for last; do :; done; PATH=$PWD/remote-bin:$PATH exec sh -c \"$last\"";
        sandbox.write_script("bin/ssh", &format!("{prologue}\n{body}"));
    }

    #[test]
    fn a_peer_that_hangs_is_ended_with_its_children() {
        let sandbox = Sandbox::new();
        sandbox.write_script("peer", "[ $1 = --help ] && exit; sleep 600 & echo $! > child; wait");
        assert_statuses(
            &failed_rows(&sandbox, "--peer peer --time-limit 4"),
            &["ok", "timed out after 4 s"],
        );
        let state = std::fs::read_to_string(format!("/proc/{}/stat", sandbox.read("child").trim()));
        assert!(!state.is_ok_and(|state| state.contains("(sleep) S")));
    }

    #[test]
    fn a_worker_that_cannot_keep_its_own_time_is_ended() {
        let sandbox = Sandbox::new();
        sandbox.write_script("bin/stuck", "[ -e used ] && exec sleep 600; touch used; exec \"$@\"");
        sandbox.write(
            "plan.toml",
            "[[boards]]\nhost = 'local'\nlauncher = ['stuck']\nemulated = true",
        );
        assert_statuses(
            &failed_rows(&sandbox, "--plan plan.toml --time-limit 1"),
            &["timed out after 1 s"],
        );
    }

    #[test]
    fn a_board_that_hangs_at_login_or_in_a_copy_is_given_up() {
        for prologue in ["exec sleep 600", "case $* in *'cat >'*) exec sleep 600; esac"] {
            let sandbox = Sandbox::new();
            write_ssh(&sandbox, prologue);
            let rows = failed_rows(&sandbox, "--board pi -d 0,1 --time-limit 1");
            assert_statuses(&rows, &["timed out after 1 s"; 2]);
        }
    }

    #[test]
    fn a_64_bit_kernel_gets_the_arm_binary_whatever_its_programs() {
        let sandbox = Sandbox::new();
        write_ssh(&sandbox, "");
        sandbox.write("arm", [&b"\x7fELF\x02"[..], &[0; 13], &[183, 0]].concat());
        sandbox.write_script("remote-bin/getconf", "echo 32");
        // This stand-in for a binary is copied there, but cannot start.
        let copied = "does not start on the board";
        for (cpu, outcome) in [("aarch64", copied), ("armv8l", copied), ("armv7l", "arm_64bit=1")] {
            sandbox.write_script(
                "remote-bin/uname",
                &format!("[ $1 = -m ] && echo {cpu} || echo Linux"),
            );
            assert_statuses(&failed_rows(&sandbox, "--board pi --board-binary arm"), &[outcome]);
        }
    }
}
