use anyhow::Result;
use clap::{Arg, Command, ValueHint};
use clap_complete::Shell;

use super::Outcome;
use crate::console;

/// The generated function offers options for an empty word, where a model is wanted. With no offer,
/// bash completes files itself.
const BASH_FILES: &str = r#"
_tokscope_or_files() {
    _tokscope "$@"
    if [[ $2 != -* && ${COMPREPLY[0]-} == -* ]]; then
        local word offers=("${COMPREPLY[@]}")
        COMPREPLY=()
        for word in "${offers[@]}"; do
            [[ $word == -* ]] || COMPREPLY+=("$word")
        done
    fi
}
complete -F _tokscope_or_files -o bashdefault -o default tokscope
"#;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(tokscope completions bash)    # in ~/.bashrc
  source <(tokscope completions zsh)     # in ~/.zshrc, after compinit
  tokscope completions fish > ~/.config/fish/completions/tokscope.fish")]
pub struct Arguments {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(arguments: &Arguments, all: Command) -> Result<Outcome> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut offered(&all), "tokscope", &mut script);
    let script = String::from_utf8(script)?;
    console::print(&match arguments.shell {
        Shell::Bash => script + BASH_FILES,
        Shell::Zsh => for_zsh(&script),
        _ => script,
    })?;
    Ok(Outcome::Passed)
}

/// As generated, no option is completed after a model, and no file in a command's place.
fn for_zsh(script: &str) -> String {
    let commands = r#"'tokscope commands' commands "$@""#;
    script.replace("\n'*::", "\n'*:").replace(commands, &format!("{commands} || _files"))
}

/// The command without its hidden ones, which clap_complete would offer too.
fn offered(all: &Command) -> Command {
    let visible = || all.get_subcommands().filter(|command| !command.is_hide_set());
    let commands = visible().map(|command| {
        command.clone().mut_args(|argument| {
            match (command.get_name(), argument.get_id().as_str()) {
                ("man", "command") => argument
                    .value_parser(Vec::from_iter(visible().map(|it| it.get_name().to_owned()))),
                _ => with_hint(argument),
            }
        })
    });
    // These need no command before them.
    let of_run = [
        Arg::new("model").short('m').long("model").help("The model to run"),
        Arg::new("prompt").short('p').long("prompt").help("The text to continue"),
    ];
    Command::new("tokscope")
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments().cloned().chain(of_run.map(with_hint)))
        .subcommands(commands)
}

/// Models are strings rather than paths, since they may be hub ids, so clap cannot tell. In bash,
/// only `FilePath` copes with spaces in a name.
fn with_hint(argument: Arg) -> Arg {
    let names = argument.get_value_names().unwrap_or_default();
    let names_file = argument.get_long() == Some("model")
        || argument.get_value_hint() == ValueHint::AnyPath
        || names.iter().any(|name| ["MODEL", "FILE", "PATH"].iter().any(|it| name.contains(it)));
    let is_file = names_file && argument.get_action().takes_values();
    if is_file { argument.value_hint(ValueHint::FilePath) } else { argument }
}
