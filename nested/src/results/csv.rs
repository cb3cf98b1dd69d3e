//! Results as CSV: one row per figure, which suits pivot tables and data frames.

use anyhow::Result;
use serde::Serialize;

use super::{Clock, Results};

#[derive(Clone, Serialize)]
struct Line {
    host: String,
    clock: Clock,
    kernel: String,
    workload: String,
    depth: usize,
    variant: String,
    vmm: String,
    transport: String,
    fp: String,
    vcpus: u8,
    sve_vl: Option<u16>,
    ops: u64,
    level: Option<usize>,
    complete: Option<bool>,
    switchable: Option<bool>,
    quantity: &'static str,
    name: String,
    per_op: f64,
    block_size: Option<u32>,
    queue_depth: Option<u32>,
    command: Option<String>,
    patch: Option<String>,
    vmm_binary: Option<String>,
    machine: Option<String>,
}

pub fn render(files: &[Results]) -> Result<String> {
    let mut out = csv::Writer::from_writer(Vec::new());
    for (file, run) in files
        .iter()
        .flat_map(|file| file.runs.iter().map(move |run| (file, run)))
    {
        let time = Line {
            host: text(&file.environment.host),
            clock: file.environment.clock,
            kernel: text(&run.kernel),
            workload: text(&run.workload),
            depth: run.depth,
            variant: text(&run.variant),
            vmm: text(&run.vmm),
            transport: text(&run.transport),
            fp: text(&run.fp),
            vcpus: run.vcpus,
            sve_vl: run.sve_vl,
            ops: run.ops,
            level: None,
            complete: None,
            switchable: None,
            quantity: "ns",
            name: String::new(),
            per_op: run.ns_per_op,
            block_size: run.block_size,
            queue_depth: run.queue_depth,
            command: run.command.as_deref().map(text),
            patch: run.patch.as_deref().map(text),
            vmm_binary: run.vmm_binary.as_deref().map(text),
            machine: run.machine.as_deref().map(text),
        };
        out.serialize(&time)?;
        let samples = run.rounds.iter().flat_map(|rounds| &rounds.ns_per_op);
        for (number, sample) in (1..).zip(samples) {
            out.serialize(Line {
                quantity: "round_ns",
                name: format!("{number}"),
                per_op: *sample,
                ..time.clone()
            })?;
        }
        for level in &run.levels {
            let counts = &level.counts;
            let line = |quantity, name: &str, per_op| Line {
                level: Some(level.level),
                complete: Some(counts.complete),
                switchable: Some(level.switchable),
                quantity,
                name: text(name),
                per_op,
                ..time.clone()
            };
            out.serialize(line("traps", "", counts.traps_per_op))?;
            let tables = [
                ("class", &counts.by_class),
                ("sysreg", &counts.by_sysreg),
                ("event", &counts.events),
            ];
            for (quantity, rates) in tables {
                rates
                    .iter()
                    .try_for_each(|(name, rate)| out.serialize(line(quantity, name, *rate)))?;
            }
        }
    }
    Ok(String::from_utf8(out.into_inner()?)?)
}

/// Keeps a spreadsheet from running a cell as a formula.
fn text(cell: &str) -> String {
    let looks_like_formula = cell.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{cell}", if looks_like_formula { "'" } else { "" })
}
