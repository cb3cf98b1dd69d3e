//! Results as tables.

use comfy_table::{CellAlignment, Table, presets};

use super::view::{Group, Row, Section, figure, gather, growth, marks, ranked, sections};
use super::{Clock, Counts, LevelCost, Results, Run};
use crate::progress::printable;

/// How many classes or registers a row names, at most.
const MAIN_ENTRIES: usize = 5;

pub struct Grid {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Grid {
    pub fn into_text(self, alignment: CellAlignment) -> String {
        table(self.header, self.rows.into_iter(), alignment) + "\n"
    }
}

pub fn table(
    header: Vec<String>,
    rows: impl Iterator<Item = Vec<String>>,
    alignment: CellAlignment,
) -> String {
    let rows = rows.map(|row| row.into_iter().map(|cell| printable(&cell)));
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_header(header)
        .add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((2, 0)).set_cell_alignment(alignment);
    }
    table.trim_fmt()
}

/// The tables for a terminal.
pub fn render(files: &[Results]) -> String {
    let section = |section: &Section| {
        let mut text = format!(
            "{}\n{}\n",
            printable(&section.heading()),
            section.clock_note()
        );
        for group in &section.groups {
            text += &format!(
                "\n{}\n{}\n{}{}",
                printable(&group.title),
                summary(group, section.environment.clock).into_text(CellAlignment::Right),
                spread(group, section.environment.clock)
                    .map_or(String::new(), |grid| grid.into_text(CellAlignment::Right)
                        + "\n"),
                breakdown(group).into_text(CellAlignment::Left)
            );
        }
        section
            .footnotes()
            .iter()
            .fold(text, |text, note| format!("{text}\n{note}\n"))
    };
    sections(files)
        .iter()
        .map(section)
        .collect::<Vec<_>>()
        .join("\n")
}

pub fn summary(group: &Group, clock: Clock) -> Grid {
    let hypervisors = group
        .rows
        .iter()
        .map(|row| row.run.depth)
        .max()
        .unwrap_or(0);
    let by_depth = gather(&group.rows, |row| row.run.depth);
    let has_machines = gather(&group.rows, |row| &row.run.machine).len() > 1;
    let mut header = ["depth", "variant"].map(String::from).to_vec();
    header.extend(has_machines.then(|| "machine".into()));
    header.push(clock.unit().into());
    let throughput = |run: &Run| Some(f64::from(run.bytes_per_op?) * 1e3 / run.ns_per_op);
    let has_throughput = group.rows.iter().any(|row| throughput(row.run).is_some());
    header.extend(has_throughput.then(|| "MB/s".into()));
    let leading_columns = header.len();
    header.extend((0..hypervisors).map(|level| format!("L{level} traps")));
    header.extend(["amplification", "L0 FP+SVE"].map(String::from));
    if by_depth.iter().any(|rows| rows.len() > 1) {
        header.extend(["Δ time", "Δ L0 traps"].map(String::from));
    }

    let mut grid = Grid {
        header,
        rows: Vec::new(),
    };
    for rows in by_depth {
        for (index, Row { label, run }) in rows.iter().enumerate() {
            let mut cells = vec![run.depth.to_string(), label.clone()];
            cells.extend(has_machines.then(|| run.machine.clone().unwrap_or_default()));
            cells.push(figure(run.ns_per_op / 1e3));
            cells.extend(has_throughput.then(|| throughput(run).map_or("?".into(), figure)));
            cells.extend(run.levels.iter().map(traps));
            cells.resize(leading_columns + hypervisors, String::new());
            cells.push(amplification(run));
            cells.push(fp_traps(run.l0()).map_or("?".into(), figure));
            if index > 0 {
                let [time, traps] = changes(rows[0].run, run);
                // Partial counts miss the very traps that variants remove.
                let traps = traps.filter(|_| run.l0().complete);
                let noise = noise(rows[0].run, run);
                cells.extend(
                    [time, traps]
                        .into_iter()
                        .zip(noise)
                        .map(|(change, is_noise)| {
                            percent(change) + if is_noise { "~" } else { "" }
                        }),
                );
            }
            grid.rows.push(cells);
        }
    }
    grid
}

