//! The work that `nestvm measure` times.

pub mod block;
pub mod mmio;
mod vectors;

use anyhow::Result;
use nestvm_protocol::Workload;

pub use vectors::VectorUse;

/// A workload that is set up and ready.
pub trait Operation {
    /// Does one operation and checks its result, without touching a vector register.
    fn operate(&mut self) -> Result<()>;
}

pub fn open(workload: Workload) -> Result<Box<dyn Operation>> {
    Ok(match workload {
        Workload::Mmio => Box::new(mmio::RegisterWrite::open()?),
        Workload::BlkRead => Box::new(block::RandomRead::open()?),
    })
}
