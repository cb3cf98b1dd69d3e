//! The `nestvm-vmm` program.

fn main() -> std::process::ExitCode {
    nestvm_vmm::cli::main()
}
