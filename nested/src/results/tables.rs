//! Results as tables.

use comfy_table::{CellAlignment, Table, presets};

use super::change::{Change, Evidence, FEW_ROUNDS_MARK};
use super::counts::Counts;
use super::environment::Clock;
use super::file::Results;
use super::gather::gather;
use super::numbers::{figure, microseconds, multiple, ranked, traps};
use super::run::{LevelCost, Run};
use super::statistics::FEWEST_EXCUSING_ROUNDS;
use super::view::{Group, Row, Section, sections};
use super::{memory, notes};
use crate::term::progress::printable;

/// How many classes or registers a row names, at most.
const MAIN_ENTRIES: usize = 5;

pub const LABEL_COLUMN: &str = "variant";
const WORDY_COLUMNS: [&str; 3] = [LABEL_COLUMN, "workload", "machine"];

pub struct Grid {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Grid {
    pub fn new(header: &[&str]) -> Self {
        Self {
            header: header.iter().copied().map(String::from).collect(),
            rows: Vec::new(),
        }
    }

    /// The cells that may bear marks, which a user's own words must not be taken for.
    pub fn figures(&self) -> impl Iterator<Item = &String> + Clone {
        let cells = self
            .rows
            .iter()
            .flat_map(|row| row.iter().zip(&self.header));
        cells.filter_map(|(cell, column)| {
            (!WORDY_COLUMNS.contains(&column.as_str())).then_some(cell)
        })
    }

