//! From counters read at marks to traps per operation.
//!
//! A mark is a message through every level, and costs traps itself. The empty windows before the
//! real one measure that cost, which is then subtracted.

use std::collections::BTreeMap;

use nestvm_protocol::{MARKS, TrapCounters};

use super::counts::Counts;
use crate::term::progress::printable;

const REAL_WINDOW: usize = MARKS - 2;
const SYSREG_CLASS: &str = "SYS64";

/// `levels` holds `MARKS` readings for each hypervisor, L0 first.
pub fn per_operation(levels: &[Vec<TrapCounters>], ops: u64) -> Vec<Counts> {
    // The median passes over an empty window that a timer tick happened to fall in.
    let mut empty_windows: Vec<_> = (0..REAL_WINDOW).collect();
    empty_windows.sort_by_key(|window| growth(&levels[0], *window, |mark| mark.traps));
    let typical = empty_windows[empty_windows.len() / 2];
    levels
        .iter()
        .map(|marks| {
            Level {
                marks,
                typical,
                ops,
            }
            .counts()
        })
        .collect()
}

fn growth(marks: &[TrapCounters], window: usize, read: impl Fn(&TrapCounters) -> u64) -> u64 {
    read(&marks[window + 1]).saturating_sub(read(&marks[window]))
}

struct Level<'a> {
    marks: &'a [TrapCounters],
    typical: usize,
    ops: u64,
}

impl Level<'_> {
    fn counts(&self) -> Counts {
        // Where the last mark was cheaper than the typical one, a count stops at zero. So that each
        // sum still holds its parts, it is made of them.
        let by_sysreg = self.rates(|mark| &mark.by_sysreg);
        let mut by_class = self.rates(|mark| &mark.by_class);
        if !by_sysreg.is_empty() {
            let class = by_class.entry(SYSREG_CLASS.into()).or_default();
            *class = class.max(by_sysreg.values().sum());
        }
        let total = self.rate(|mark| mark.traps);
        Counts {
            complete: self.marks.iter().all(|mark| mark.complete),
            traps_per_op: total.max(by_class.values().sum()),
            by_class,
            by_sysreg,
            events: self.rates(|mark| &mark.events),
        }
    }

    fn rate(&self, read: impl Fn(&TrapCounters) -> u64) -> f64 {
        let marking = growth(self.marks, self.typical, &read);
        growth(self.marks, REAL_WINDOW, &read).saturating_sub(marking) as f64 / self.ops as f64
    }

    fn rates(
        &self,
        table: impl Fn(&TrapCounters) -> &BTreeMap<String, u64>,
    ) -> BTreeMap<String, f64> {
        let rate = |name: &String| self.rate(|mark| table(mark).get(name).copied().unwrap_or(0));
        table(&self.marks[MARKS - 1])
            .keys()
            .map(|name| (printable(name), rate(name)))
            .filter(|(_, rate)| *rate > 0.0)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn boot_marking_and_a_stray_tick_stay_out() {
        // Booting took 9000 traps, a mark takes 50, a tick 400, and each of 10 operations 3.
        let marks = [9000, 9050, 9500, 9550, 9630].map(|traps| TrapCounters {
            complete: true,
            traps,
            by_class: [("SYS64".into(), traps - 20), ("SMC64".into(), 20)].into(),
            ..Default::default()
        });
        let [counts] = per_operation(&[marks.into()], 10).try_into().unwrap();
        assert_eq!(counts.traps_per_op, 3.0);
        assert_eq!(counts.by_class, [("SYS64".into(), 3.0)].into());
    }

    #[test]
    fn a_cheap_last_mark_takes_nothing_from_the_works_own_traps() {
        // Each of 100 operations rings a doorbell, and the last mark takes 30 traps less than 50.
        let marks = [(0, 0), (50, 0), (100, 0), (150, 0), (170, 100)];
        let marks = marks.map(|(marking, doorbells)| TrapCounters {
            complete: true,
            traps: marking + doorbells,
            by_class: [("ERET".into(), marking), ("DABT_LOW".into(), doorbells)].into(),
            ..Default::default()
        });
        let [counts] = per_operation(&[marks.into()], 100).try_into().unwrap();
        assert_eq!(
            (counts.traps_per_op, counts.by_class["DABT_LOW"]),
            (1.0, 1.0)
        );
    }
}
