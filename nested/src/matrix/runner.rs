//! Runs the boots of every host, and repeats them.

use std::sync::Mutex;
use std::thread;

use anyhow::{Error, Result};
use nestvm_protocol::Request;

use super::{Boot, Journal};
use crate::meter::Meter;
use crate::stack::Launch;
use crate::stop;

/// One host's share of the matrix.
pub struct Assignment {
    pub boots: Vec<(Boot, Launch)>,
    /// How many stacks it may run at once.
    pub workers: usize,
}

/// Measures each cell until it has `repetitions`, and returns what went wrong. Every stack starts
/// with the requests in `first`.
pub fn run_all(
    assignments: &[Assignment],
    first: &[Request],
    repetitions: usize,
    journal: &Journal,
) -> Vec<Error> {
    let runner = Runner {
        first,
        repetitions,
        journal,
        failures: Mutex::default(),
    };
    thread::scope(|scope| {
        for assignment in assignments {
            scope.spawn(|| runner.run(assignment));
        }
    });
    runner.failures.into_inner().unwrap_or_default()
}

struct Runner<'a> {
    first: &'a [Request],
    repetitions: usize,
    journal: &'a Journal,
    failures: Mutex<Vec<Error>>,
}

impl Runner<'_> {
    /// Every round measures each cell once, on new stacks and in the order opposite to the last, so
    /// that a drift in the machine's speed falls on all cells alike.
    fn run(&self, assignment: &Assignment) {
        // The slowest go first, so that none is left to run alone.
        let mut healthy: Vec<_> = assignment.boots.iter().rev().collect();
        for round in 0..self.repetitions {
            let waiting = Mutex::new(healthy.into_iter());
            let finished = Mutex::new(Vec::new());
            let take = || waiting.lock().ok()?.next();
            let work = || {
                while let Some(entry @ (boot, launch)) = take() {
                    match self.measure(boot, launch, round) {
                        Ok(()) => finished.lock().ok()?.insert(0, entry),
                        Err(error) => self.failures.lock().ok()?.push(labelled(error, launch)),
                    }
                    stop::check().ok()?;
                }
                Some(())
            };
            thread::scope(|scope| {
                for _ in 0..assignment.workers.min(assignment.boots.len()) {
                    scope.spawn(work);
                }
            });
            if stop::check().is_err() {
                return;
            }
            healthy = finished.into_inner().unwrap_or_default();
        }
    }

    fn measure(&self, boot: &Boot, launch: &Launch, round: usize) -> Result<()> {
        let cells = boot.cells.iter();
        let mut cells: Vec<_> = cells
            .filter(|cell| self.journal.repetitions(cell) <= round)
            .collect();
        if cells.is_empty() {
            return Ok(());
        }
        if round % 2 == 1 {
            cells.reverse();
        }
        let cases: Vec<_> = cells.iter().map(|cell| &cell.case).collect();
        let mut meter = Meter::boot(launch, self.first, &cases)?;
        let count = match self.repetitions {
            1 => String::new(),
            all => format!(" ({} of {all})", round + 1),
        };
        for cell in cells {
            let case = &cell.case;
            launch.progress.say(format_args!("measuring {case}{count}"));
            self.journal.record(cell, meter.result_of(launch, case)?)?;
        }
        Ok(())
    }
}

fn labelled(error: Error, launch: &Launch) -> Error {
    match launch.progress.prefix.strip_suffix(": ") {
        Some(label) => error.context(label.to_owned()),
        None => error,
    }
}
