//! Compares results with a baseline.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use comfy_table::CellAlignment;

use super::tables::{Grid, changes, is_noise, percent};
use super::view::sections;
use super::{Results, Run};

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
    let before: HashMap<_, _> = baseline
        .runs
        .iter()
        .map(|run| (identity(run), run))
        .collect();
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
        let before = before.get(&identity(row.run));
        let changes = before.map(|before| changes(before, row.run));
        let [slower, more_traps] =
            (changes.unwrap_or_default()).map(|change| change > Some(limit_percent));
        let noise = before.is_some_and(|before| is_noise(before, row.run));
        let worse = more_traps || (slower && !noise);
        compared += usize::from(changes.is_some());
        regressions += usize::from(worse);
        let verdict = match changes {
            None => "not in the baseline",
            Some(_) if worse => "REGRESSED",
            Some(_) if slower => "no significant difference",
            Some(_) => "ok",
        };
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
    let text = format!(
        "\nAgainst the baseline\n{}{regressions} of {compared} runs grew by more than {limit_percent}%.\n",
        grid.into_text(CellAlignment::Right)
    );
    Ok(Verdict { text, regressions })
}
