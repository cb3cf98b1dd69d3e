//! The `nestvm` command.

fn main() -> std::process::ExitCode {
    nestvm::main()
}
