//! Firecracker's flags.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use crate::config::Logger;

/// An empty variable is off, as in a unit file's `NAME=`.
fn switch(text: &str) -> Result<bool, &'static str> {
    match &*text.trim().to_lowercase() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "" | "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("set NESTVM_ENABLE_NV2 to 1 or 0"),
    }
}

/// Runs one arm64 virtual machine, whose guest can be a hypervisor, as Firecracker would.
#[derive(Debug, Parser)]
#[command(name = "nestvm-vmm")]
pub struct Arguments {
    /// Where the HTTP API listens. Only a dead socket there is replaced
    #[arg(long, value_name = "PATH", default_value = "/run/firecracker.socket")]
    pub api_sock: PathBuf,
    /// Boot this Firecracker configuration straight away. It may have the extra key `nested`
    #[arg(long, value_name = "PATH")]
    pub config_file: Option<PathBuf>,
    /// Serve no API
    #[arg(long, requires = "config_file")]
    pub no_api: bool,
    /// Put virtio devices on PCI instead of MMIO, which halves the traps per request
    #[arg(long)]
    pub enable_pci: bool,
    /// Start the guest at EL2, so that it can be a hypervisor, whatever the configuration says
    #[arg(long, env = "NESTVM_ENABLE_NV2", value_parser = switch)]
    pub enable_nv2: bool,
    /// Log the time at which the guest writes 123 to address 0x40000000
    #[arg(long)]
    pub boot_timer: bool,
    /// JSON for the metadata service to start with
    #[arg(long, value_name = "PATH")]
    pub metadata: Option<PathBuf>,
    /// The most metadata, as compact JSON [default: --http-api-max-payload-size]
    #[arg(long, value_name = "BYTES")]
    pub mmds_size_limit: Option<usize>,
    /// The VM's name: up to 64 letters, digits and hyphens
    #[arg(long, default_value = "anonymous-instance", value_parser = parse_id)]
    pub id: String,
    /// Install no system call filter
    #[arg(long)]
    pub no_seccomp: bool,
    /// Use these filters, compiled by Firecracker's seccompiler-bin, instead of the built-in ones
    #[arg(long, value_name = "PATH", conflicts_with = "no_seccomp")]
    pub seccomp_filter: Option<PathBuf>,
    /// Write how the VM ended to this file, as JSON
    #[arg(long, value_name = "PATH")]
    pub end_report: Option<PathBuf>,
    /// End the VM if the host cannot keep a drive's write, instead of giving the guest an I/O error
    #[arg(long)]
    pub exit_on_write_error: bool,
    /// The longest request body
    #[arg(long, value_name = "BYTES", default_value_t = 51200)]
    pub http_api_max_payload_size: usize,

    /// Log to this file or FIFO instead of standard output
    #[arg(long, value_name = "PATH")]
    log_path: Option<PathBuf>,
    /// Off, Error, Warn, Info (the default), Debug or Trace
    #[arg(long)]
    level: Option<String>,
    /// Log only modules whose path starts with this
    #[arg(long)]
    module: Option<String>,
    /// Show each log line's level
    #[arg(long)]
    show_level: bool,
    /// Show each log line's source file and line
    #[arg(long)]
    show_log_origin: bool,
    /// Write metrics to this file or FIFO
    #[arg(long, value_name = "PATH")]
    pub metrics_path: Option<PathBuf>,

    /// From the jailer: the monotonic clock when it started
    #[arg(long, value_name = "MICROSECONDS")]
    pub start_time_us: Option<u64>,
    /// From the jailer: this process's CPU time when it started
    #[arg(long, value_name = "MICROSECONDS")]
    pub start_time_cpu_us: Option<u64>,
    /// From the jailer: the CPU time of this process's parent
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 0)]
    pub parent_cpu_time_us: u64,

    /// Print the version of Firecracker's interface that is offered, and this program's own
    #[arg(long, short = 'V')]
    pub version: bool,
    /// Print the version of the snapshot format
    #[arg(long)]
    pub snapshot_version: bool,
    /// Print the format version of a snapshot's state file
    #[arg(long, value_name = "PATH")]
    pub describe_snapshot: Option<PathBuf>,
}

fn parse_id(id: &str) -> Result<String, &'static str> {
    let valid = (1..=64).contains(&id.len()) && id.chars().all(|c| c.is_alphanumeric() || c == '-');
    valid
        .then(|| id.into())
        .ok_or("use 1 to 64 letters, digits and hyphens")
}

impl Arguments {
    pub fn read(words: impl Iterator<Item = OsString>) -> Result<Self, clap::Error> {
        // Firecracker ignores everything after a bare `--`.
        let words: Vec<_> = words.take_while(|word| word != "--").collect();
        let is_retired = |word: &OsString| word.as_encoded_bytes().starts_with(b"--seccomp-level");
        if words.iter().any(is_retired) {
            return Err(Self::command().error(
                ErrorKind::UnknownArgument,
                "--seccomp-level is gone from Firecracker; remove it, or for level 0 use --no-seccomp",
            ));
        }
        Self::try_parse_from(words)
    }

    pub fn logger(&self) -> Logger {
        Logger {
            log_path: self.log_path.clone(),
            level: self.level.clone(),
            show_level: Some(self.show_level),
            show_log_origin: Some(self.show_log_origin),
            module: self.module.clone(),
        }
    }
}
