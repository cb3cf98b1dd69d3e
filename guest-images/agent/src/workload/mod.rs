//! The work that `nestvm measure` times.

pub mod block;
mod command;
pub mod folder;
mod install;
mod kernel;
mod messaging;
mod mixed;
pub mod mmio;
mod pattern;
pub mod ping_pong;
mod pinned;
pub mod socket;
mod vectors;
mod work;

use anyhow::{Context, Result, bail};
use nestvm_protocol::{IoReach, Job, Workload, WorkloadResources};

use crate::laps::Laps;
use crate::uplink::dial_hypervisor;
use block::{Access, Transfers};
use ping_pong::{PingPong, Placement};
pub use vectors::VectorUse;
pub use work::{Operation, Work};

pub fn open(job: &Job, resources: &WorkloadResources) -> Result<Box<dyn Work>> {
    let dial = || socket::dial_tcp(resources.network.context("the stack has no network")?);
    let transfers = |access| match resources.reach {
        IoReach::Above => Transfers::open(access, job.blocks),
        IoReach::Host => Transfers::open(access, job.blocks)?.beside_interrupt(),
    };
    Ok(match job.workload {
        Workload::Mmio => Box::new(mmio::RegisterWrite::open()?),
        Workload::BlkRead if resources.reach == IoReach::Host => {
            Box::new(transfers(Access::ScatteredRead)?)
        }
        Workload::BlkRead => Box::new(transfers(Access::RandomRead)?),
        Workload::BlkWrite => Box::new(transfers(Access::RandomWrite)?),
        Workload::BlkSeq => Box::new(transfers(Access::SequentialRead)?),
        Workload::NetRr => Box::new(socket::RequestResponse::over(dial()?)?),
        Workload::NetStream => {
            socket::keep_window_when_idle()?;
            Box::new(socket::Stream::over(dial()?)?)
        }
        Workload::Vsock => Box::new(socket::RequestResponse::over(dial_hypervisor()?)?),
        Workload::VsockStream => Box::new(socket::Stream::over(dial_hypervisor()?)?),
        Workload::Install => {
            let installer = resources.installer.as_ref();
            Box::new(install::Install::open(
                installer.context("the stack has no packages")?,
            )?)
        }
        Workload::Syscall => Box::new(kernel::SystemCall::new()),
        Workload::Ctxsw => Box::new(PingPong::start(Placement::OneCpu, job.fp)?),
        Workload::Messaging => Box::new(messaging::Group::start(job.fp)?),
        Workload::Ipi => Box::new(PingPong::start(Placement::TwoCpus, job.fp)?),
        Workload::Timer => Box::new(kernel::Sleep::new()?),
        Workload::Pagefault => Box::new(kernel::FirstTouch::map(
            job.warm_up.most_ops() + job.length.most_ops(),
        )?),
        Workload::FsRead => Box::new(folder::Read::open()?),
        Workload::FsStat => Box::new(folder::Stat::open()?),
        Workload::Command => Box::new(command::UsersCommand::new(job, &resources.surroundings)?),
        Workload::Mixed => Box::new(mixed::Mixed {
            job: job.clone(),
            resources: resources.clone(),
            open,
        }),
        Workload::Boot | Workload::Restore | Workload::RestoreUffd | Workload::SnapshotDiff => {
            bail!("a guest cannot time its own VMM")
        }
    })
}
