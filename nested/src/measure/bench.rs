//! A stack that stays up between measurements, for benchmark harnesses.

use std::num::NonZeroU8;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nestvm_images::PageSize;
use nestvm_protocol::{Io, IoEnd, Pages};

use super::meter::Meter;
use crate::host::Host;
use crate::options::StackArgs;
use crate::plan::workloads::{Need, WORKLOADS};
use crate::plan::{Case, StackRequest, untouched_pages};
use crate::stack::copies::Copies;
use crate::stack::{Launch, Launcher, application_overlay};

const SERIES_PARAMETER: &str = "/sys/module/kvm_arm/parameters/nested_fp_elision";

/// A stack with default settings. It ends when dropped, or with the thread that booted it.
pub struct Bench {
    launcher: Launcher,
    /// Of the latest stack.
    request: StackRequest,
    /// That stack, if it can be used again.
    running: Option<(Launch, Meter)>,
}

/// How a stack differs from the default one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scenario {
    /// It does not.
    Usual,
    /// I/O ends at the host, by the path that `--io` has this name for.
    ReachHost(&'static str),
    /// As with `--pages small`.
    SmallPages,
    /// As with `--guests`.
    Guests(NonZeroU8),
}

/// What one operation cost.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    /// On the emulator, this is virtual time.
    pub time: Duration,
    /// Traps taken by the host.
    pub l0_traps: f64,
}

impl Bench {
    /// For the host that `--host auto` chooses. Nothing boots until the first measurement.
    pub fn new(depth: usize, scenario: Scenario) -> Result<Self> {
        ensure!(depth > 0, "depth 0 has nothing to measure");
        let launcher = Launcher::new(&StackArgs::default(), &[depth])?;
        let mut request = launcher.request()?;
        match scenario {
            Scenario::Usual => {}
            Scenario::ReachHost(io) => {
                request.shape.io =
                    (io.parse::<Io>()).map_err(|cure| anyhow!("no I/O path {io}; {cure}"))?;
                request.io_end = IoEnd::Host;
            }
            Scenario::SmallPages => request.shape.levels[depth].options.pages = Some(Pages::Small),
            Scenario::Guests(count) => request.peers = count.get() - 1,
        }
        Ok(Self {
            launcher,
            request,
            running: None,
        })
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

    /// Measures as `nestvm measure` does by default, with the same names for workloads and variants.
    /// The stack boots anew if the workload needs a device that it lacks, or a stack of its own.
    pub fn measure(&mut self, workload: &str, variant: &str) -> Result<Cost> {
        let found = WORKLOADS.iter().find(|each| each.name == workload);
        let mut case = Case::new(found.with_context(|| format!("no workload {workload}"))?);
        case.variant = variant
            .parse()
            .map_err(|cure| anyhow!("no variant {variant}; {cure}"))?;
        case.ends.end = self.request.io_end;
        case.guests = self.request.peers + 1;

        let application = case.workload.application;
        let takes_no_devices = application.is_some() || case.workload.needs(Need::GuestToTime);
        let mut needs = self.request.needs.clone();
        needs.retain(|need| !need.changes_the_stack() && !takes_no_devices);
        needs.extend(case.workload.needs);
        if (&needs, application) != (&self.request.needs, self.request.application) {
            self.running = None;
            (self.request.needs, self.request.application) = (needs, application);
        }
        let (launch, mut meter) = self.running.take().map_or_else(|| self.boot(), Ok)?;
        let memory = launch.levels[launch.depth()].config.memory;
        let pages = untouched_pages(memory, PageSize::default());
        case.set_length(None, &self.request.shape, pages)?;
        let run = meter.measure(&launch, &case)?;
        // Samples of an application must come from several boots, since those differ.
        if !case.workload.needs(Need::OwnStack) && application.is_none() {
            self.running = Some((launch, meter));
        }
        if let Some(level) = run.key.fell_back_at {
            bail!("L{level} cannot take part in direct I/O");
        }
        Ok(Cost {
            time: Duration::from_secs_f64(run.ns_per_op / 1e9),
            l0_traps: run.l0().traps_per_op,
        })
    }

    fn boot(&self) -> Result<(Launch, Meter)> {
        let mut request = self.request.clone();
        request.attached.image = request.application.map(application_overlay).transpose()?;
        let launch = self.launcher.prepare_one(&request)?;
        let meter = Meter::boot(&launch, &Copies::none(), &[])?;
        Ok((launch, meter))
    }
}
