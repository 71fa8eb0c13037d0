//! The chat, on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use nix::sys::termios::{Termios, tcgetattr};
use serde_json::Value;

use crate::support::Sandbox;

const TIMEOUT: Duration = Duration::from_secs(60);
/// The editor turns bracketed paste on each time it starts to read.
const READING: &str = "\x1b[?2004h";
/// An answer that would go on for minutes.
const ENDLESS: &str = "-c 200000 -n 190000 --ignore-eos";

struct Chat {
    child: Child,
    keyboard: File,
    terminal: File,
    settings: Termios,
    screen: Receiver<Vec<u8>>,
    unread: String,
}

impl Chat {
    /// With `--json`, standard output goes to the file `out`.
    fn start(sandbox: &Sandbox, line: &str, variables: &[(&str, &str)]) -> Self {
        let pty = nix::pty::openpty(None, None).unwrap();
        // Unlike the originals, the clones are closed in other tests' children.
        let [keyboard, terminal] = [pty.master, pty.slave].map(|it| it.try_clone().unwrap());
        let [keyboard, terminal] = [keyboard, terminal].map(File::from);
        let settings = tcgetattr(&terminal).unwrap();
        let plain = sandbox.command(&[]);
        let mut command = Command::new("setsid");
        command.args(["--ctty", "env", "--default-signal"]).arg(plain.get_program());
        command.args(line.split(' ')).args(["-t", "1"]).current_dir(sandbox.path("")).env_clear();
        command.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let end = || terminal.try_clone().unwrap();
        let out = if line.contains("--json") {
            File::create(sandbox.path("out")).unwrap()
        } else {
            end()
        };
        command.envs(variables.iter().copied()).stdin(end()).stdout(out).stderr(end());
        let (sender, screen) = mpsc::channel();
        let mut shown = keyboard.try_clone().unwrap();
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = shown.read(&mut bytes) {
                let _ = sender.send(bytes[..count].to_vec());
            }
        });
        let child = command.spawn().unwrap();
        Self { child, keyboard, terminal, settings, screen, unread: String::new() }
    }

    fn press(&mut self, keys: &str) -> &mut Self {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    #[track_caller]
    fn expect(&mut self, text: &str) -> &mut Self {
        let started = Instant::now();
        while !self.unread.contains(text) {
            let Ok(bytes) = self.screen.recv_timeout(TIMEOUT.saturating_sub(started.elapsed()))
            else {
                panic!("found no {text:?} in {:?}", self.unread)
            };
            self.unread += &String::from_utf8_lossy(&bytes);
        }
        self.unread = self.unread.split_once(text).unwrap().1.into();
        self
    }

    #[track_caller]
    fn enter(&mut self, keys: &str) -> &mut Self {
        self.expect(READING).press(keys)
    }

    /// Ctrl-C is a signal once the editor has returned, which it shows with a new line.
    #[track_caller]
    fn interrupt_answer(&mut self) -> &mut Self {
        self.expect("\x1b[?2004l").expect("\n");
        std::thread::sleep(Duration::from_secs(1));
        self.press("\x03")
    }

    #[track_caller]
    fn end(&mut self) -> ExitStatus {
        let started = Instant::now();
        while self.child.try_wait().unwrap().is_none() {
            assert!(started.elapsed() < TIMEOUT, "{}", self.unread);
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(tcgetattr(&self.terminal).unwrap(), self.settings);
        self.child.wait().unwrap()
    }
}

impl Drop for Chat {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Its template shows only the last message, so a turn's prompt tells what was typed.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("last.jinja", "{{ messages[-1].content }}");
    sandbox
}

fn turns(sandbox: &Sandbox) -> Vec<Value> {
    serde_json::from_str::<Value>(&sandbox.read("out")).unwrap()["turns"]
        .as_array()
        .unwrap()
        .clone()
}

#[track_caller]
fn assert_prompts(sandbox: &Sandbox, expected: &[&str]) {
    let tokens = |text: &&str| sandbox.json(&["tokenize", "-p", text], 0)["tokens"].clone();
    let found = Vec::from_iter(turns(sandbox).iter().map(|turn| turn["prompt_tokens"].clone()));
    assert_eq!(found, Vec::from_iter(expected.iter().map(tokens)));
}

const RECORDED: &str = "run --template last.jinja -n 2 --json";

#[test]
fn a_model_alone_opens_a_chat_with_help() {
    let sandbox = sandbox();
    for line in ["run built-in -n 2", "-m built-in -n 2"] {
        let mut chat = Chat::start(&sandbox, line, &[]);
        chat.enter("/help\r").expect("Forget the conversation");
        chat.enter("/hlep\r").expect("/hlep is not a command");
        chat.enter("Hi\r").expect("2 generated");
        assert!(chat.enter("\x04").end().success());
    }
}

#[test]
fn lines_are_edited_recalled_pasted_and_abandoned() {
    let sandbox = sandbox();
    let mut chat = Chat::start(&sandbox, RECORDED, &[]);
    chat.enter("fox\x01The \r").enter("\x1b[A ran\r");
    chat.enter("given\\\r").enter("up\x03").enter("one\\\r").enter("two\r");
    chat.enter("\x1b[200~/a\r\n\tb\x1b[201~\r").enter("/usr/bin\r").enter(" /help\r");
    assert!(chat.enter("typed\rahead\r\x04").end().success());
    let typed =
        ["The fox", "The fox ran", "one\ntwo", "/a\n\tb", "/usr/bin", " /help", "typed", "ahead"];
    assert_prompts(&sandbox, &typed);
}

#[test]
fn history_is_private_bounded_and_optional() {
    let sandbox = sandbox();
    let chat = |line: &str, variables, keys: &str| {
        assert!(Chat::start(&sandbox, line, variables).enter(keys).enter("\x04").end().success());
    };
    sandbox.write("cache/chat-history", String::from_iter((0..1500).map(|it| format!("{it}\n"))));
    chat(RECORDED, &[], "one\\\rtwo\r");
    let saved = sandbox.read("cache/chat-history");
    assert!(saved.lines().count() <= 1001 && saved.contains("1499"));
    let mode = sandbox.path("cache/chat-history").metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);

    chat(&format!("{RECORDED} --no-history"), &[], "\x1b[Asecret\r");
    assert_prompts(&sandbox, &["secret"]);
    chat(RECORDED, &[("TOKSCOPE_NO_HISTORY", "1")], "secret\r");
    chat(RECORDED, &[], &format!("\x1b[200~{}\x1b[201~\r", "long ".repeat(2000)));
    sandbox.run_line("models --remove all").with_status(0);
    assert_eq!(sandbox.read("cache/chat-history"), saved);
    chat(RECORDED, &[], "\x1b[A\r");
    assert_prompts(&sandbox, &["one\ntwo"]);

    sandbox.write("cache/chat-history", b"\xff\n");
    let mut damaged = Chat::start(&sandbox, RECORDED, &[]);
    assert!(damaged.expect("history is not saved").enter("a\r").enter("\x04").end().success());
}

