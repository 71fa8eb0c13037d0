//! Models without -m, and lines without a command.

use serde_json::Value;

use crate::support::{Sandbox, finish, fixture};

fn with_model() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("m.gguf", std::fs::read(fixture("builtin/model.gguf")).unwrap());
    sandbox
}

fn out(sandbox: &Sandbox, line: &str) -> String {
    sandbox.run_line(line).with_status(0).out
}

#[test]
fn short_lines_do_what_their_long_forms_do() {
    let sandbox = with_model();
    sandbox.copy_fixture("llama-odd", "model");
    let sampled = "-n 8 --seed 3";
    for (short, long) in [
        ("m.gguf", "inspect -m m.gguf"),
        ("model", "inspect -m model"),
        ("--offline m.gguf:Q8_0 --json", "inspect -m m.gguf:Q8_0 --json"),
        ("--json built-in --offline", "inspect --json"),
        ("-m m.gguf --all", "inspect -m m.gguf --all"),
        ("tokenize m.gguf Once", "tokenize -m m.gguf -p Once"),
        ("predict m.gguf built-in", "predict -m m.gguf,built-in"),
    ] {
        assert_eq!(out(&sandbox, short), out(&sandbox, long), "{short}");
    }
    let expected = out(&sandbox, &format!("run -m m.gguf -p Once --temp 2 {sampled}"));
    for short in [
        "run m.gguf -p Once",
        "run m.gguf Once",
        "-m m.gguf -p Once",
        "--offline -p Once --model=m.gguf",
        "-p Once",
        "m.gguf -p Once",
        "m.gguf Once --offline",
    ] {
        assert_eq!(
            out(&sandbox, &format!("{short} --temperature 2 {sampled}")),
            expected,
            "{short}"
        );
    }
    sandbox.write("input", "Once");
    for line in ["run m.gguf", "-m m.gguf"] {
        let line = format!("{line} --temp 2 {sampled}");
        let mut command = sandbox.command(&Vec::from_iter(line.split(' ')));
        command.stdin(std::fs::File::open(sandbox.path("input")).unwrap());
        assert_eq!(finish(&mut command).with_status(0).out, expected, "{line}");
    }
}

#[test]
fn words_are_a_message_for_a_model_with_a_template() {
    let sandbox = Sandbox::new();
    sandbox.copy_fixture("llama-odd", "chatty");
    sandbox
        .write("chatty/tokenizer.json", std::fs::read(fixture("builtin/tokenizer.json")).unwrap());
    sandbox.write("chatty/chat_template.jinja", "Q: {{ messages[0].content }} A:");
    let text = |words: &[&str]| sandbox.json(words, 0)["text"].clone();
    assert_eq!(text(&["tokenize", "chatty", "Why", "so?"]), "Q: Why so? A:");
    assert_eq!(text(&["tokenize", "chatty", "-p", "Why"]), "Why");
    assert_eq!(text(&["tokenize", "built-in", "Why"]), "Why");
}

#[test]
fn mistakes_are_told_apart() {
    let sandbox = with_model();
    for (line, reason) in [
        ("serv", "'serve'"),
        ("serv m.gguf", "'serve'"),
        ("--offline inspct m.gguf", "'inspect'"),
        ("--verison", "--version"),
        ("--json inspect", "put it first"),
        ("-m m.gguf serve --port 0", "put it first"),
        ("m.gguf serve --port 0", "put it first"),
        ("-m m.gguf Hello", "a prompt needs -p"),
        ("run Hello", "A prompt goes after the model"),
        ("missing.gguf", "missing.gguf: no such file"),
        ("run missing.gguf", "missing.gguf: no such file"),
        ("m.gguf --jsno", "--json"),
        ("m.gguf -p a --tempe 0", "--temp"),
        ("run m.gguf a -p b", "cannot be used with"),
        ("run -m m.gguf Hello", "a prompt needs -p"),
        ("inspect --revision main", "required"),
        ("inspect m.gguf --revision main", "expected a hub id"),
        ("pull", "required"),
        ("unpack --check", "required"),
    ] {
        sandbox.run_line(line).refused_for(reason);
    }
    let commands = "run serve tokenize inspect quantize imatrix pack unpack trace dump verify eval \
                    bench predict gate pull";
    for command in commands.split(' ') {
        sandbox.run(&[command, "m.gguf", "-m", "m.gguf"]).refused_for("either with -m or without");
    }
}

#[test]
fn a_file_does_not_take_a_commands_place() {
    let sandbox = with_model();
    std::fs::copy(sandbox.path("m.gguf"), sandbox.path("models")).unwrap();
    assert!(sandbox.json(&["models"], 0)["derived"].is_array());
    assert_eq!(sandbox.json(&["./models"], 0), sandbox.json(&["inspect", "./models"], 0));
}

#[test]
fn a_model_without_its_flag_is_never_the_output() {
    let sandbox = with_model();
    out(&sandbox, "pack m.gguf:Q8_0 -o m.tokscope");
    let contents = || ["m.gguf", "m.tokscope"].map(|it| std::fs::read(sandbox.path(it)).unwrap());
    let before = contents();
    for line in [
        "quantize m.gguf -q Q8_0 -o ./m.gguf",
        "trace m.gguf:Q8_0 -p a -o m.gguf",
        "pack m.tokscope -o m.tokscope",
        "unpack m.tokscope -o m.tokscope",
    ] {
        sandbox.run_line(line).refused_for("is an input");
    }
    assert!(contents() == before);
}

#[test]
fn bench_without_a_folder_prints_its_tables_and_leaves_nothing() {
    let sandbox = with_model();
    std::fs::create_dir(sandbox.path("tmp")).unwrap();
    let line = Vec::from_iter("bench m.gguf -p 8 -n 4 -r 1 -t 1 --no-kl".split(' '));
    let found = finish(sandbox.command(&line).env("TMPDIR", sandbox.path("tmp"))).with_status(0);
    assert!(found.out.contains("decode") && serde_json::from_str::<Value>(&found.out).is_err());
    assert!(found.errors.contains("-o DIR keeps them"), "{}", found.errors);
    let count = |folder| sandbox.path(folder).read_dir().unwrap().count();
    assert_eq!((count(""), count("tmp")), (3, 0), "the model, the cache and tmp");
}
