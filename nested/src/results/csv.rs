//! Results as CSV: one row per figure, which suits pivot tables and data frames.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use anyhow::Result;
use serde_json::json;

use super::file::Results;
use super::key::Key;
use super::run::{LevelCost, Run};

/// These keep their places for good. Any other dimension of the key follows them.
const FIRST_COLUMNS: &str = "host clock kernel workload depth variant vmm transport fp vcpus \
    sve_vl ops level complete switchable quantity name per_op block_size queue_depth command patch \
    vmm_binary machine file run settings";
/// From `level` to `per_op`.
const FIGURE_COLUMNS: Range<usize> = 12..18;

/// A value, and what it is a figure of.
struct Figure<'a> {
    level: Option<&'a LevelCost>,
    quantity: &'static str,
    name: String,
    per_op: f64,
}

pub fn render(files: &[Results]) -> Result<String> {
    let mut columns: Vec<_> = FIRST_COLUMNS.split(' ').collect();
    for coordinate in Key::default().coordinates() {
        if !columns.contains(&coordinate.name) {
            columns.push(coordinate.name);
        }
    }
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record(&columns)?;
    for file in files {
        for (number, run) in (1..).zip(&file.runs) {
            let mut cells = cells_of_run(file, number, run);
            let cells = columns.iter().map(|column| cells.remove(column));
            let mut record: Vec<_> = cells.map(Option::unwrap_or_default).collect();
            for figure in figures(run) {
                record.splice(FIGURE_COLUMNS, figure.cells());
                out.write_record(&record)?;
            }
        }
    }
    Ok(String::from_utf8(out.into_inner()?)?)
}

fn cells_of_run(file: &Results, number: usize, run: &Run) -> HashMap<&'static str, String> {
    let clock = json!(file.environment.clock);
    let others = [
        ("host", file.environment.host.clone()),
        ("clock", clock.as_str().unwrap_or_default().into()),
        ("file", file.source.clone()),
        ("run", number.to_string()),
        ("settings", settings(&run.key)),
    ];
    let coordinates = run.key.coordinates().into_iter();
    let cells = coordinates.map(|at| (at.name, at.value)).chain(others);
    cells.map(|(name, cell)| (name, text(&cell))).collect()
}

/// As `L0 memory=720M vcpus=1; L1 memory=512M vcpus=1`, without what is unset.
fn settings(key: &Key) -> String {
    let level = |(number, settings): (usize, &BTreeMap<String, String>)| {
        let set = settings.iter().filter(|(_, value)| !value.is_empty());
        set.fold(format!("L{number}"), |words, (name, value)| {
            format!("{words} {name}={}", shell_words::quote(value))
        })
    };
    Vec::from_iter(key.settings.iter().enumerate().map(level)).join("; ")
}

fn figures(run: &Run) -> Vec<Figure<'_>> {
    let mut figures = Vec::new();
    let mut add = |level, quantity, name: &str, per_op| {
        let name = text(name);
        figures.push(Figure {
            level,
            quantity,
            name,
            per_op,
        });
    };
    add(None, "ns", "", run.ns_per_op);
    for (quantity, value) in [
        ("slowest_ns", run.slowest_ns_per_op),
        ("resident_kib", run.resident_kib),
    ] {
        value
            .into_iter()
            .for_each(|value| add(None, quantity, "", value));
    }
    let samples = run.rounds.iter().flat_map(|rounds| &rounds.ns_per_op);
    for (number, sample) in (1..).zip(samples) {
        add(None, "round_ns", &number.to_string(), *sample);
    }
    for (name, ns) in run.latency_ns.iter().flat_map(|latency| latency.named()) {
        add(None, "latency_ns", name, ns);
    }
    for level in &run.levels {
        let counts = &level.counts;
        add(Some(level), "traps", "", counts.traps_per_op);
        for (quantity, rates) in [
            ("class", &counts.by_class),
            ("sysreg", &counts.by_sysreg),
            ("event", &counts.events),
        ] {
            for (name, rate) in rates {
                add(Some(level), quantity, name, *rate);
            }
        }
    }
    figures
}

impl Figure<'_> {
    fn cells(self) -> [String; FIGURE_COLUMNS.end - FIGURE_COLUMNS.start] {
        [
            cell(self.level.map(|level| level.level)),
            cell(self.level.map(|level| level.counts.complete)),
            cell(self.level.map(|level| level.switchable)),
            self.quantity.into(),
            self.name,
            // As in the result file.
            json!(self.per_op).to_string(),
        ]
    }
}

fn cell(value: Option<impl ToString>) -> String {
    value.map_or(String::new(), |value| value.to_string())
}

/// Keeps a spreadsheet from running a cell as a formula.
fn text(cell: &str) -> String {
    let looks_like_formula = cell.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{cell}", if looks_like_formula { "'" } else { "" })
}
