//! Runs one job between marks, at which every hypervisor reads its counters.

use std::time::Instant;

use anyhow::{Result, ensure};
use nestvm_protocol::{Event, Job, MARKS, Measurement, Rendezvous, Request};

use crate::uplink::Uplink;
use crate::workload::{self, VectorUse};

pub fn run(job: &Job, uplink: &mut Uplink) -> Result<()> {
    let vectors = VectorUse::new(job.fp)?;
    let mut workload = workload::open(job.workload)?;
    let mut operate = |ops| {
        (0..ops).try_for_each(|_| {
            vectors.touch();
            workload.operate()
        })
    };

    rendezvous(Rendezvous::Switch(job.switches.clone()), uplink)?;
    operate(job.warm_up_ops)?;
    for _ in 1..MARKS {
        rendezvous(Rendezvous::Mark, uplink)?;
    }
    let start = Instant::now();
    operate(job.ops)?;
    let elapsed = start.elapsed();
    rendezvous(Rendezvous::Mark, uplink)?;

    let measurement = Measurement {
        elapsed_ns: elapsed.as_nanos().try_into()?,
        sve_bits: crate::sve::longest(),
        marks: Vec::new(),
    };
    Ok(uplink.events.send(&Event::Measured(measurement))?)
}

fn rendezvous(what: Rendezvous, uplink: &mut Uplink) -> Result<()> {
    uplink.events.send(&Event::Rendezvous(what))?;
    let answer = uplink.requests.receive()?;
    ensure!(
        answer == Some(Request::Resume),
        "unexpected request {answer:?}"
    );
    Ok(())
}
