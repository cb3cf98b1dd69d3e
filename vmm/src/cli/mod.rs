//! The `nestvm-vmm` command, with Firecracker's flags and exit codes.

mod process;

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use crate::boot::cmdline;
use crate::config::VmConfig;
use crate::machine::Transport;
use crate::resources::Resources;

const BAD_ARGUMENTS: u8 = 153;
const MAX_CONFIG_LEN: u64 = 1 << 20;

/// Firecracker's flags that this VMM lacks.
const UNSUPPORTED_FLAGS: [&str; 17] = [
    "--api-sock",
    "--boot-timer",
    "--describe-snapshot",
    "--http-api-max-payload-size",
    "--level",
    "--log-path",
    "--metadata",
    "--metrics-path",
    "--mmds-size-limit",
    "--module",
    "--parent-cpu-time-us",
    "--seccomp-filter",
    "--show-level",
    "--show-log-origin",
    "--snapshot-version",
    "--start-time-cpu-us",
    "--start-time-us",
];

/// Runs one arm64 virtual machine, whose guest can be a hypervisor.
#[derive(Debug, Parser)]
#[command(name = "nestvm-vmm", version)]
struct Arguments {
    /// A Firecracker configuration, which may have the extra key `nested`
    #[arg(long, value_name = "PATH")]
    config_file: PathBuf,
    /// Boot straight away, without an API socket
    #[arg(long, required = true)]
    no_api: bool,
    /// Put virtio devices on PCI instead of MMIO, which halves the traps per request
    #[arg(long)]
    enable_pci: bool,
    /// The VM's name: up to 64 letters, digits and hyphens
    #[arg(long, default_value = "anonymous-instance", value_parser = parse_id)]
    id: String,
    /// Install no system call filter
    #[arg(long)]
    no_seccomp: bool,
}

fn parse_id(id: &str) -> Result<String, &'static str> {
    let valid = (1..=64).contains(&id.len()) && id.chars().all(|c| c.is_alphanumeric() || c == '-');
    valid
        .then(|| id.into())
        .ok_or("use 1 to 64 letters, digits and hyphens")
}

fn parse_arguments(words: impl Iterator<Item = OsString>) -> Result<Arguments, clap::Error> {
    // Firecracker ignores everything after a bare `--`.
    let words: Vec<_> = words.take_while(|word| word != "--").collect();
    match UNSUPPORTED_FLAGS
        .iter()
        .find(|flag| words.iter().any(|word| word == *flag))
    {
        Some(flag) => {
            let message = format!("{flag} is not supported by nestvm-vmm");
            Err(Arguments::command().error(ErrorKind::UnknownArgument, message))
        }
        None => Arguments::try_parse_from(words),
    }
}

/// Does what the process's arguments say, and returns its exit code.
pub fn main() -> ExitCode {
    let arguments = match parse_arguments(env::args_os()) {
        Ok(arguments) => arguments,
        Err(error) => {
            // With the stream closed, there is nobody to tell.
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { BAD_ARGUMENTS } else { 0 });
        }
    };
    let outcome = run(&arguments);
    process::restore_terminal();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("nestvm-vmm: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn read_config(path: &Path) -> Result<VmConfig> {
    let mut text = String::new();
    let mut file = fs::File::open(path)?.take(MAX_CONFIG_LEN + 1);
    file.read_to_string(&mut text)?;
    ensure!(
        file.limit() > 0,
        "a configuration can be at most 1 MiB long"
    );
    Ok(VmConfig::from_json(&text)?)
}

fn run(arguments: &Arguments) -> Result<()> {
    process::handle_fatal_errors().context("cannot handle signals")?;
    let path = &arguments.config_file;
    let config = read_config(path).with_context(|| path.display().to_string())?;
    let transport = if arguments.enable_pci {
        Transport::Pci
    } else {
        Transport::Mmio
    };
    let cmdline = cmdline::build(&config, transport)?;
    let resources = Resources::open(&config)?;
    if cmdline::wants_console(&config) {
        process::give_terminal_to_guest().context("cannot set up the terminal")?;
    }
    boot(&config, transport, &cmdline, resources)
}

#[cfg(target_arch = "aarch64")]
fn boot(config: &VmConfig, transport: Transport, cmdline: &str, host: Resources) -> Result<()> {
    let mut events = crate::events::EventLoop::new().context("cannot create the event loop")?;
    let vm = crate::kvm::RunningVm::boot(config, transport, cmdline, host, &mut events)?;
    while !vm.has_ended() {
        events.turn(-1).context("cannot wait for events")?;
    }
    vm.finish(&events)
}

#[cfg(not(target_arch = "aarch64"))]
fn boot(_: &VmConfig, _: Transport, _: &str, _: Resources) -> Result<()> {
    Err(crate::host::ProbeError::NotArm64.into())
}
