//! The agent: `init` of every level of a stack, and a plain process on a host.
//!
//! It carries out one node of the plan: it starts the node's guests and relays, or does the work.

mod check;
mod init;
mod link;
mod measure;
mod relay;
mod role;
mod system;
mod vm;

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::Parser;
use nestvm_protocol::Entry;

use link::Uplink;
use measure::{boot, drivers, probe, sandbox, snapshots};

#[derive(Parser)]
#[command(no_binary_name = true)]
enum Arguments {
    #[command(flatten)]
    Entry(Entry),
    #[command(name = nestvm_folder::SERVER_COMMAND)]
    ServeFolder(nestvm_folder::ServerArgs),
}

fn main() -> ExitCode {
    match start() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("nestvm-agent: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn start() -> Result<()> {
    let is_init = std::process::id() == 1;
    let mut words: Vec<_> = std::env::args_os().skip(1).collect();
    if is_init {
        // Words that the kernel does not know come first, and Cloud Hypervisor adds a setting last.
        words.retain(|word| !word.as_encoded_bytes().contains(&b'='));
        words.drain(..words.len().saturating_sub(1));
    }
    let arguments = Arguments::try_parse_from(words);
    let entry = match arguments.map_err(|_| anyhow!("only nestvm starts this program"))? {
        Arguments::Entry(entry) => entry,
        Arguments::ServeFolder(args) => return nestvm_folder::serve(&args),
    };
    match entry {
        Entry::BootProbe => boot::probe(),
        Entry::SnapshotProbe => init::load_modules().and_then(|()| probe::main()),
        Entry::Sandbox => init::load_modules().and_then(|()| sandbox::live()),
        Entry::Guest | Entry::EmulatedHost if is_init => init::run(&entry),
        Entry::Guest => role::serve(Uplink::vsock()?, &std::env::temp_dir()),
        Entry::EmulatedHost => role::serve(Uplink::serial_port()?, &std::env::temp_dir()),
        Entry::Host { directory } => {
            init::leave_level_to_its_owner();
            role::serve(Uplink::stdio()?, &directory)
        }
        Entry::Probe => vm::print_capabilities(),
        Entry::Unpack { script, lengths } => system::unpack::unpack(&script, &lengths),
        Entry::Checker => check::checker::main(),
        Entry::CheckAlone { level } => check::alone::main(level),
        Entry::Partner { fp } => drivers::ping_pong::partner(fp),
        Entry::ServePages { socket, memory } => snapshots::pager::main(&socket, &memory),
    }
}
