//! The options that say what to measure, and on which stacks.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::Result;
use clap::ValueEnum;
use clap::builder::PossibleValue;
use nestvm_protocol::{FpUse, IoReach, Workload};

use crate::commands::attach;
use crate::copies::{Copies, CopyIn};
use crate::stack::StackArgs;
use crate::variant::Variant;
use crate::workload::{MAX_OPS, MAX_QUEUE_DEPTH, block_size, disk_delay, uses_folder};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The work to measure
    #[arg(
        long,
        value_name = "W[,W]",
        value_delimiter = ',',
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
    /// Requests that a block workload submits together [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_QUEUE_DEPTH.into()))]
    pub queue_depth: Option<u32>,
    /// The size of a block workload's requests [default: 4k; 512k for blk-seq]
    #[arg(long, value_name = "BYTES", value_parser = block_size)]
    pub block_size: Option<u32>,
    /// Where the workloads' disk, and their peer on the network, are
    #[arg(long, value_name = "END", default_value_t)]
    pub reach: IoReach,
    /// Have every disk answer this late, such as 100us, so that the guest sleeps meanwhile
    #[arg(long, value_name = "TIME", value_parser = disk_delay)]
    pub disk_delay: Option<u32>,
    /// Copy a file or directory to the deepest level, for COMMAND; may be repeated
    #[arg(long, value_name = "HOST:GUEST", requires = "command")]
    pub copy: Vec<OsString>,
    /// A program to measure. It runs once, and its cost is divided by --ops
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

    pub fn workloads(&self) -> Vec<Workload> {
        let chosen = self.workload.iter().flat_map(|selection| match selection {
            Selection::One(workload) => vec![*workload],
            // Those need another kernel, and programs rely on what `all` stands for.
            Selection::All => built_in()
                .filter(|each| !uses_folder(*each) && !each.uses_snapshots())
                .collect(),
        });
        let command = (!self.command.is_empty()).then_some(Workload::Command);
        chosen.chain(command).collect()
    }
}

/// One word of `--workload`.
#[derive(Clone, Copy, PartialEq)]
enum Selection {
    One(Workload),
    All,
}

impl ValueEnum for Selection {
    fn value_variants<'a>() -> &'a [Self] {
        static ALL: LazyLock<Vec<Selection>> = LazyLock::new(|| {
            let each = built_in().map(Selection::One);
            each.chain([Selection::All]).collect()
        });
        &ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        match self {
            Self::One(workload) => workload.to_possible_value(),
            Self::All => Some(
                PossibleValue::new("all")
                    .help("Each of the above, except those of folders and snapshots"),
            ),
        }
    }
}

fn built_in() -> impl Iterator<Item = Workload> {
    let all = Workload::value_variants().iter().copied();
    all.filter(|workload| !matches!(workload, Workload::Command | Workload::Mixed))
}
