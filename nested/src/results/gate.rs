//! Compares results with a baseline.

use std::collections::{BTreeSet, HashMap, VecDeque};

use anyhow::{Result, ensure};
use comfy_table::CellAlignment;

use super::tables::{Grid, changes, noise, percent};
use super::view::sections;
use super::{Results, Run};
use crate::progress::printable;

const REGRESSED: &str = "REGRESSED";
/// Per operation. A workload that traps only at timer ticks moves by less, and by any percentage.
const FEWEST_ADDED_TRAPS: f64 = 0.05;
/// With fewer, even a doubling can fail to be significant.
const FEWEST_EXCUSING_ROUNDS: usize = 5;

pub struct Verdict {
    pub text: String,
    pub regressions: usize,
}

/// What must match for two runs to be the same measurement. The kernel is what people change.
fn identity(run: &Run) -> impl Eq + std::hash::Hash {
    let names = [
        &run.workload,
        &run.variant,
        &run.vmm,
        &run.transport,
        &run.fp,
    ];
    let work = (run.block_size, run.queue_depth, &run.command, &run.patch);
    (names, run.depth, run.vcpus, run.sve_vl, work)
}

pub fn judge(files: &[Results], baseline: &Results, limit_percent: f64) -> Result<Verdict> {
    ensure!(
        files
            .iter()
            .all(|file| file.environment.clock == baseline.environment.clock),
        "virtual and wall-clock times cannot be compared; take the baseline on the same host"
    );
    ensure!(
        (files.iter()).all(|file| file.environment.host == baseline.environment.host),
        "emulated and real times cannot be compared; take the baseline on the same host"
    );
    // Runs that are alike, as with `--variant fp,fp`, meet their counterparts in order.
    let mut unmatched: HashMap<_, VecDeque<_>> = HashMap::new();
    for run in &baseline.runs {
        unmatched.entry(identity(run)).or_default().push_back(run);
    }
    let header = [
        "workload",
        "depth",
        "variant",
        "Δ time",
        "Δ L0 traps",
        "verdict",
    ];
    let mut grid = Grid {
        header: header.map(String::from).into(),
        rows: Vec::new(),
    };
    let (mut compared, mut regressions) = (0, 0);
    let groups = sections(files)
        .into_iter()
        .flat_map(|section| section.groups);
    for row in groups.flat_map(|group| group.rows) {
        let alike = unmatched.get_mut(&identity(row.run));
        let before = alike.and_then(VecDeque::pop_front);
        let changes = before.map(|before| changes(before, row.run));
        let verdict = before.map_or("not in the baseline", |before| {
            verdict(before, row.run, limit_percent)
        });
        compared += usize::from(before.is_some());
        regressions += usize::from(verdict == REGRESSED);
        let mut cells = vec![
            row.run.workload.clone(),
            row.run.depth.to_string(),
            row.label,
        ];
        cells.extend(changes.unwrap_or_default().map(percent));
        cells.push(verdict.into());
        grid.rows.push(cells);
    }
    ensure!(
        compared > 0,
        "no run has a counterpart in the baseline; measure both with the same options"
    );
    let mut text = format!(
        "\nAgainst the baseline\n{}{regressions} of {compared} runs grew by more than {limit_percent}%.\n",
        grid.into_text(CellAlignment::Right)
    );
    let missing: BTreeSet<_> = (unmatched.values().flatten())
        .map(|run| format!("{} at depth {}", printable(&run.workload), run.depth))
        .collect();
    if !missing.is_empty() {
        text += &format!(
            "{} of the baseline's runs were not measured, of: {}.\n",
            baseline.runs.len() - compared,
            Vec::from_iter(missing).join(", ")
        );
    }
    Ok(Verdict { text, regressions })
}

fn verdict(before: &Run, after: &Run, limit_percent: f64) -> &'static str {
    let [time, traps] = changes(before, after);
    let added_traps = after.l0().traps_per_op - before.l0().traps_per_op;
    let from_none = before.l0().traps_per_op == 0.0 && before.l0().complete == after.l0().complete;
    let over = [
        time > Some(limit_percent),
        added_traps >= FEWEST_ADDED_TRAPS && (from_none || traps > Some(limit_percent)),
    ];
    let rounds = |run: &Run| run.rounds.as_ref().map_or(1, |rounds| rounds.count());
    let can_excuse = rounds(before).min(rounds(after)) >= FEWEST_EXCUSING_ROUNDS;
    let excused = noise(before, after).map(|is_noise| is_noise && can_excuse);
    if over
        .iter()
        .zip(excused)
        .any(|(over, excused)| *over && !excused)
    {
        REGRESSED
    } else if over.contains(&true) {
        "no significant difference"
    } else {
        "ok"
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::statistics::Rounds;
    use crate::results::tests::sample;

    fn run(times: &[f64], traps: f64) -> Run {
        let mut run = sample().runs.remove(0);
        let mut rounds = Rounds::default();
        times.iter().for_each(|time| rounds.add(*time, traps));
        run.ns_per_op = times.iter().sum::<f64>() / times.len() as f64;
        run.levels[0].counts.traps_per_op = traps;
        run.rounds = Some(rounds);
        run
    }

    #[test]
    fn only_enough_rounds_excuse_a_change_and_only_ticks_are_too_few_to_count() {
        let steady = [100.0; 5];
        let scattered = [80.0, 130.0, 90.0, 125.0, 100.0];
        for (before, after, expected) in [
            (
                run(&steady, 1.0),
                run(&scattered, 1.0),
                "no significant difference",
            ),
            (run(&steady[..2], 1.0), run(&scattered[..2], 1.0), REGRESSED),
            (run(&steady, 1.0), run(&[103.0; 5], 1.0), REGRESSED),
            (run(&steady, 0.0), run(&steady, 5.0), REGRESSED),
            (run(&steady, 0.0001), run(&steady, 0.0002), "ok"),
        ] {
            assert_eq!(
                verdict(&before, &after, 2.0),
                expected,
                "{:?}",
                after.rounds
            );
        }
    }

    #[test]
    fn twins_meet_in_order_and_absent_runs_are_named() {
        let file = |runs| Results { runs, ..sample() };
        let twins = || vec![run(&[200.0], 1.0), run(&[100.0], 1.0)];
        assert_eq!(
            judge(&[file(twins())], &file(twins()), 2.0)
                .unwrap()
                .regressions,
            0
        );
        let partial = judge(&[file(vec![run(&[200.0], 1.0)])], &file(twins()), 2.0).unwrap();
        assert!(
            partial
                .text
                .contains("1 of the baseline's runs were not measured")
        );
    }
}
