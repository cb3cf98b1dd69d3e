//! The options that describe a stack, and which of them wins.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use nestvm_protocol::Transport;

use super::file;
use super::values::{Depth, El2, Kernel, Memory, SveVl, Timeout, Vcpus, Vmm};
use crate::host::Place;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Stack")]
pub struct StackArgs {
    /// Read these settings, level by level, from a file. Options win over it
    #[arg(long, value_name = "FILE.toml")]
    pub stack: Option<PathBuf>,
    #[command(flatten)]
    pub settings: Settings,
    /// Keep every level's console log in this directory, even after success
    #[arg(long, value_name = "DIR")]
    pub logs: Option<PathBuf>,
    /// Print no progress
    #[arg(short, long)]
    pub quiet: bool,
}

/// What the options, or the top of a stack file, say.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
pub struct Settings {
    /// The level where the work runs; 0 is the host itself. `measure` takes a list
    #[arg(long, value_name = "N", value_delimiter = ',')]
    pub depth: Option<Vec<Depth>>,
    /// Where L0 is: auto, kvm, emulator or ssh://DEST. `measure` takes several [default: auto]
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    pub host: Option<Vec<Place>>,
    /// End a stack that has not finished after this long
    #[arg(long, value_name = "SECONDS")]
    pub timeout: Option<Timeout>,
    /// The last hypervisor's VMM: nestvm, qemu, firecracker=PATH or cloud-hypervisor=PATH.
    /// `measure` takes a list [default: nestvm]
    #[arg(long, value_name = "VMM", value_delimiter = ',')]
    pub vmm: Option<Vec<Vmm>>,
    /// SVE vector length. `measure` takes a list [default: the host's; 256 on the emulator]
    #[arg(long = "sve-vl", value_name = "BITS|off", value_delimiter = ',')]
    pub sve_lengths: Option<Vec<SveVl>>,
    #[command(flatten)]
    pub levels: LevelSettings,
}

#[derive(Clone, Debug, Default, PartialEq, clap::Args, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LevelSettings {
    /// Processors of the deepest level; those above are sized to hold it [default: 1]
    #[arg(long, value_name = "N")]
    #[serde(deserialize_with = "file::parsed")]
    pub vcpus: Option<Vcpus>,
    /// RAM of the deepest level, as 512, 512M or 2G [default: 512]
    #[arg(long, value_name = "MIB")]
    #[serde(deserialize_with = "file::parsed")]
    pub memory: Option<Memory>,
    /// Start the deepest level at EL2, so that it can run guests of its own
    #[arg(long, value_name = "KIND", num_args = 0..=1, default_missing_value = "vhe")]
    #[serde(deserialize_with = "file::el2")]
    pub el2: Option<El2>,
    #[arg(skip)]
    #[serde(deserialize_with = "file::parsed")]
    pub sve_vl: Option<SveVl>,
    /// A release with the nestvm series, one without (7.3-stock), one with larger pages (7.3-64k), Debian's, or an image [default: 7.3]
    #[arg(long, value_name = "7.3|6.18|debian|IMAGE")]
    #[serde(deserialize_with = "file::parsed")]
    pub kernel: Option<Kernel>,
    /// How virtio devices are attached [default: pci]
    #[arg(long)]
    pub transport: Option<Transport>,
    /// More kernel arguments
    #[arg(long, value_name = "TEXT")]
    pub boot_args: Option<String>,
}

impl LevelSettings {
    fn or(self, other: Self) -> Self {
        Self {
            vcpus: self.vcpus.or(other.vcpus),
            memory: self.memory.or(other.memory),
            el2: self.el2.or(other.el2),
            sve_vl: self.sve_vl.or(other.sve_vl),
            kernel: self.kernel.or(other.kernel),
            transport: self.transport.or(other.transport),
            boot_args: self.boot_args.or(other.boot_args),
        }
    }

    /// What stack-wide settings say about one level.
    fn share(&self, is_deepest: bool) -> Self {
        Self {
            vcpus: self.vcpus.filter(|_| is_deepest),
            memory: self.memory.filter(|_| is_deepest),
            el2: self.el2.filter(|_| is_deepest),
            ..self.clone()
        }
    }
}

/// The options and the stack file together.
#[derive(Debug, Default)]
pub struct Description {
    pub options: Settings,
    pub file: Settings,
    pub file_levels: BTreeMap<usize, LevelSettings>,
}

impl Description {
    pub fn read(args: &StackArgs) -> Result<Self> {
        let from_file = args.stack.as_deref().map(file::read).transpose()?;
        Ok(Self {
            options: args.settings.clone(),
            ..from_file.unwrap_or_default()
        })
    }

    pub fn get<T: Clone>(&self, field: impl Fn(&Settings) -> &Option<T>) -> Option<T> {
        field(&self.options).clone().or(field(&self.file).clone())
    }

    /// The depths asked for, in order and once each.
    pub fn depths(&self) -> Option<Vec<usize>> {
        let last_described = self.file_levels.keys().max().filter(|level| **level > 0);
        let mut depths = match self.get(|settings| &settings.depth) {
            Some(depths) => depths.iter().map(|depth| depth.0).collect(),
            None => vec![*last_described?],
        };
        depths.sort_unstable();
        depths.dedup();
        Some(depths)
    }

    /// The settings of L0 to `depth`, with the first of the vector lengths asked for.
    pub fn levels(&self, depth: usize) -> Vec<LevelSettings> {
        self.levels_with(depth, 0)
    }

    /// The settings of L0 to `depth`, for each vector length asked for.
    pub fn levels_by_length(&self, depth: usize) -> Vec<Vec<LevelSettings>> {
        let lengths = self.get(|settings| &settings.sve_lengths);
        let choices = 0..lengths.map_or(1, |lengths| lengths.len());
        choices
            .map(|choice| self.levels_with(depth, choice))
            .collect()
    }

    fn levels_with(&self, depth: usize, length: usize) -> Vec<LevelSettings> {
        let settings = |level| {
            let share = |settings: &Settings| LevelSettings {
                sve_vl: settings.sve_lengths.iter().flatten().nth(length).copied(),
                ..settings.levels.share(level == depth)
            };
            let own = self.file_levels.get(&level).cloned().unwrap_or_default();
            share(&self.options).or(own).or(share(&self.file))
        };
        (0..=depth).map(settings).collect()
    }
}
