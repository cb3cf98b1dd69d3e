//! The work that `nestvm measure` times.

pub mod block;
pub mod boot;
mod command;
mod install;
mod kernel;
mod messaging;
mod mixed;
pub mod mmio;
mod pattern;
pub mod ping_pong;
pub mod socket;
mod vectors;

use anyhow::{Context, Result, bail};
use nestvm_protocol::{Fixtures, Job, Workload};

use crate::uplink::dial_hypervisor;
use block::{Access, Transfers};
use ping_pong::{PingPong, Placement};
pub use vectors::VectorUse;

/// A workload that is set up and ready.
pub trait Work {
    /// Does this many operations, each after a use of `vectors`, and has finished them on return.
    fn run(&mut self, ops: u64, vectors: VectorUse) -> Result<()>;

    /// Checks what would have disturbed the measurement, and returns any output for the user.
    fn finish(&mut self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }
}

/// A workload whose operations come one at a time.
pub trait Operation {
    /// Does one operation and checks its result, without touching a vector register.
    fn operate(&mut self) -> Result<()>;
}

impl<T: Operation> Work for T {
    fn run(&mut self, ops: u64, vectors: VectorUse) -> Result<()> {
        (0..ops).try_for_each(|_| {
            vectors.touch();
            self.operate()
        })
    }
}

pub fn open(job: &Job, fixtures: &Fixtures) -> Result<Box<dyn Work>> {
    let dial = || socket::dial_tcp(fixtures.network.context("the stack has no network")?);
    Ok(match job.workload {
        Workload::Mmio => Box::new(mmio::RegisterWrite::open()?),
        Workload::BlkRead => Box::new(Transfers::open(Access::RandomRead, job.blocks)?),
        Workload::BlkWrite => Box::new(Transfers::open(Access::RandomWrite, job.blocks)?),
        Workload::BlkSeq => Box::new(Transfers::open(Access::SequentialRead, job.blocks)?),
        Workload::NetRr => Box::new(socket::RequestResponse::over(dial()?)?),
        Workload::NetStream => Box::new(socket::Stream::over(dial()?)?),
        Workload::Vsock => Box::new(socket::RequestResponse::over(dial_hypervisor()?)?),
        Workload::VsockStream => Box::new(socket::Stream::over(dial_hypervisor()?)?),
        Workload::Install => {
            let installer = fixtures.installer.as_ref();
            Box::new(install::Install::open(
                installer.context("the stack has no packages")?,
            )?)
        }
        Workload::Syscall => Box::new(kernel::SystemCall::new()),
        Workload::Ctxsw => Box::new(PingPong::start(Placement::OneCpu, job.fp)?),
        Workload::Messaging => Box::new(messaging::Group::start(job.fp)?),
        Workload::Ipi => Box::new(PingPong::start(Placement::TwoCpus, job.fp)?),
        Workload::Timer => Box::new(kernel::Sleep::new()?),
        Workload::Pagefault => Box::new(kernel::FirstTouch::map(job.warm_up_ops + job.ops)?),
        Workload::Command => Box::new(command::UsersCommand::new(job)?),
        Workload::Mixed => Box::new(mixed::Mixed {
            job: job.clone(),
            fixtures: fixtures.clone(),
        }),
        Workload::Boot => bail!("a guest cannot time its own boot"),
    })
}
