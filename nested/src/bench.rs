//! A stack that stays up between measurements, for benchmark harnesses.

use std::cell::RefCell;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use clap::ValueEnum;
use nestvm_images::PageSize;
use nestvm_protocol::{FpUse, Io, IoReach, Length, Vcpus, Workload};

use crate::case::Case;
use crate::copies::Copies;
use crate::host::Host;
use crate::meter::Meter;
use crate::results::Run;
use crate::stack::{Launch, LaunchOptions, Launcher, StackArgs};
use crate::variant::Variant;
use crate::workload::{self, WorkloadRequirements};

const SERIES_PARAMETER: &str = "/sys/module/kvm_arm/parameters/nested_fp_elision";

/// A running stack with default settings. It ends when dropped, or with the thread that booted it.
pub struct Bench(RefCell<Running>);

struct Running {
    requirements: WorkloadRequirements,
    launch: Launch,
    meter: Meter,
    /// Whether it has had the one `pagefault` that it can measure.
    is_used_up: bool,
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
        let running = Running::boot(depth, Io::Relay, WorkloadRequirements::default(), Vcpus(1));
        Ok(Self(running?.into()))
    }

    /// As [`Self::boot`], but the workloads' I/O ends at the host, by the path that `--io` names.
    pub fn boot_reaching_host(depth: usize, io: &str) -> Result<Self> {
        let io = io
            .parse()
            .map_err(|cure| anyhow!("no I/O path {io}; {cure}"))?;
        let requirements = WorkloadRequirements {
            reach: IoReach::Host,
            ..Default::default()
        };
        Ok(Self(
            Running::boot(depth, io, requirements, Vcpus(1))?.into(),
        ))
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

    /// As [`Self::default_ops_of`], for `mmio`. It is 1 if the stack has failed.
    pub fn default_ops(&self) -> u64 {
        self.default_ops_of("mmio").unwrap_or(1)
    }

    /// The number of operations of `workload` that `nestvm measure` does on this stack, with the
    /// default variant. It measures once to find out.
    pub fn default_ops_of(&self, workload: &str) -> Result<u64> {
        let run = (self.0.borrow_mut()).measure(named(workload)?, Variant::default(), None);
        Ok(run?.key.ops)
    }

    /// Measures as `nestvm measure --ops` does, with the same names for workloads and variants. The
    /// stack boots anew if the workload needs a device that it lacks, or a stack of its own.
    pub fn measure(&mut self, workload: &str, variant: &str, ops: u64) -> Result<Cost> {
        self.cost(workload, variant, Some(ops.max(1)))
    }

    /// As [`Self::measure`], for as long as `nestvm measure` does by default.
    pub fn measure_usual_window(&mut self, workload: &str, variant: &str) -> Result<Cost> {
        self.cost(workload, variant, None)
    }

    fn cost(&mut self, workload: &str, variant: &str, ops: Option<u64>) -> Result<Cost> {
        let variant = variant
            .parse()
            .map_err(|cure| anyhow!("no variant {variant}; {cure}"))?;
        let run = self.0.get_mut().measure(named(workload)?, variant, ops)?;
        Ok(Cost {
            time: Duration::from_secs_f64(run.ns_per_op / 1e9),
            l0_traps: run.l0().traps_per_op,
        })
    }
}

impl Running {
    fn boot(
        depth: usize,
        io: Io,
        requirements: WorkloadRequirements,
        vcpus: Vcpus,
    ) -> Result<Self> {
        ensure!(depth > 0, "depth 0 has nothing to measure");
        let requirements = requirements.with(Workload::BlkRead);
        let mut stack = StackArgs::default();
        stack.settings.io = Some(vec![io]);
        stack.settings.levels.options.vcpus = Some(vcpus);
        let options = LaunchOptions {
            requirements,
            ..Default::default()
        };
        let launch = Launcher::new(&stack, &[depth])?.prepare_one(&options)?;
        Ok(Self {
            requirements,
            meter: Meter::boot(&launch, &Copies::none(), &[])?,
            launch,
            is_used_up: false,
        })
    }

    fn measure(&mut self, workload: Workload, variant: Variant, ops: Option<u64>) -> Result<Run> {
        let depth = self.launch.depth();
        let deepest = &self.launch.levels[depth];
        let pages = workload::untouched_pages(deepest.config.memory, PageSize::default());
        let span = workload::span(workload, deepest.io, depth, pages);
        let case = Case {
            workload,
            variant,
            fp: FpUse::Fpsimd,
            blocks: workload::blocks(workload, None, None)?,
            command: Vec::new(),
            length: ops.map_or(Length::Time(span), Length::Ops),
            ends: Default::default(),
        };
        let kept = WorkloadRequirements {
            boots: false,
            folder: false,
            ..self.requirements
        };
        let (requirements, vcpus) = (
            kept.with(workload),
            Vcpus(1 + u8::from(workload == Workload::Ipi)),
        );
        if (requirements, vcpus) != (self.requirements, deepest.config.vcpus) || self.is_used_up {
            *self = Self::boot(depth, deepest.io, requirements, vcpus)?;
        }
        self.is_used_up = workload == Workload::Pagefault;
        let run = self.meter.measure(&self.launch, &case)?;
        if let Some(level) = run.key.fell_back_at {
            bail!("L{level} cannot take part in direct I/O");
        }
        Ok(run)
    }
}

fn named(name: &str) -> Result<Workload> {
    let workload = Workload::from_str(name, false).map_err(|error| anyhow!(error))?;
    ensure!(
        workload != Workload::Command,
        "a command takes `nestvm measure`"
    );
    Ok(workload)
}