    pub fn to_text(&self, alignment: CellAlignment) -> String {
        table(self.header.clone(), self.rows.iter().cloned(), alignment) + "\n"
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
    let sections = sections(files);
    Vec::from_iter(sections.iter().map(section_text)).join("\n")
}

/// For runs of one workload: the lines that would head their table, and each run's label.
pub fn describe(results: &Results) -> (Vec<String>, Vec<String>) {
    let (mut lines, mut labels) = (Vec::new(), Vec::new());
    for section in sections(std::slice::from_ref(results)) {
        lines.push(notes::heading(&section));
        lines.extend(notes::conditions(section.environment).map(String::from));
        for group in &section.groups {
            lines.push(format!("At L{}: {}", group.key().depth, group.title()));
            lines.extend(notes::about(group, section.environment));
            labels.extend(group.rows.iter().map(|row| printable(&row.label)));
        }
    }
    (lines.iter().map(|line| printable(line)).collect(), labels)
}

fn section_text(section: &Section) -> String {
    let environment = section.environment;
    let mut lines = vec![printable(&notes::heading(section))];
    lines.extend(notes::conditions(environment).map(String::from));
    let mut all_grids = Vec::new();
    for group in &section.groups {
        lines.extend([String::new(), printable(&group.title())]);
        let about = notes::about(group, environment);
        lines.extend(about.iter().map(|note| printable(note)));
        let grids = figures(group, environment.clock);
        lines.push(String::new());
        lines.extend(grids.iter().map(|grid| grid.to_text(CellAlignment::Right)));
        all_grids.extend(grids);
        let breakdown = breakdown(group);
        if !breakdown.rows.is_empty() {
            lines.push(breakdown.to_text(CellAlignment::Left).trim_end().into());
        }
    }
    for note in footnotes(&all_grids) {
        lines.extend([String::new(), note]);
    }
    lines.join("\n") + "\n"
}

/// The summary, single operations' times, the cost of memory, and what the repetitions say if there were any.
pub fn figures(group: &Group, clock: Clock) -> Vec<Grid> {
    let grids = [
        summary(group, clock),
        latency(group, clock),
        memory(group, clock),
        spread(group, clock),
    ]
    .into_iter();
    grids.filter(|grid| !grid.rows.is_empty()).collect()
}

pub fn footnotes(grids: &[Grid]) -> Vec<String> {
    notes::footnotes(grids.iter().flat_map(Grid::figures))
}

fn summary(group: &Group, clock: Clock) -> Grid {
    let depths = group.rows.iter().map(|row| row.run.key.depth);
    let hypervisors = depths.max().unwrap_or(0);
    let by_depth = group.by_depth();
    let has_machines = gather(&group.rows, |row| &row.run.key.machine).len() > 1;
    let has_throughput = group.rows.iter().any(|row| throughput(row.run).is_some());
    let has_ranges = group.rows.iter().any(|row| row.run.time_range().is_some());
    let has_ratios = group.compared_with_l1().next().is_some();
    let mut grid = Grid::new(&["depth", LABEL_COLUMN]);
    let header = &mut grid.header;
    header.extend(has_machines.then(|| "machine".into()));
    header.push(clock.unit().into());
    header.extend(has_ranges.then(|| "range".into()));
    header.extend(has_ratios.then(|| "vs L1".into()));
    header.extend(has_throughput.then(|| "MB/s".into()));
    let leading_columns = header.len();
    header.extend((0..hypervisors).map(|level| format!("L{level} traps")));
    header.extend(["amplification", "L0 FP+SVE"].map(String::from));
    if by_depth.iter().any(|rows| rows.len() > 1) {
        header.extend(["Δ time", "Δ L0 traps"].map(String::from));
    }

    for rows in by_depth {
        for (index, row) in rows.iter().enumerate() {
            let Row { label, run, .. } = row;
            let mut cells = vec![run.key.depth.to_string(), label.clone()];
            cells.extend(has_machines.then(|| run.key.machine.clone().unwrap_or_default()));
            cells.push(microseconds(run.ns_per_op));
            cells.extend(has_ranges.then(|| span(run.time_range(), microseconds)));
            cells.extend(has_ratios.then(|| row.ratio().map_or("?".into(), multiple)));
            cells.extend(has_throughput.then(|| throughput(run).map_or("?".into(), figure)));
            cells.extend(run.levels.iter().map(traps));
            cells.resize(leading_columns + hypervisors, String::new());
            cells.push(amplification(run));
            cells.push(fp_traps(run.l0()).map_or("?".into(), figure));
            if index > 0 {
                let time = Change::in_time(rows[0].run, run, clock);
                let mut traps = Change::in_l0_traps(rows[0].run, run, clock);
                // Partial counts miss the very traps that variants remove.
                traps.percent.take_if(|_| !run.l0().complete);
                cells.extend([time.marked(), traps.marked()]);
            }
            cells.resize(grid.header.len(), String::new());
            grid.rows.push(cells);
        }
    }
    grid
}

fn span(ends: Option<[f64; 2]>, text: fn(f64) -> String) -> String {
    ends.map_or(String::new(), |ends| ends.map(text).join(" to "))
}

fn latency(group: &Group, clock: Clock) -> Grid {
    let median = format!("p50 {}", clock.unit());
    let mut grid = Grid::new(&["depth", LABEL_COLUMN, &median, "p99", "max"]);
    for Row { label, run, .. } in &group.rows {
        let Some(latency) = run.latency_ns else {
            continue;
        };
        let mut cells = vec![run.key.depth.to_string(), label.clone()];
        cells.extend(latency.named().map(|(_, ns)| microseconds(ns)));
        grid.rows.push(cells);
    }
    grid
}

fn memory(group: &Group, clock: Clock) -> Grid {
    let mut grid = Grid::new(&["depth", LABEL_COLUMN]);
    grid.header.extend(memory::header(clock.unit()));
    if group.rows.iter().any(|row| memory::is_of_interest(row.run)) {
        for Row { label, run, .. } in &group.rows {
            let cells = [run.key.depth.to_string(), label.clone()].into_iter();
            grid.rows.push(cells.chain(memory::cells(run)).collect());
        }
    }
    grid
}

fn spread(group: &Group, clock: Clock) -> Grid {
    let unit = clock.unit();
    let mut grid = Grid::new(&[
        "depth",
        LABEL_COLUMN,
        "rounds",
        unit,
        "σ",
        "99% interval",
        "range of L0 traps",
        "change",
    ]);
    for rows in group.by_depth() {
        for (index, Row { label, run, .. }) in rows.iter().enumerate() {
            let Some(rounds) = &run.rounds else { continue };
            let interval = match rounds.telling_interval() {
                None if rounds.count() < FEWEST_EXCUSING_ROUNDS => {
                    format!("too few rounds{FEW_ROUNDS_MARK}")
                }
                None => "too wide".into(),
                ends => span(ends, microseconds),
            };
            let change = (index > 0).then(|| verdict(Change::in_time(rows[0].run, run, clock)));
            grid.rows.push(vec![
                run.key.depth.to_string(),
                label.clone(),
                rounds.count().to_string(),
                microseconds(run.ns_per_op),
                rounds.stdev_ns.map_or("?".into(), microseconds),
                interval,
                span(run.l0_traps_range(), figure),
                change.unwrap_or_default(),
            ]);
        }
    }
    grid
}

fn verdict(change: Change) -> String {
    let deviations = change.deviations.map(|count| format!(", {count:+.1}σ"));
    let word = match change.evidence {
        Evidence::Exact => return change.to_string(),
        Evidence::TooFewRounds => "too few rounds to tell",
        Evidence::Noise => "no significant difference",
        Evidence::Significant if change.percent < Some(0.0) => "faster",
        Evidence::Significant => "slower",
    };
    format!("{change}{}: {word}", deviations.unwrap_or_default())
}

fn breakdown(group: &Group) -> Grid {
    let mut grid = Grid::new(&["depth", LABEL_COLUMN, "traps to", "most frequent"]);
    for Row { label, run, .. } in &group.rows {
        for level in &run.levels {
            for (kind, rates) in level.counts.breakdowns() {
                let main = ranked(rates).into_iter().take(MAIN_ENTRIES);
                let main: Vec<_> = main
                    .map(|(name, rate)| format!("{name} {}", figure(rate)))
                    .collect();
                if !main.is_empty() {
                    grid.rows.push(vec![
                        run.key.depth.to_string(),
                        label.clone(),
                        format!("L{} {kind}", level.level),
                        main.join(", "),
                    ]);
                }
            }
        }
    }
    grid
}

/// In millions of bytes a second.
fn throughput(run: &Run) -> Option<f64> {
    let bytes = run.bytes_per_op.filter(|_| run.ns_per_op > 0.0)?;
    Some(f64::from(bytes) * 1e3 / run.ns_per_op)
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
    use crate::results::file::tests::sample;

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
