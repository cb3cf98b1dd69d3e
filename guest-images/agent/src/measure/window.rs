//! Runs one job between marks, at which every hypervisor reads its counters.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nestvm_protocol::{
    Driver, Event, Job, Length, MARKS, Measurement, Readings, Rendezvous, Request, Span,
};

use super::drivers::{self, VectorUse, Work};
use super::op_times::{self, OpTimes};
use super::pace::{self, Metronome};
use crate::link::{Assignment, Uplink};

/// A window is at least so many times as long as a mark, whose cost varies.
const MARKS_IN_A_WINDOW: u32 = 2;
const MAX_SECOND_PASS_OPS: u64 = 100_000;

pub fn run(job: &Job, this: &Assignment, uplink: &mut Uplink) -> Result<Measurement> {
    let vectors = VectorUse::new(job.fp)?;
    // By its answer, every hypervisor has also set up its servers.
    rendezvous(Rendezvous::Switch(job.switches.clone()), uplink)?;
    let mut workload = drivers::open(job, this)?;
    let mut run = |length, times: &mut OpTimes| perform(&mut *workload, length, vectors, times);
    // Reading the counter would add 2% to so short an operation, so it is timed in a second pass.
    let is_brief = job.driver == Driver::SystemCall;
    let (mut untimed, start) = (OpTimes::default(), Instant::now());
    let warm_up_ops = run(job.warm_up, &mut untimed)?;
    let mut times = OpTimes::with_room_for(match job.length {
        _ if is_brief => job.length.most_ops().min(MAX_SECOND_PASS_OPS),
        Length::Ops(ops) => ops,
        Length::Time(span) => foreseen_ops(span, warm_up_ops, start.elapsed()),
    });

    let is_alone = this.node.worker().is_none_or(|worker| !worker.has_peers);
    let mut metronome = Metronome::start();
    for _ in 1..MARKS {
        rendezvous(Rendezvous::Mark, uplink)?;
        metronome.note_mark();
        // Guests that share a processor cannot keep time, and would only spin in each other's way.
        if is_alone {
            metronome.await_beat();
        }
    }
    let mut length = job.length;
    if let Length::Time(span) = &mut length {
        span.least = span.least.max(MARKS_IN_A_WINDOW * metronome.period());
        span.most = span.most.max(span.least);
    }
    let (mut measurement, ops) =
        timed(|| run(length, if is_brief { &mut untimed } else { &mut times }))?;
    rendezvous(Rendezvous::Mark, uplink)?;

    measurement.ops = ops;
    if is_brief {
        run(Length::Ops(ops.min(MAX_SECOND_PASS_OPS)), &mut times)?;
    }
    if let Some((latency, typical)) = times.summary(op_times::hertz()) {
        measurement.latency = Some(latency);
        measurement.readings.typical = (!is_brief).then_some(typical);
    }
    measurement.output = workload.finish().context("the work went wrong")?;
    measurement.sve_bits = crate::system::sve::longest();
    Ok(measurement)
}

/// Returns the number of operations, once all have ended.
fn perform(
    work: &mut dyn Work,
    length: Length,
    vectors: VectorUse,
    times: &mut OpTimes,
) -> Result<u64> {
    let (step, start) = (work.step(), Instant::now());
    times.note();
    let mut run = |ops| work.run(ops, vectors, times);
    let ops = match length {
        Length::Ops(ops) => run(ops).map(|()| ops)?,
        Length::Time(span) => pace::fill(span, step, || start.elapsed(), run)?,
    };
    work.drain()?;
    Ok(ops)
}

/// Generously, since a warm-up is slower than what follows.
fn foreseen_ops(span: Span, warm_up_ops: u64, warm_up: Duration) -> u64 {
    let times = (span.most * span.stretch).as_nanos() / warm_up.as_nanos().max(1) + 1;
    let ops = u64::try_from(4 * times * u128::from(warm_up_ops));
    ops.unwrap_or(u64::MAX).max(4096).min(span.most_ops)
}

/// Times `work`, which the caller puts between the last two of the marks.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(Measurement, T)> {
    let (start, first_reading) = (Instant::now(), op_times::counter());
    let outcome = work()?;
    let (last_reading, elapsed) = (op_times::counter(), start.elapsed());
    let measurement = Measurement {
        elapsed_ns: elapsed.as_nanos().try_into()?,
        readings: Readings {
            hertz: op_times::hertz(),
            window: first_reading..last_reading,
            typical: None,
        },
        ..Default::default()
    };
    Ok((measurement, outcome))
}

pub fn rendezvous(what: Rendezvous, uplink: &mut Uplink) -> Result<()> {
    uplink.events.send(&Event::Rendezvous(what))?;
    let answer = uplink.requests.receive()?;
    ensure!(
        answer == Some(Request::Resume),
        "unexpected request {answer:?}"
    );
    Ok(())
}