#[test]
fn ctrl_c_stops_a_prefill_or_an_answer_and_the_chat_goes_on() {
    let sandbox = sandbox();
    let mut chat = Chat::start(&sandbox, &format!("run --json {ENDLESS}"), &[]);
    chat.enter(&format!("\x1b[200~{}\x1b[201~\r", "q z ".repeat(40_000)));
    chat.interrupt_answer().expect("the message is left out");
    for message in ["Once\r", "And?\r"] {
        chat.enter(message).interrupt_answer().expect("the answer so far is kept");
    }
    assert!(chat.enter("/exit\r").end().success());

    let [first, second] = &turns(&sandbox)[..] else { panic!("expected two turns") };
    assert_eq!(first["finish"], "cancelled");
    let said = serde_json::json!([
        {"role": "user", "content": "Once"},
        {"role": "assistant", "content": first["text"]},
    ]);
    sandbox.write("said", said.to_string());
    let expected = sandbox.json(&["tokenize", "--messages", "said", "-p", "And?"], 0);
    assert_eq!(second["prompt_tokens"], expected["tokens"]);
}

#[test]
fn a_signal_leaves_the_terminal_as_it_was() {
    let sandbox = sandbox();
    for (signal, keys, shown) in [(15, "half", "half"), (15, "Once\r", "\n"), (1, "half", "half")] {
        let mut chat = Chat::start(&sandbox, &format!("run {ENDLESS}"), &[]);
        chat.enter(keys).expect(shown);
        let kill = format!("kill -{signal} {}", chat.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert_eq!(chat.end().signal(), Some(signal));
        chat.expect("\x1b[?2004l");
    }
}

#[test]
fn ctrl_c_still_ends_a_run_that_is_no_chat() {
    let sandbox = sandbox();
    let mut run = Chat::start(&sandbox, &format!("run -p Once {ENDLESS}"), &[]);
    assert_eq!(run.expect("past them").press("\x03").end().signal(), Some(2));
}

#[test]
fn a_dumb_terminal_chats_without_the_editor() {
    let sandbox = sandbox();
    let mut chat = Chat::start(&sandbox, RECORDED, &[("TERM", "dumb")]);
    chat.expect("> ").press("/help\r").expect("Forget").expect("> ").press("Hi\r");
    assert!(chat.expect("> ").press("\x04").end().success());
    assert_prompts(&sandbox, &["Hi"]);
}
