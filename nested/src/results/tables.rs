//! Results as terminal tables.

use std::collections::BTreeMap;

use comfy_table::{CellAlignment, Table, presets};

use super::{Clock, Counts, LevelCost, Results, Run};

/// How many classes or registers a row names, at most.
const MAIN_ENTRIES: usize = 5;
/// Rarer entries would print as zero.
const SMALLEST_ENTRY: f64 = 0.05;

pub fn render(results: &Results) -> String {
    let environment = &results.environment;
    let clock = match environment.clock {
        Clock::Wall => "Times are wall-clock.",
        Clock::Virtual => "Times are virtual: 1 ns per emulated instruction, not hardware time.",
    };
    let mut text = format!(
        "Host: {} ({}). Linux {}.\n{clock}\n",
        environment.host, environment.host_description, environment.kernel
    );

    let mut workloads: Vec<&str> = Vec::new();
    for run in &results.runs {
        if !workloads.contains(&run.workload.as_str()) {
            workloads.push(&run.workload);
        }
    }
    for workload in workloads {
        let runs: Vec<_> = results
            .runs
            .iter()
            .filter(|run| run.workload == workload)
            .collect();
        text += &format!("\n{workload}, per operation (--fp {})\n", runs[0].fp);
        text += &format!(
            "{}\n\n{}\n",
            summary(&runs, environment.clock),
            breakdown(&runs)
        );
    }

    let levels = || results.runs.iter().flat_map(|run| &run.levels);
    if levels().any(|level| !level.counts.complete) {
        text += "\n* Partial: that level's kernel does not count the traps that it handles inside \
                 the world switch.\n";
    }
    if levels().any(|level| !level.switchable) {
        text += "\n! That level could not be switched, and behaved the same in every variant.\n";
    }
    text
}

fn summary(runs: &[&Run], clock: Clock) -> String {
    let hypervisors = runs.iter().map(|run| run.levels.len()).max().unwrap_or(0);
    let time = if clock == Clock::Virtual {
        "virtual µs"
    } else {
        "µs"
    };
    let mut header = vec!["depth".into(), "variant".into(), time.to_owned()];
    header.extend((0..hypervisors).map(|level| format!("L{level} traps")));
    header.extend(["amplification", "L0 FP+SVE"].map(String::from));
    let compared = runs.iter().any(|run| run.variant != runs[0].variant);
    if compared {
        header.extend(["Δ time", "Δ L0 traps"].map(String::from));
    }

    let row = |run: &&Run| {
        let mut row = vec![
            run.depth.to_string(),
            run.variant.clone(),
            figure(run.ns_per_op / 1e3),
        ];
        row.extend(
            (0..hypervisors).map(|level| run.levels.get(level).map(traps).unwrap_or_default()),
        );
        row.push(amplification(run));
        row.push(fp_traps(&run.levels[0].counts).map_or("?".into(), figure));
        let baseline = runs.iter().find(|other| other.depth == run.depth);
        if let Some(baseline) = baseline.filter(|baseline| !std::ptr::eq(**baseline, *run)) {
            let l0_traps = |run: &Run| run.levels[0].counts.traps_per_op;
            row.push(change(baseline.ns_per_op, run.ns_per_op));
            row.push(change(l0_traps(baseline), l0_traps(run)));
        }
        row
    };
    table(header, runs.iter().map(row), CellAlignment::Right)
}

fn breakdown(runs: &[&Run]) -> String {
    let rows = runs.iter().flat_map(|run| {
        run.levels.iter().flat_map(|level| {
            let kinds = [
                ("classes", &level.counts.by_class),
                ("registers", &level.counts.by_sysreg),
            ];
            let entries = kinds.map(|(kind, rates)| (kind, main_entries(rates)));
            let present = entries
                .into_iter()
                .filter(|(_, entries)| !entries.is_empty());
            present.map(|(kind, entries)| {
                let place = format!("L{} {kind}", level.level);
                vec![run.depth.to_string(), run.variant.clone(), place, entries]
            })
        })
    });
    let header = ["depth", "variant", "traps to", "most frequent"].map(String::from);
    table(header.into(), rows, CellAlignment::Left)
}

