//! The ways in which the agent's program is started.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::values::{FpUse, name};

#[derive(Clone, Debug, PartialEq, clap::Subcommand)]
pub enum Entry {
    // As process 1.
    Guest,
    EmulatedHost,
    BootProbe,
    SnapshotProbe,
    Sandbox,

    // By nestvm.
    Host {
        directory: PathBuf,
    },
    Probe,
    Unpack {
        #[arg(allow_hyphen_values = true)]
        script: String,
        lengths: Vec<u64>,
    },

    // By another agent, or by a test.
    Checker,
    CheckAlone {
        level: usize,
    },
    Partner {
        fp: FpUse,
    },
    ServePages {
        socket: PathBuf,
        memory: PathBuf,
    },
}

impl Entry {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Guest => "guest",
            Self::EmulatedHost => "emulated-host",
            Self::BootProbe => "boot-probe",
            Self::SnapshotProbe => "snapshot-probe",
            Self::Sandbox => "sandbox",
            Self::Host { .. } => "host",
            Self::Probe => "probe",
            Self::Unpack { .. } => "unpack",
            Self::Checker => "checker",
            Self::CheckAlone { .. } => "check-alone",
            Self::Partner { .. } => "partner",
            Self::ServePages { .. } => "serve-pages",
        }
    }

    /// The arguments that the program reads as this entry.
    pub fn words(&self) -> Vec<OsString> {
        let mut words = vec![self.name().into()];
        match self {
            Self::Host { directory } => words.push(directory.into()),
            Self::Unpack { script, lengths } => {
                words.push(script.into());
                words.extend(lengths.iter().map(|length| length.to_string().into()));
            }
            Self::CheckAlone { level } => words.push(level.to_string().into()),
            Self::Partner { fp } => words.push(name(fp).into()),
            Self::ServePages { socket, memory } => words.extend([socket.into(), memory.into()]),
            _ => {}
        }
        words
    }
}

#[cfg(test)]
mod tests {
    use clap::{FromArgMatches, Subcommand};

    use super::*;

    #[test]
    fn every_entry_reads_its_own_words() {
        let unpack = |script: &str| Entry::Unpack {
            script: script.into(),
            lengths: vec![512, 0],
        };
        let entries = [
            Entry::Guest,
            Entry::EmulatedHost,
            Entry::BootProbe,
            Entry::SnapshotProbe,
            Entry::Sandbox,
            Entry::Host {
                directory: "/my tmp".into(),
            },
            Entry::Probe,
            unpack(""),
            unpack("-x; true"),
            Entry::Checker,
            Entry::CheckAlone { level: 2 },
            Entry::Partner { fp: FpUse::Sve },
            Entry::ServePages {
                socket: "a".into(),
                memory: "b".into(),
            },
        ];
        let program = Entry::augment_subcommands(clap::Command::new("agent").no_binary_name(true));
        for name in program.get_subcommands().map(clap::Command::get_name) {
            assert!(entries.iter().any(|entry| entry.name() == name), "{name}");
        }
        for entry in entries {
            let matches = program.clone().try_get_matches_from(entry.words());
            assert_eq!(Entry::from_arg_matches(&matches.unwrap()).unwrap(), entry);
        }
    }
}
