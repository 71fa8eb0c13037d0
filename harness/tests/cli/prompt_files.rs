//! `run --prompts`.

use serde_json::{Value, json};

use crate::support::{Finished, Sandbox, column, finish};

fn batch(name: &str, contents: impl AsRef<[u8]>, flags: &str) -> Finished {
    let sandbox = Sandbox::new();
    sandbox.write(name, contents);
    let line = format!("run --prompts {name} -t 1 {flags}");
    let mut command = sandbox.command(&Vec::from_iter(line.split(' ')));
    finish(command.stdin(std::fs::File::open(sandbox.path(name)).unwrap()))
}

fn answers(name: &str, contents: impl AsRef<[u8]>, flags: &str) -> Vec<Value> {
    let out = batch(name, contents, &format!("{flags} --json")).with_status(0).out;
    out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn each_answer_is_what_its_prompt_and_seed_give_alone() {
    let sandbox = Sandbox::new();
    let long = "Once upon a time there was a fox. ".repeat(4);
    let prompts = [&long[..], "The fox", "The fox", "Né à", "A", &long[..60], "It was"];
    // The stop string ends the answers out of order.
    for flags in ["-n 30 --stop .", "-n 30 --stop . --system Brief", "-n 90 -c 128 --ignore-eos"] {
        let found = answers("-", prompts.join("\n"), &format!("{flags} --seed 7 --max-batch 3"));
        assert_eq!(column(&found, "seed"), json!([7, 8, 9, 10, 11, 12, 13]));
        for (prompt, found) in prompts.iter().zip(&found) {
            let seed = found["seed"].to_string();
            let line = ["run", "-t", "1", "-p", prompt, "--seed", &seed];
            let alone = sandbox.json(&Vec::from_iter(line.into_iter().chain(flags.split(' '))), 0);
            for field in ["prompt_tokens", "tokens", "text", "finish"] {
                assert_eq!(found[field], alone[field], "{flags}: {prompt}");
            }
        }
    }
}

#[test]
fn more_prompts_than_are_held_at_once_keep_their_order() {
    let found = answers("many", "A\n".repeat(300), "-n 9 --stop e --max-batch 2");
    assert_eq!(column(&found, "line"), (1..=300).collect::<Value>());
}

#[test]
fn as_text_each_answer_has_a_heading() {
    let (contents, flags) = ("Once\n\nThe fox\n", "-n 6 --seed 4");
    let texts = column(&answers("p", contents, flags), "text");
    let [first, second] = [0, 1].map(|index| texts[index].as_str().unwrap());
    let found = batch("p", contents, flags).with_status(0);
    assert_eq!(found.out, format!("==> line 1 <==\n{first}\n==> line 3 <==\n{second}\n"));
    assert!(found.errors.contains("--seed 4"));
}

#[test]
fn json_lines_have_prompts_or_messages() {
    let sandbox = Sandbox::new();
    let tokens =
        |words: &[&str]| sandbox.json(&[&["tokenize"], words].concat(), 0)["tokens"].clone();
    let [user, system] = ["user", "system"].map(|role| json!({"role": role, "content": "Hi"}));
    let lines = [
        json!({"prompt": "a\nb", "id": "first", "answer": "c"}),
        json!({"messages": [user], "prompt": null}),
        json!({"messages": [system, user]}),
    ];
    let contents = lines.map(|line| line.to_string()).join("\n");
    let whole = tokens(&["--system", "Hi", "-p", "Hi"]);
    let found = answers("p", &contents, "-n 1");
    let expected = json!([tokens(&["-p", "a\nb"]), tokens(&["--chat", "-p", "Hi"]), whole]);
    assert_eq!(column(&found, "prompt_tokens"), expected);
    assert_eq!(column(&found, "id"), json!(["first", null, null]));
    let [first, second] = ["a\nb", "Hi"].map(|text| tokens(&["--system", "S", "-p", text]));
    let found = answers("p", &contents, "-n 1 --system S");
    assert_eq!(column(&found, "prompt_tokens"), json!([first, second, whole]));
    assert!(batch("p", &contents, "-n 1").errors.contains(r#"ignoring "answer""#));
}

#[test]
fn files_from_other_systems_read_like_a_clean_one() {
    let tokens = |contents: &[u8]| column(&answers("p", contents, "-n 1"), "prompt_tokens");
    let expected = tokens("Né à\nThe fox\n".as_bytes());
    for [first, second] in
        [["Né à", "The fox"], [r#"{"prompt": "Né à"}"#, r#"{"prompt": "The fox"}"#]]
    {
        let windows = format!("\u{feff}{first}\r\n \r\n{second}\r\n\r\n");
        for contents in [
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            windows.into_bytes(),
            format!("{first}\r{second}").into_bytes(),
            format!("\u{feff}{first}\n\u{feff}{second}").into_bytes(),
        ] {
            assert_eq!(tokens(&contents), expected, "{contents:?}");
        }
    }
    assert_eq!(answers("p.txt", "{\"a\": 1} is JSON\n{\"b\": 2}", "-n 1").len(), 2);
}

#[test]
fn a_bad_line_is_named_before_any_answer() {
    let long = json!({"prompt": "Once upon a time ".repeat(20)}).to_string();
    for (second, reason) in [
        (&br#"{"prompt": "a""#[..], "the JSON is not valid"),
        (b"plain text", "the JSON is not valid"),
        (b"[]", "found a list"),
        (br#"{"text": "a"}"#, "found neither"),
        (br#"{"prompt": 1}"#, "expected a string"),
        (br#"{"prompt": ""}"#, "the prompt has no tokens"),
        (br#"{"prompt": "a", "messages": []}"#, "found both"),
        (br#"{"messages": []}"#, "expected \"messages\" to end"),
        (br#"{"messages": ["a"]}"#, "expected \"messages\" to be"),
        (br#"{"messages": [{"role": "User", "content": "a"}]}"#, "found the role"),
        (b"caf\xe9", "found bytes that are not UTF-8"),
        (b"a\0b\0", "found a zero byte"),
        (long.as_bytes(), "at least"),
    ] {
        let contents = [b"{\"prompt\": \"a\"}\n\n", second].concat();
        batch("p", contents, "-c 16").refused_for(&format!("p: line 3: {reason}"));
    }
    batch("-", "{\"text\": \"a\"}", "-n 1").refused_for("standard input: line 1: found neither");
    batch("p", "A title\n{\"prompt\": \"a\"}", "-n 1").refused_for("p: line 1");
    batch("p", "\n \n", "-n 1").refused_for("p: found no prompt");
    batch("p", "a", "-p b").refused_for("cannot be used with");
    Sandbox::new().run_line("run --prompts missing").refused_for("missing");
}
