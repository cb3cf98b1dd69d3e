//! Disk, network, vsock and file system work, numbered IPIs and timers, all at once.

use std::thread;

use anyhow::{Result, anyhow};
use nestvm_protocol::{Access, Blocks, Driver, Job, Peer, Placement};

use super::{VectorUse, Work};
use crate::link::Assignment;
use crate::measure::op_times::OpTimes;

/// Each with its share: so many of the whole's operations make one of its own.
const PARTS: [(Driver, u64); 6] = [
    (Driver::Block(Access::RandomRead), 1),
    (Driver::Block(Access::RandomWrite), 2),
    (Driver::Stream(Peer::Tcp), 2),
    (Driver::Stream(Peer::Vsock), 4),
    (Driver::Install, 400),
    (Driver::Sleep, 4),
];

/// Each wakes a process on another CPU, which must answer with the next number.
const IPIS: (Driver, u64) = (Driver::PingPong(Placement::TwoCpus), 1);

const BLOCKS: Blocks = Blocks {
    bytes: 4096,
    queue_depth: 4,
};

pub struct Mixed {
    pub job: Job,
    pub this: Assignment,
    /// Sets up one part.
    pub open: fn(&Job, &Assignment) -> Result<Box<dyn Work>>,
}

impl Mixed {
    fn run_part(&self, driver: Driver, ops: u64) -> Result<()> {
        let job = Job {
            driver,
            blocks: Some(BLOCKS),
            ..self.job.clone()
        };
        let mut work = (self.open)(&job, &self.this)?;
        work.run(ops, VectorUse::new(job.fp)?, &mut OpTimes::default())?;
        work.drain()?;
        work.finish().map(drop)
    }
}

impl Work for Mixed {
    fn run(&mut self, ops: u64, _: VectorUse, _: &mut OpTimes) -> Result<()> {
        if ops == 0 {
            return Ok(());
        }
        let this = &*self;
        let ipis = (thread::available_parallelism()?.get() > 1).then_some(IPIS);
        thread::scope(|scope| {
            let start = |(driver, share): (Driver, u64)| {
                scope.spawn(move || this.run_part(driver, ops.div_ceil(share)))
            };
            let parts: Vec<_> = PARTS.into_iter().chain(ipis).map(start).collect();
            (parts.into_iter())
                .try_for_each(|part| part.join().map_err(|_| anyhow!("a part panicked"))?)
        })?;
        // Only processors that have nothing else to do sleep between the IPIs.
        ipis.map_or(Ok(()), |(driver, _)| this.run_part(driver, ops))
    }
}
