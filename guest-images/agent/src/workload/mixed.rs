//! Disk, network, vsock and file system work, all at once.

use std::thread;

use anyhow::{Result, anyhow};
use nestvm_protocol::{Blocks, Job, Workload, WorkloadResources};

use super::{Laps, VectorUse, Work};

/// Each with its share: so many of the whole's operations make one of its own.
const PARTS: [(Workload, u64); 5] = [
    (Workload::BlkRead, 1),
    (Workload::BlkWrite, 2),
    (Workload::NetStream, 2),
    (Workload::VsockStream, 4),
    (Workload::Install, 400),
];

const BLOCKS: Blocks = Blocks {
    bytes: 4096,
    queue_depth: 4,
};

pub struct Mixed {
    pub job: Job,
    pub resources: WorkloadResources,
    /// Sets up one part.
    pub open: fn(&Job, &WorkloadResources) -> Result<Box<dyn Work>>,
}

impl Mixed {
    fn run_part(&self, workload: Workload, ops: u64) -> Result<()> {
        let job = Job {
            workload,
            blocks: BLOCKS,
            ..self.job.clone()
        };
        let mut work = (self.open)(&job, &self.resources)?;
        work.run(ops, VectorUse::new(job.fp)?, &mut Laps::default())?;
        work.drain()?;
        work.finish().map(drop)
    }
}

impl Work for Mixed {
    fn run(&mut self, ops: u64, _: VectorUse, _: &mut Laps) -> Result<()> {
        let this = &*self;
        thread::scope(|scope| {
            let start = |(workload, share): (Workload, u64)| {
                scope.spawn(move || this.run_part(workload, ops.div_ceil(share)))
            };
            let parts: Vec<_> = PARTS.into_iter().filter(|_| ops > 0).map(start).collect();
            (parts.into_iter())
                .try_for_each(|part| part.join().map_err(|_| anyhow!("a part panicked"))?)
        })
    }
}
