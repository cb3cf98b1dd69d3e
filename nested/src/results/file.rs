//! The result file, which may have been through other hands. Fields may be added to a format, but
//! never removed or changed.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::environment::Environment;
use super::run::Run;
use crate::term::input;
use nestvm_protocol::MAX_DEPTH;

const FORMAT: u32 = 1;
const MAX_KIB: u64 = 64 << 10;
const NOT_RESULTS: &str = "it is not what `nestvm measure --out` writes";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Results {
    pub format: u32,
    pub environment: Environment,
    pub runs: Vec<Run>,
    /// The path that it was read from, if any.
    #[serde(skip)]
    pub source: String,
}

#[derive(Deserialize)]
struct Version {
    format: u32,
}

impl Results {
    pub fn new(environment: Environment, runs: Vec<Run>) -> Self {
        Self {
            format: FORMAT,
            environment,
            runs,
            source: String::new(),
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let source = path.display().to_string();
        let results = input::text(path, MAX_KIB)
            .and_then(|text| Self::parse(text.trim_start_matches('\u{feff}')))
            .with_context(|| format!("cannot use the result file {source}"))?;
        Ok(Self { source, ..results })
    }

    fn parse(text: &str) -> Result<Self> {
        let Version { format } = serde_json::from_str(text).context(NOT_RESULTS)?;
        ensure!(
            format == FORMAT,
            "it has format {format}, not {FORMAT}; upgrade nestvm"
        );
        let mut results: Self = serde_json::from_str(text).context(NOT_RESULTS)?;
        ensure!(!results.runs.is_empty(), "it holds no runs");
        for (number, run) in (1..).zip(&mut results.runs) {
            check(run).with_context(|| format!("run {number} is damaged"))?;
            run.key.imply(&results.environment);
            if let Some(rounds) = &mut run.rounds {
                // Older files hold intervals that reach below zero.
                rounds.summarise();
            }
        }
        Ok(results)
    }
}

fn check(run: &Run) -> Result<()> {
    let depth = run.key.depth;
    ensure!(
        (1..=MAX_DEPTH).contains(&depth)
            && run.levels.iter().map(|level| level.level).eq(0..depth)
            && [0, depth + 1].contains(&run.key.settings.len()),
        "its levels do not match its depth"
    );
    let mut figures = vec![run.ns_per_op];
    figures.extend(run.slowest_ns_per_op.iter().chain(&run.resident_kib));
    for counts in run.levels.iter().map(|level| &level.counts) {
        figures.push(counts.traps_per_op);
        for rates in [&counts.by_class, &counts.by_sysreg, &counts.events] {
            figures.extend(rates.values());
        }
    }
    if let Some(rounds) = &run.rounds {
        figures.extend(rounds.ns_per_op.iter().chain(&rounds.l0_traps_per_op));
        figures.extend(&rounds.p99_ns);
    }
    figures.extend(
        run.latency_ns
            .iter()
            .flat_map(|it| it.named())
            .map(|(_, ns)| ns),
    );
    ensure!(
        figures.iter().all(|figure| (0.0..1e18).contains(figure)),
        "a figure is out of range"
    );
    Ok(())
}

#[cfg(test)]
pub mod tests {
    use super::*;

    const SAMPLE: &str = include_str!("../../../tests/samples/result-format-1.json");
    const WITH_ROUNDS: &str = include_str!("../../../tests/samples/result-format-1-rounds.json");
    pub const WITH_SETTINGS: &str =
        include_str!("../../../tests/samples/result-format-1-settings.json");

    pub fn sample() -> Results {
        Results::parse(SAMPLE).unwrap()
    }

    #[test]
    fn format_1_is_read_whole() {
        for text in [SAMPLE, WITH_ROUNDS, WITH_SETTINGS] {
            let stored: serde_json::Value = serde_json::from_str(text).unwrap();
            let read: Results = serde_json::from_str(text).unwrap();
            assert_eq!(serde_json::to_value(read).unwrap(), stored);
        }
    }

    #[test]
    fn an_older_files_negative_time_is_not_passed_on() {
        let run = Results::parse(WITH_ROUNDS).unwrap().runs.remove(0);
        let [low, high] = run.rounds.unwrap().ci99_ns.unwrap();
        assert_eq!((low, high.round()), (0.0, 35_602_146.0));
    }
}
