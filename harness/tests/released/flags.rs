use crate::support::{Facts, Folder};

const COMMANDS: &str =
    "demo run serve tokenize inspect quantize trace diff verify eval bench report gate pull models";

/// The text of each flag in a page of help, from its names on.
fn entries(help: &str) -> Vec<String> {
    let mut entries = Vec::<String>::new();
    for line in help.lines() {
        let indent = line.len() - line.trim_start().len();
        match entries.last_mut() {
            _ if indent <= 6 && line.trim_start().starts_with('-') => {
                entries.push(line.trim().into())
            }
            Some(entry) if indent > 6 => *entry += &format!(" {}", line.trim()),
            _ => {}
        }
    }
    entries
}

fn bracketed<'a>(entry: &'a str, label: &str) -> Option<&'a str> {
    entry.split_once(&format!("[{label}: "))?.1.split([']', ',']).next()
}

#[test]
fn every_flag_keeps_its_names_value_default_and_variable() {
    let (folder, mut facts) = (Folder::new(), Facts::default());
    for command in COMMANDS.split(' ').chain([""]) {
        let help = folder.run(&format!("{command} -h"), 0);
        let usage = help.lines().find(|line| line.starts_with("Usage:")).unwrap();
        let required: Vec<_> = usage.split(' ').filter(|word| word.starts_with("--")).collect();
        for entry in entries(&help) {
            let words: Vec<_> = entry.split(' ').collect();
            let at = words.iter().position(|word| word.starts_with("--")).unwrap();
            let subject = format!("{command} {}", words[at]);
            let mut add = |fact: String| facts.add(subject.trim(), fact);
            let has_value = words.get(at + 1).is_some_and(|word| word.starts_with('<'));
            add(if has_value { "takes a value" } else { "takes none" }.into());
            if at > 0 {
                add(words[0].trim_end_matches(',').into());
            }
            if !required.contains(&words[at]) {
                add("optional".into());
            }
            // A default that is described in words may be described in others.
            if let Some(default) = bracketed(&entry, "default").filter(|it| !it.contains(' ')) {
                add(format!("default {default}"));
            }
            if let Some(variable) = bracketed(&entry, "env") {
                add(format!("env {variable}"));
            }
        }
    }
    facts.assert_cover("flags.txt");
}

/// Flags are read in order, so a last `--help` succeeds only if all before it were understood.
#[test]
fn aliases_lists_repeats_and_values_with_a_dash_are_understood() {
    let folder = Folder::new();
    for line in [
        "--offline run -tok a --repetition-penalty 1.1 -p -a --system -b --stop -c --stop d",
        "run -tok=a --presence-penalty -1 --frequency-penalty -1 --template-var a=1 --template-var b=2",
        "serve -tok a --cors http://localhost:1 --cors * --template-var a=1 --template-var b=2",
        "tokenize -tok a -p -a --system -b --template-var a=1 --template-var b=2",
        "trace -tok a --tokens 1,2 --tokens 3 --last-positions 8,9 --hooks a --hooks b",
        "trace -p -a",
        "verify -tok a --tokens 1,2 --board-binary a",
        "verify -p -a",
        "eval -tok a",
        "bench -m a,b -m c -q Q4_0,Q8_0 -t 1,2 -p 0,1 -n 0,1 -d 0,1 -c 1,2 --kv-type f16,tq4",
        "bench --draft a --draft b --draft-text a --draft-text b --shard 2/4",
        "bench --board a --board b --board-binary a --board-binary b",
        "bench --url a --url b",
        "report a b c",
        "diff a b",
        "gate --only a --only b --threshold 1.5% --board-binary a --board-binary b",
    ] {
        folder.run(&format!("{line} --help"), 0);
    }
    for line in ["run --unknown", "run -t 1,2", "run -m a -m b", "diff a b c"] {
        folder.run(&format!("{line} --help"), 2);
    }
}
