//! Keeps in step the threads that each time one guest.
//!
//! A VMM dies with the thread that started it, so each guest has a thread for all of its life.

use std::mem;
use std::sync::{Arc, Barrier, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, bail};
use nestvm_protocol::{
    Event, Job, Length, MARKS, Measurement, Node, NodeId, Rendezvous, Request, VmmRecord,
};

use super::merge::merge;
use super::pace::Tally;
use super::window::{rendezvous, timed};
use crate::link::Uplink;
use crate::system::kernel_health::examine_kernel;

/// What the threads share. Only the first speaks to the level above.
struct Shared {
    uplink: Uplink,
    jobs: Vec<Job>,
    measurements: Vec<Measurement>,
    is_done: bool,
}

/// One thread's part. All threads must make the same calls.
#[derive(Clone)]
pub struct Crew {
    pub place: usize,
    pub size: usize,
    pub is_warming_up: bool,
    node: NodeId,
    reports_health: bool,
    record: VmmRecord,
    barrier: Option<Arc<Barrier>>,
    shared: Arc<Mutex<Shared>>,
}

impl Crew {
    /// The first's part, of which the others' are clones with another `place`.
    pub fn new(node: &Node, record: VmmRecord, uplink: Uplink) -> Self {
        let count = node.guests.len();
        Self {
            place: 0,
            size: count,
            is_warming_up: false,
            node: node.id,
            reports_health: node.reports.health,
            record,
            // Even a barrier for one makes a system call, which traps.
            barrier: (count > 1).then(|| Arc::new(Barrier::new(count))),
            shared: Arc::new(Mutex::new(Shared {
                uplink,
                jobs: Vec::new(),
                measurements: Vec::new(),
                is_done: false,
            })),
        }
    }

    pub fn level(&self) -> usize {
        self.node.level
    }

    pub fn vmm_version(&self) -> &str {
        &self.record.version
    }

    /// The first thread does `act` while all wait.
    pub fn once(&self, act: impl FnOnce() -> Result<()>) -> Result<()> {
        let wait = || self.barrier.iter().for_each(|barrier| _ = barrier.wait());
        wait();
        if self.place == 0 {
            act()?;
        }
        wait();
        Ok(())
    }

    /// The next request's jobs. The process ends if there is none.
    pub fn jobs(&self) -> Result<Vec<Job>> {
        self.once(|| {
            let mut shared = self.shared();
            shared.jobs = match shared.uplink.requests.receive()? {
                Some(Request::Measure(jobs)) => jobs,
                Some(request) => bail!("unexpected request {request:?}"),
                None => std::process::exit(0),
            };
            Ok(())
        })?;
        Ok(self.shared().jobs.clone())
    }

    /// For the first thread alone. L0 has no hypervisor to meet.
    pub fn meet(&self, what: Rendezvous) -> Result<()> {
        match self.node {
            NodeId::HOST => Ok(()),
            _ => rendezvous(what, &mut self.shared().uplink),
        }
    }

    /// Times `work` between the marks of the levels above, except in the warm-up.
    pub fn window<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(Measurement, T)> {
        let mark = |count| {
            let count = if self.is_warming_up { 0 } else { count };
            self.once(|| (0..count).try_for_each(|_| self.meet(Rendezvous::Mark)))
        };
        mark(MARKS - 1)?;
        let outcome = timed(work)?;
        mark(1)?;
        Ok(outcome)
    }

    /// Measures and reports one operation after another. Only the last one's output is kept.
    pub fn repeat(
        &mut self,
        job: &Job,
        mut measure: impl FnMut(&Self) -> Result<Measurement>,
    ) -> Result<()> {
        self.is_warming_up = true;
        (0..job.warm_up.most_ops()).try_for_each(|_| measure(self).map(drop))?;
        self.is_warming_up = false;
        let mut tally = match job.length {
            Length::Ops(_) => None,
            Length::Time(span) => Some(Tally::new(span)),
        };
        for done in 1.. {
            let own = Measurement {
                ops: 1,
                ..measure(self)?
            };
            self.shared().measurements.push(own);
            self.once(|| {
                let mut shared = self.shared();
                let mut whole = merge(mem::take(&mut shared.measurements));
                let time = Duration::from_nanos(whole.elapsed_ns / whole.ops);
                shared.is_done = done == job.length.most_ops()
                    || tally.as_mut().is_some_and(|it| it.add(1, time));
                whole.is_continued = !shared.is_done;
                whole.output.retain(|_| shared.is_done);
                whole.vmm = self.record.clone();
                if self.reports_health {
                    examine_kernel(&mut whole)?;
                }
                Ok(shared
                    .uplink
                    .events
                    .send(&Event::Measured(Box::new(whole)))?)
            })?;
            if self.shared().is_done {
                break;
            }
        }
        Ok(())
    }

    fn shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