/// What the repetitions say about each time, if there were any.
pub fn spread(group: &Group, clock: Clock) -> Option<Grid> {
    let mut grid = Grid {
        header: [
            "depth",
            "variant",
            "rounds",
            clock.unit(),
            "σ",
            "99% interval",
            "change",
        ]
        .map(String::from)
        .into(),
        rows: Vec::new(),
    };
    for rows in gather(&group.rows, |row| row.run.depth) {
        for (index, Row { label, run }) in rows.iter().enumerate() {
            let Some(rounds) = &run.rounds else { continue };
            let micro = |ns: f64| figure(ns / 1e3);
            let interval = |[low, high]: [f64; 2]| format!("{} to {}", micro(low), micro(high));
            grid.rows.push(vec![
                run.depth.to_string(),
                label.clone(),
                rounds.count().to_string(),
                micro(run.ns_per_op),
                rounds.stdev_ns.map_or("?".into(), micro),
                rounds.ci99_ns.map_or("?".into(), interval),
                if index > 0 {
                    verdict(rows[0].run, run)
                } else {
                    String::new()
                },
            ]);
        }
    }
    (!grid.rows.is_empty()).then_some(grid)
}

fn verdict(before: &Run, after: &Run) -> String {
    let Some([difference, _]) = before.differences_to(after) else {
        return "too few rounds to tell".into();
    };
    let change = percent(growth(before.ns_per_op, after.ns_per_op));
    let deviations = difference.deviations.map(|count| format!(", {count:+.1}σ"));
    let word = match difference.is_significant {
        false => "no significant difference",
        true if after.ns_per_op < before.ns_per_op => "faster",
        true => "slower",
    };
    format!("{change}{}: {word}", deviations.unwrap_or_default())
}

/// Whether repetitions show that chance could explain the change in time, and that in L0's traps.
pub fn noise(before: &Run, after: &Run) -> [bool; 2] {
    let differences = before.differences_to(after);
    differences.map_or([false; 2], |both| both.map(|one| !one.is_significant))
}

/// The growth in time and in L0's traps. A partial count is not compared with a complete one.
pub fn changes(before: &Run, after: &Run) -> [Option<f64>; 2] {
    let traps = growth(before.l0().traps_per_op, after.l0().traps_per_op);
    [
        growth(before.ns_per_op, after.ns_per_op),
        traps.filter(|_| before.l0().complete == after.l0().complete),
    ]
}

pub fn percent(change: Option<f64>) -> String {
    change.map_or("?".into(), |change| format!("{change:+.1}%"))
}

fn breakdown(group: &Group) -> Grid {
    let mut rows = Vec::new();
    for Row { label, run } in &group.rows {
        for level in &run.levels {
            for (kind, rates) in level.counts.breakdowns() {
                let main = ranked(rates).into_iter().take(MAIN_ENTRIES);
                let main: Vec<_> = main
                    .map(|(name, rate)| format!("{name} {}", figure(rate)))
                    .collect();
                if !main.is_empty() {
                    let place = format!("L{} {kind}", level.level);
                    rows.push(vec![
                        run.depth.to_string(),
                        label.clone(),
                        place,
                        main.join(", "),
                    ]);
                }
            }
        }
    }
    let header = ["depth", "variant", "traps to", "most frequent"]
        .map(String::from)
        .into();
    Grid { header, rows }
}

pub fn traps(level: &LevelCost) -> String {
    figure(level.counts.traps_per_op) + &marks(level)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::sample;

    fn row(results: &Results, variant: &str) -> Vec<String> {
        let text = render(std::slice::from_ref(results));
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
        assert!(render(std::slice::from_ref(&results)).contains("not hardware time"));
    }

    #[test]
    fn partial_counts_are_marked_and_yield_no_ratio() {
        let mut results = with_round_figures();
        assert!(!render(std::slice::from_ref(&results)).contains("Partial"));
        let l0 = &mut results.runs[0].levels[0];
        (l0.counts.complete, l0.switchable) = (false, false);
        assert_eq!(row(&results, "off")[3..], ["40.0*!", "2.00", "?", "?"]);
        assert!(render(std::slice::from_ref(&results)).contains("* Partial"));
    }
}
