//! Decides how many operations make a window, by the stack's own clock.

use std::time::{Duration, Instant};

use anyhow::Result;
use nestvm_protocol::Span;

/// The tick of nestvm's kernels.
const TICK: Duration = Duration::from_millis(10);
/// Whole ticks at every rate that Linux offers, so that a window holds as many wherever it starts.
const SLICE: Duration = Duration::from_millis(20);
/// Fewer say nothing of their scatter.
const FEWEST_SLICES: usize = 3;

/// Starts every mark at the same point between two ticks, so that the ticks cost each the same.
pub struct Metronome {
    latest: Instant,
    period: Option<Duration>,
}

impl Metronome {
    /// Call this just before the first mark.
    pub fn start() -> Self {
        Self {
            latest: Instant::now(),
            period: None,
        }
    }

    /// Call this after each mark.
    pub fn note_mark(&mut self) {
        let taken = self.latest.elapsed();
        let period = *self.period.get_or_insert(round_up(taken * 5 / 4, TICK));
        self.latest += period.max(round_up(taken, TICK));
    }

    /// Spins, since an idle level would stop its tick.
    pub fn await_beat(&self) {
        spin_until(self.latest);
    }

    pub fn period(&self) -> Duration {
        self.period.unwrap_or_default()
    }
}

pub fn spin_until(end: Instant) {
    while Instant::now() < end {
        // The emulator is slow to read its clock.
        (0..300).for_each(|turn| _ = std::hint::black_box(turn));
    }
}

fn round_up(time: Duration, unit: Duration) -> Duration {
    let units = time.as_nanos().div_ceil(unit.as_nanos());
    unit * u32::try_from(units).unwrap_or(u32::MAX)
}

/// The parts of a window so far.
pub struct Tally {
    span: Span,
    slices: Vec<(u64, Duration)>,
    ops: u64,
    time: Duration,
    /// Set once a usual window would have ended.
    end: Option<Duration>,
}

impl Tally {
    pub fn new(span: Span) -> Self {
        Self {
            span,
            slices: Vec::with_capacity(256),
            ops: 0,
            time: Duration::ZERO,
            end: None,
        }
    }

    /// Returns whether the window is now long enough.
    pub fn add(&mut self, ops: u64, time: Duration) -> bool {
        self.ops += ops;
        self.time += time;
        // A slice ends with the operation nearest to its time, which may be before that.
        let reached = self.time + SLICE / 4;
        if self.end.is_none() {
            self.slices.push((ops, time));
            if reached >= self.span.most || reached >= self.span.least && self.is_steady() {
                self.end = Some(self.time * self.span.stretch);
            }
        }
        self.ops >= self.span.most_ops || self.end.is_some_and(|end| reached >= end)
    }

    /// Whether the standard error of the time per operation is within the span's.
    fn is_steady(&self) -> bool {
        let (count, whole) = (self.slices.len() as f64, self.time.as_secs_f64());
        let excess = |(ops, time): &(u64, Duration)| {
            time.as_secs_f64() / whole - *ops as f64 / self.ops as f64
        };
        let squares: f64 = self.slices.iter().map(|it| excess(it).powi(2)).sum();
        self.slices.len() >= FEWEST_SLICES
            && squares * count / (count - 1.0) <= self.span.standard_error.powi(2)
    }
}

/// Has `run` do multiples of `step` operations until `span` is filled, and returns how many it did.
/// `elapsed` is the time since the call.
pub fn fill(
    span: Span,
    step: u64,
    elapsed: impl Fn() -> Duration,
    mut run: impl FnMut(u64) -> Result<()>,
) -> Result<u64> {
    let (mut tally, mut done, mut now) = (Tally::new(span), 0_u64, Duration::ZERO);
    loop {
        let end = round_up(now + SLICE / 2, SLICE);
        let mut steps = 1;
        while steps > 0 && done < span.most_ops {
            let ops = (steps * step).min(span.most_ops - done);
            run(ops)?;
            done += ops;
            now = elapsed();
            // Half of what seems to fit, and no more than the estimate rests on.
            let (left, so_far) = (end.saturating_sub(now).as_nanos(), done / step);
            let halves = 2 * left * u128::from(so_far) / now.as_nanos().max(1);
            steps = u64::try_from(halves.div_ceil(4)).map_or(so_far, |it| it.min(so_far));
        }
        if tally.add(done - tally.ops, now - tally.time) {
            return Ok(done);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const SPAN: Span = Span {
        least: Duration::from_millis(100),
        most: Duration::from_millis(400),
        standard_error: 0.01,
        stretch: 1,
        most_ops: u64::MAX,
    };

    /// The operations and the microseconds of a window. `cost` is given the time so far.
    fn window(span: Span, step: u64, cost: impl Fn(u64) -> u64) -> (u64, u64) {
        let us = Cell::new(0);
        let run = |ops| {
            (0..ops).for_each(|_| us.set(us.get() + cost(us.get())));
            Ok(())
        };
        let ops = fill(span, step, || Duration::from_micros(us.get()), run);
        (ops.unwrap(), us.get())
    }

    #[test]
    fn a_window_is_whole_ticks_whatever_an_operation_takes() {
        for cost in [1, 37, 245, 2339] {
            let (_, us) = window(SPAN, 1, |_| cost);
            assert!(us.abs_diff(100_000) <= cost / 2 + 1, "{cost}: {us}");
        }
        let stretched = Span {
            stretch: 10,
            ..SPAN
        };
        assert_eq!(window(stretched, 1, |_| 25), (40_000, 1_000_000));
    }

    #[test]
    fn uneven_work_goes_on_but_not_for_ever() {
        let (_, us) = window(SPAN, 1, |now| if now < 20_000 { 110 } else { 100 });
        assert!((120_000..300_000).contains(&us), "{us}");
        let (_, us) = window(SPAN, 1, |now| 50 << (now / 20_000 % 2));
        assert!(us.abs_diff(400_000) < 100, "{us}");
    }

    #[test]
    fn steps_are_whole_and_a_limit_is_kept() {
        assert_eq!(window(SPAN, 5, |_| 23_000).0, 15);
        assert_eq!(window(SPAN, 5, |_| 160_000).0, 5);
        let limited = Span {
            most_ops: 1843,
            ..SPAN
        };
        assert_eq!(window(limited, 8, |_| 25).0, 1843);
    }
}
