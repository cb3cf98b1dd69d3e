//! A stack that stays up between measurements, for benchmark harnesses.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use nestvm_protocol::{FpUse, Workload};

use crate::host::Host;
use crate::meter::{Case, Meter};
use crate::stack::{Launch, Launcher, Needs, StackArgs};

const SERIES_PARAMETER: &str = "/sys/module/kvm_arm/parameters/nested_fp_elision";

/// A running stack with default settings. It ends when dropped, or with the thread that booted it.
pub struct Bench {
    launch: Launch,
    meter: Meter,
}

/// What one operation cost.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Cost {
    /// On the emulator, this is virtual time.
    pub time: Duration,
    /// Traps taken by the host.
    pub l0_traps: f64,
}

impl Bench {
    /// Builds any missing image, and boots a stack on the host that `--host auto` chooses.
    pub fn boot(depth: usize) -> Result<Self> {
        anyhow::ensure!(depth > 0, "depth 0 has nothing to measure");
        let needs = Needs {
            scratch_disk: true,
            ..Default::default()
        };
        let launch = Launcher::new(&StackArgs::default(), &[depth])?.prepare_one(&needs)?;
        let meter = Meter::boot(&launch, &[])?;
        Ok(Self { launch, meter })
    }

    /// Whether stacks are emulated on this machine, and their time therefore virtual.
    pub fn is_emulated() -> bool {
        crate::host::choose(Default::default()).0.host == Host::Emulator
    }

    /// Whether this machine is the host and lacks the kernel series, so that [`Cost::l0_traps`]
    /// misses the traps handled inside the world switch.
    pub fn counts_are_partial() -> bool {
        !Self::is_emulated() && !Path::new(SERIES_PARAMETER).exists()
    }

    /// The number of operations that `nestvm measure` would do on this stack.
    pub fn default_ops(&self) -> u64 {
        Meter::default_ops(&self.launch)
    }

    /// Measures as `nestvm measure` does, with the same names for workloads and variants.
    pub fn measure(&mut self, workload: &str, variant: &str, ops: u64) -> Result<Cost> {
        let case = Case {
            workload: Workload::from_str(workload, false).map_err(|error| anyhow!(error))?,
            variant: variant
                .parse()
                .map_err(|cure| anyhow!("no variant {variant}; {cure}"))?,
            fp: FpUse::Fpsimd,
            ops: ops.max(1),
        };
        let run = self.meter.measure(&self.launch, &case)?;
        Ok(Cost {
            time: Duration::from_secs_f64(run.ns_per_op / 1e9),
            l0_traps: run.l0().traps_per_op,
        })
    }
}
