//! The options that say what to measure, and on which stacks.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, Command};
use nestvm_protocol::values::size;
use nestvm_protocol::{FpUse, IoEnd, MAX_OPS, SCRATCH_REGION_BYTES};
use nestvm_vmm::config::MAX_DELAY_US;

use crate::options::{Application, Attachments, StackArgs, Variant, attach};
use crate::plan::workloads::{ALL, COMMAND, WORKLOADS, Workload};
use crate::stack::copies::{Copies, CopyIn};
use crate::stack::fresh_overlay;

const MAX_QUEUE_DEPTH: u32 = 128;
/// Their hypervisor's agent must stay within the usual limit of 1024 descriptors.
const MAX_GUESTS: i64 = 128;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The work to measure, or a FILE.toml that defines an application of your own
    #[arg(
        long,
        value_name = "W[,W]",
        value_delimiter = ',',
        value_parser = SelectionParser,
        required_unless_present = "command"
    )]
    workload: Vec<Selection>,
    /// The optimisations to compare: off, fp, tuned, fp+SWITCH or tuned/off/tuned. Changes are shown against the first
    #[arg(long, value_name = "V[,V]", value_delimiter = ',', default_values_t = [Variant::default()])]
    pub variant: Vec<Variant>,
    /// Compare the kernel with and without this patch; repeat it for a series
    #[arg(long, value_name = "FILE")]
    pub patch: Vec<PathBuf>,
    /// The vector registers to use between operations
    #[arg(long, default_value = "fpsimd")]
    pub fp: FpUse,
    /// Operations per measurement [default: as many as give a steady figure]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=MAX_OPS))]
    pub ops: Option<u64>,
    /// Measure for this many times as long as usual; 1,10 shows how far a figure depends on that
    #[arg(long, value_name = "N[,N]", value_delimiter = ',', default_value = "1", conflicts_with_all = ["ops", "command"], value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub stretch: Vec<u32>,
    /// Give the last hypervisor this many guests, which all do the work at once
    #[arg(long, value_name = "N[,N]", value_delimiter = ',', default_value = "1", value_parser = clap::value_parser!(u8).range(1..=MAX_GUESTS))]
    pub guests: Vec<u8>,
    /// Requests that a block workload submits together [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_QUEUE_DEPTH.into()))]
    pub queue_depth: Option<u32>,
    /// The size of a block workload's requests [default: 4k; 512k for blk-seq]
    #[arg(long, value_name = "BYTES", value_parser = block_size)]
    pub block_size: Option<u32>,
    /// Where the workloads' disk, and their peer on the network, are
    #[arg(long, value_name = "END", default_value_t)]
    pub reach: IoEnd,
    /// Have every disk answer this late, such as 100us, so that the guest sleeps meanwhile
    #[arg(long, value_name = "TIME", value_parser = disk_delay)]
    pub disk_delay: Option<u32>,
    /// Copy a file or directory to the deepest level, for COMMAND; may be repeated
    #[arg(long, value_name = "HOST:GUEST", requires = "command")]
    pub copy: Vec<OsString>,
    /// A program to measure, or with --attach one to run on this machine. It runs once, and the cost is divided by --ops
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub attach: attach::Args,
    #[command(flatten)]
    pub stack: StackArgs,
}

impl Args {
    pub fn copies(&self) -> Result<Copies> {
        Copies::read(self.copy.iter().map(CopyIn::parse).collect::<Result<_>>()?)
    }

    /// This makes the image, if the cache lacks it.
    pub fn attachments(&self) -> Result<Attachments> {
        let mut attached = self.attach.read()?;
        attached.image = fresh_overlay(self.attach.image.as_deref())?;
        Ok(attached)
    }

    pub fn workloads(&self) -> Vec<&'static Workload> {
        let chosen = self.workload.iter().flat_map(|selection| match selection {
            Selection::One(workload) => vec![*workload],
            Selection::All => ALL.into_iter().filter_map(Workload::named).collect(),
        });
        chosen
            .chain((!self.command.is_empty()).then_some(&COMMAND))
            .collect()
    }
}

/// One word of `--workload`.
#[derive(Clone, Copy)]
enum Selection {
    One(&'static Workload),
    All,
}

/// Reads a workload's name, or the path of an application's file.
#[derive(Clone)]
struct SelectionParser;

fn names() -> impl Iterator<Item = PossibleValue> {
    let each = WORKLOADS
        .iter()
        .map(|it| PossibleValue::new(it.name).help(it.about));
    each.chain([PossibleValue::new("all").help(
        "Each of the above, except applications and those of folders, snapshots and sandboxes",
    )])
}

impl TypedValueParser for SelectionParser {
    type Value = Selection;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        word: &OsStr,
    ) -> Result<Selection, clap::Error> {
        let path = Path::new(word);
        if path
            .extension()
            .is_some_and(|it| it.eq_ignore_ascii_case("toml"))
        {
            let application = Application::read(path).map_err(|error| {
                let message = format!("cannot use the application {}: {error:#}\n", path.display());
                clap::Error::raw(ErrorKind::ValueValidation, message).with_cmd(command)
            })?;
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let workload = Workload::of_application(&name, application);
            return Ok(Selection::One(Box::leak(Box::new(workload))));
        }
        let name = PossibleValuesParser::new(names()).parse_ref(command, arg, word)?;
        Ok(Workload::named(&name).map_or(Selection::All, Selection::One))
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(names()))
    }
}

/// Reads `--block-size`.
fn block_size(text: &str) -> Result<u32, &'static str> {
    size(text, &[("", 1), ("b", 1), ("k", 1 << 10), ("m", 1 << 20)])
        .filter(|bytes| (512..=SCRATCH_REGION_BYTES).contains(bytes) && bytes % 512 == 0)
        .ok_or("use a multiple of 512 bytes up to 8M, such as 4096, 64k or 1M")
}

/// Reads `--disk-delay`, as microseconds.
fn disk_delay(text: &str) -> Result<u32, &'static str> {
    size(
        text,
        &[("us", 1), ("µs", 1), ("ms", 1000), ("s", 1_000_000)],
    )
    .filter(|delay| (1..=MAX_DELAY_US).contains(delay))
    .ok_or("use a whole time with its unit, up to 1s, such as 100us or 2ms")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delay_needs_its_unit() {
        for text in ["2000us", "2000 µs", "2ms"] {
            assert_eq!(disk_delay(text), Ok(2000), "{text}");
        }
        for text in ["100", "0us", "2s", "0.1ms"] {
            assert!(disk_delay(text).is_err(), "{text}");
        }
    }

    #[test]
    fn block_sizes_read_as_fio_users_write_them() {
        for text in ["65536", "64k", "64K", "64 KiB"] {
            assert_eq!(block_size(text), Ok(65536), "{text}");
        }
        for text in ["", "k", "100", "4.5k", "16M", "4096M", "1g", "-512"] {
            assert!(block_size(text).is_err(), "{text}");
        }
    }
}
