//! The `tokscope` command.

fn main() -> std::process::ExitCode {
    tokscope::cli::main()
}
