//! `nestvm doctor`

use std::fmt::Write;
use std::fs;

use anyhow::{Result, ensure};
use nestvm_protocol::{FAULT_AROUND_FILE, FOLIOS_FILE};
use nestvm_vmm::host::guests_can_see_nv2;
use serde::Serialize;

use crate::host::{self, Host, HostChoice, HostLimits};
use crate::term::output;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Diagnosis {
    /// What `--host auto` chooses.
    host: Host,
    max_depth: Option<usize>,
    hosts: [HostLimits; 2],
    notes: Vec<String>,
}

/// What the depth of this machine's KVM does not say.
fn notes(kvm: &HostLimits) -> Vec<&'static str> {
    match kvm.max_depth {
        Some(1) => vec![
            "--host auto still uses KVM for depth 1. If its kernel runs without VHE, counts are \
             partial and variants have no effect",
        ],
        Some(2..) if guests_can_see_nv2().is_ok_and(|can| !can) => vec![
            "this processor hides FEAT_NV2 from guests, so at depth 3 L1 needs a kernel with the \
             nestvm series, as it has by default",
        ],
        _ => Vec::new(),
    }
}

/// What would make guests on small pages cheaper, which matters most if this machine is a guest.
fn small_pages(kvm: &HostLimits) -> Vec<String> {
    const ALONE: &str = "each small page of a guest faults by itself here";
    let mut notes = Vec::new();
    if kvm.max_depth < Some(1) {
        return notes;
    }
    match fs::read_to_string(FAULT_AROUND_FILE)
        .as_deref()
        .map(str::trim)
    {
        Err(_) => notes.push(format!("{ALONE}; the nestvm series maps 16 at once")),
        Ok("N") => notes.push(format!("{ALONE}; write 1 to {FAULT_AROUND_FILE}")),
        Ok(_) => {}
    }
    if fs::read_to_string(FOLIOS_FILE).is_ok_and(|it| !it.contains("[always]")) {
        notes.push(format!(
            "for the series to map 16 new pages at once, write always to {FOLIOS_FILE}"
        ));
    }
    notes
}

pub fn execute(args: &Args) -> Result<()> {
    let (chosen, _) = host::choose(HostChoice::Auto);
    let hosts = [HostChoice::Kvm, HostChoice::Emulator].map(|choice| host::choose(choice).0);
    let diagnosis = Diagnosis {
        host: chosen.host,
        max_depth: chosen.max_depth,
        notes: (notes(&hosts[0]).into_iter().map(String::from))
            .chain(small_pages(&hosts[0]))
            .collect(),
        hosts,
    };
    output::print(if args.json {
        output::json(&diagnosis)?
    } else {
        describe(&diagnosis)?
    })?;
    ensure!(
        diagnosis
            .hosts
            .iter()
            .any(|limits| limits.max_depth > Some(0)),
        "no host can run a guest here"
    );
    Ok(())
}

fn describe(diagnosis: &Diagnosis) -> Result<String> {
    let mut text = String::new();
    for limits in &diagnosis.hosts {
        let depth = limits
            .max_depth
            .map_or("unusable".into(), |depth| format!("to depth {depth}"));
        writeln!(text, "{} ({}): {depth}", limits.host, limits.description)?;
        writeln!(text, "  limit: {}\n  cure:  {}", limits.cause, limits.cure)?;
    }
    writeln!(text, "--host auto chooses: {}", diagnosis.host)?;
    for note in &diagnosis.notes {
        writeln!(text, "note: {note}")?;
    }
    Ok(text)
}
