//! A guest shares its processors with other guests and threads, and must not disturb them.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::cpus;
use super::gic::TIMER;
use super::scripted::{Guest, Script};

/// Both VMs have the same MPIDRs. The quiet one is in its guest whenever the other leaves a CPU.
pub fn two_vms() -> Result<()> {
    let mut quiet = Script::new();
    (0..2).for_each(|vcpu| quiet.spin_forever(vcpu));

    let mut flood = Script::new();
    for intid in 0..16 {
        let (sender, taker) = (intid % 2, 1 - intid % 2);
        // The taker sleeps meanwhile, so its namesake has the processor.
        flood.delay(sender, 1500);
        flood.exchange(sender, intid);
        // These fill list registers just before the processor changes hands.
        for vcpu in [sender, taker] {
            flood.arm(vcpu, 300);
            for _ in 0..6 {
                flood.send(vcpu, intid, &[vcpu]);
                flood.sleep(vcpu, intid);
            }
            flood.sleep(vcpu, TIMER);
        }
    }
    let (mut quiet, mut flood) = (Guest::new(quiet)?, Guest::new(flood)?);
    quiet.run_beside(libc::SCHED_IDLE, || flood.run())?;
    quiet.check_counts().context("in the quiet VM")?;
    // Each change of hands ends an entry, so without many the check has shown nothing.
    let exits = quiet.counters()?.events.get("exits").copied();
    ensure!(
        exits.is_none_or(|it| it > 32),
        "the quiet VM has hardly run"
    );
    flood.report()
}

const SAMPLES: usize = 9;

fn read_clock(read: unsafe extern "C" fn(i32, *mut libc::timespec) -> i32, clock: i32) -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: both callers pass a function that only fills in the time.
    assert_eq!(unsafe { read(clock, &raw mut time) }, 0);
    Duration::from_secs(time.tv_sec.unsigned_abs())
        + Duration::from_nanos(time.tv_nsec.unsigned_abs())
}

fn now() -> Duration {
    read_clock(libc::clock_gettime, libc::CLOCK_MONOTONIC)
}

fn tick() -> Duration {
    read_clock(libc::clock_getres, libc::CLOCK_MONOTONIC_COARSE)
}

/// By how much each sleep of 1 ms on CPU 0 overruns.
fn overruns() -> Result<Vec<Duration>> {
    const SLEEP: Duration = Duration::from_millis(1);
    cpus::pin(0)?;
    let measure = |_| {
        let start = now();
        thread::sleep(SLEEP);
        now() - start - SLEEP
    };
    Ok((0..3 * SAMPLES).map(measure).collect())
}

/// How long a thread on CPU 0 waits after CPU 1 has woken it. It never preempts, so the scheduler
/// has no reason of its own to interrupt CPU 0 before the next tick.
fn wake_ups() -> Result<Vec<Duration>> {
    let (sender, times) = mpsc::channel();
    let sleeper = thread::spawn(move || {
        cpus::pin(0)?;
        cpus::set_policy(libc::SCHED_BATCH)?;
        Ok(times.iter().map(|sent| now() - sent).collect())
    });
    cpus::pin(1)?;
    for _ in 0..SAMPLES {
        // Ticks come at multiples of their period, and the next one is to be far away.
        let since_tick = u64::try_from(now().as_nanos() % tick().as_nanos())?;
        thread::sleep(tick() * 9 / 8 - Duration::from_nanos(since_tick));
        sender.send(now())?;
    }
    drop(sender);
    sleeper.join().expect("the sleeper panicked")
}

/// The guest's sleeps are short enough for its `WFI` not to trap, where KVM can arrange that.
pub fn other_threads() -> Result<()> {
    let mut script = Script::new();
    for _ in 0..4000 {
        script.arm(0, 1500);
        script.sleep(0, TIMER);
    }
    // vCPU 1 leaves its processor to the waker.
    script.arm(1, u32::MAX);
    script.sleep(1, TIMER);
    let mut guest = Guest::new(script)?;
    let (waits, took) = guest.run_beside(libc::SCHED_OTHER, || {
        let start = now();
        let waits = [("woken", wake_ups()?), ("sleeping", overruns()?)];
        Ok((waits, now() - start))
    })?;
    for (name, mut waits) in waits {
        waits.sort();
        let is_prompt = waits[waits.len() / 2] < tick() / 2;
        ensure!(is_prompt, "a {name} thread waits for the tick: {waits:?}");
    }
    let timers = guest.taken(0, TIMER);
    ensure!(
        u128::from(timers) > took.as_millis() / 6,
        "the guest gets only {timers} timers in {took:?}"
    );
    guest.report()
}