pub fn table(
    header: Vec<String>,
    rows: impl Iterator<Item = Vec<String>>,
    align: CellAlignment,
) -> String {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_header(header)
        .add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((2, 0)).set_cell_alignment(align);
    }
    table.trim_fmt()
}

fn traps(level: &LevelCost) -> String {
    let partial = if level.counts.complete { "" } else { "*" };
    let fixed = if level.switchable { "" } else { "!" };
    format!("{}{partial}{fixed}", figure(level.counts.traps_per_op))
}

/// How many traps each hypervisor takes for one of the next's, L0 first.
fn amplification(run: &Run) -> String {
    let ratio = |pair: &[LevelCost]| {
        let (upper, lower) = (&pair[0].counts, &pair[1].counts);
        let known = upper.complete && lower.complete && lower.traps_per_op > 0.0;
        if known {
            format!("×{:.1}", upper.traps_per_op / lower.traps_per_op)
        } else {
            "?".into()
        }
    };
    run.levels
        .windows(2)
        .map(ratio)
        .collect::<Vec<_>>()
        .join(" ")
}

fn fp_traps(counts: &Counts) -> Option<f64> {
    let rate = |class| counts.by_class.get(class).copied().unwrap_or(0.0);
    counts.complete.then(|| rate("FP_ASIMD") + rate("SVE"))
}

fn main_entries(rates: &BTreeMap<String, f64>) -> String {
    let mut entries: Vec<_> = rates
        .iter()
        .filter(|(_, rate)| **rate >= SMALLEST_ENTRY)
        .collect();
    entries.sort_by(|a, b| b.1.total_cmp(a.1));
    let main = entries
        .iter()
        .take(MAIN_ENTRIES)
        .map(|(name, rate)| format!("{name} {}", figure(**rate)));
    main.collect::<Vec<_>>().join(", ")
}

fn change(before: f64, after: f64) -> String {
    if before > 0.0 {
        format!("{:+.1}%", (after / before - 1.0) * 100.0)
    } else {
        "?".into()
    }
}

/// At least three significant digits.
fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|limit| value < **limit).count();
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::sample;

    fn row(results: &Results, variant: &str) -> Vec<String> {
        let text = render(results);
        let mut rows = text
            .lines()
            .map(|line| line.split_whitespace().map(String::from).collect());
        rows.find(|row: &Vec<_>| row.starts_with(&["2".into(), variant.into()]))
            .unwrap()
    }

    fn with_round_figures() -> Results {
        let mut results = sample();
        for (run, scale) in results.runs.iter_mut().zip([1.0, 0.9]) {
            run.ns_per_op = 200_000.0 * scale * scale;
            run.levels[0].counts.traps_per_op = 40.0 * scale;
            run.levels[0].counts.by_class = [("FP_ASIMD".into(), 1.0), ("SVE".into(), 0.5)].into();
            run.levels[1].counts.traps_per_op = 2.0;
        }
        results
    }

    #[test]
    fn a_row_has_each_level_the_amplification_and_the_change() {
        let results = with_round_figures();
        assert_eq!(
            row(&results, "off")[2..],
            ["200", "40.0", "2.00", "×20.0", "1.50"]
        );
        assert_eq!(
            row(&results, "fp")[2..],
            ["162", "36.0", "2.00", "×18.0", "1.50", "-19.0%", "-10.0%"]
        );
        assert!(render(&results).contains("not hardware time"));
    }

    #[test]
    fn partial_counts_are_marked_and_yield_no_ratio() {
        let mut results = with_round_figures();
        assert!(!render(&results).contains("Partial"));
        let l0 = &mut results.runs[0].levels[0];
        (l0.counts.complete, l0.switchable) = (false, false);
        assert_eq!(row(&results, "off")[3..], ["40.0*!", "2.00", "?", "?"]);
        assert!(render(&results).contains("* Partial"));
    }
}
