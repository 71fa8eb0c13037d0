//! Shell completions and man pages.

use crate::support::{Sandbox, finish};

#[test]
fn every_shell_gets_the_visible_commands_only() {
    let sandbox = Sandbox::new();
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        let script = sandbox.run(&["completions", shell]).with_status(0).out;
        assert!(script.contains("quantize") && script.contains("temperature"), "{shell}");
        // The flags of serve's pools speak of workers too.
        let mut lines =
            script.lines().filter(|it| !it.contains("-workers") && !it.contains("placement"));
        assert!(!lines.any(|it| it.contains("worker") || it.contains("sampler")), "{shell}");
    }
    // The changes to zsh's script depend on how it is generated.
    let zsh = sandbox.run_line("completions zsh").out;
    assert!(zsh.contains("'*:words") && zsh.contains("|| _files"));
    sandbox.run_line("completions csh").refused_for("bash");
}

#[cfg(unix)]
#[test]
fn bash_completes_commands_options_and_models() {
    let sandbox = Sandbox::new();
    sandbox.write("script", sandbox.run_line("completions bash").with_status(0).out);
    sandbox.write("my model.gguf", "");
    let offers = |line: &str| {
        let script = r#"source ./script; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
            _tokscope_or_files tokscope "${COMP_WORDS[COMP_CWORD]}" "${COMP_WORDS[COMP_CWORD - 1]}"
            IFS='|'; echo -n "${COMPREPLY[*]}""#;
        let mut bash = std::process::Command::new("bash");
        bash.args(["-c", script, "bash", "tokscope"]).args(line.split(' '));
        finish(bash.current_dir(sandbox.path(""))).with_status(0).out
    };
    assert_eq!(offers("se"), "serve");
    assert_eq!(offers("run --tempe"), "--temperature");
    assert_eq!(offers("serve -m my"), "my model.gguf");
    assert_eq!(offers("-m my"), "my model.gguf");
    assert_eq!(offers("man qu"), "quantize");
    assert!(offers("completions ").starts_with("bash|"));
    assert_eq!(offers("run "), "", "bash then completes files itself");
}

#[test]
fn each_visible_command_has_a_page() {
    let sandbox = Sandbox::new();
    let own = sandbox.run_line("man").with_status(0).out;
    assert!(own.contains(r"tokscope\-run(1)") && !own.contains("worker"), "{own}");
    let run = sandbox.run_line("man run").with_status(0).out;
    assert!(run.contains(".TH tokscope-run 1") && run.contains(r"\-\-offline"), "{run}");
    assert!(run.contains(r"\-\-temperature"), "{run}");
    sandbox.run_line("man worker").refused_for("expected one of demo, run");

    for _ in 0..2 {
        sandbox.run_line("man -o pages").with_status(0);
    }
    let count = sandbox.path("pages").read_dir().unwrap().count();
    assert_eq!(count, 1 + own.matches("(1)").count());
    assert_eq!(
        [sandbox.read("pages/tokscope.1"), sandbox.read("pages/tokscope-run.1")],
        [own, run]
    );

    sandbox.write("mine/tokscope-run.1", "my notes");
    sandbox.run_line("man -o mine").refused_for("did not write");
    sandbox.run_line("man -o mine/tokscope-run.1").refused_for("expected a folder");
    assert_eq!(sandbox.read("mine/tokscope-run.1"), "my notes");
    assert!(!sandbox.path("mine/tokscope.1").exists());
}

#[test]
fn a_page_never_holds_the_key_from_the_environment() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command(&["man", "serve"]);
    let page = finish(command.env("TOKSCOPE_API_KEY", "hunter2")).with_status(0).out;
    assert!(page.contains("TOKSCOPE_API_KEY") && !page.contains("hunter2"));
}
