//! `nestvm doctor`

use std::fmt::Write;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::host::{self, Host, HostChoice, Reach};
use crate::output;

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
    hosts: [Reach; 2],
}

pub fn execute(args: &Args) -> Result<()> {
    let (chosen, _) = host::choose(HostChoice::Auto);
    let diagnosis = Diagnosis {
        host: chosen.host,
        max_depth: chosen.max_depth,
        hosts: [HostChoice::Kvm, HostChoice::Emulator].map(|choice| host::choose(choice).0),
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
            .any(|reach| reach.max_depth > Some(0)),
        "no host can run a guest here"
    );
    Ok(())
}

fn describe(diagnosis: &Diagnosis) -> Result<String> {
    let mut text = String::new();
    for reach in &diagnosis.hosts {
        let depth = reach
            .max_depth
            .map_or("unusable".into(), |depth| format!("to depth {depth}"));
        writeln!(text, "{} ({}): {depth}", reach.host, reach.description)?;
        writeln!(text, "  limit: {}\n  cure:  {}", reach.cause, reach.cure)?;
    }
    writeln!(text, "--host auto chooses: {}", diagnosis.host)?;
    Ok(text)
}
