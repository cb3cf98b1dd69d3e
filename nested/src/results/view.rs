//! Arranges runs for display, so that only comparable ones meet in a table or a plot.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use super::tables::noise;
use super::{Clock, Environment, LevelCost, Results, Run};

/// The runs of one host on one clock.
pub struct Section<'a> {
    pub environment: &'a Environment,
    pub groups: Vec<Group<'a>>,
}

/// The runs of one workload, shallowest first.
pub struct Group<'a> {
    pub title: String,
    pub rows: Vec<Row<'a>>,
}

pub struct Row<'a> {
    /// The variant, and whatever else tells this run from the others in its group.
    pub label: String,
    pub run: &'a Run,
}

pub fn sections(files: &[Results]) -> Vec<Section<'_>> {
    let by_place = gather(files, |file| {
        let environment = &file.environment;
        (
            &environment.host,
            &environment.host_description,
            environment.clock,
        )
    });
    by_place.into_iter().map(Section::of).collect()
}

/// Splits `items` by key, in order of first appearance.
pub fn gather<'a, T, K: Hash + Eq>(
    items: impl IntoIterator<Item = &'a T>,
    key: impl Fn(&'a T) -> K,
) -> Vec<Vec<&'a T>> {
    let mut positions = HashMap::new();
    let mut parts: Vec<Vec<_>> = Vec::new();
    for item in items {
        let position = *positions.entry(key(item)).or_insert(parts.len());
        parts.resize_with(positions.len(), Vec::new);
        parts[position].push(item);
    }
    parts
}

impl<'a> Section<'a> {
    fn of(files: Vec<&'a Results>) -> Self {
        let runs = files.iter().flat_map(|file| &file.runs);
        Self {
            environment: &files[0].environment,
            groups: gather(runs, title).into_iter().map(Group::of).collect(),
        }
    }

    fn runs(&self) -> impl Iterator<Item = &'a Run> {
        self.groups
            .iter()
            .flat_map(|group| &group.rows)
            .map(|row| row.run)
    }

    pub fn heading(&self) -> String {
        let kernels = gather(self.runs(), |run| &run.kernel);
        let kernels: Vec<_> = kernels.iter().map(|runs| runs[0].kernel.as_str()).collect();
        let Environment {
            host,
            host_description,
            ..
        } = self.environment;
        let others = self.runs().filter(|run| run.vmm != "nestvm");
        let others = gather(others.flat_map(|run| &run.vmm_version), |version| version);
        others.iter().fold(
            format!(
                "Host: {host} ({host_description}). Linux {}.",
                kernels.join(", ")
            ),
            |heading, versions| format!("{heading} {}.", versions[0]),
        )
    }

    pub fn clock_note(&self) -> &'static str {
        match self.environment.clock {
            Clock::Wall if self.environment.host == "emulator" => {
                "Times are wall-clock, but of an emulator: not hardware time."
            }
            Clock::Wall => "Times are wall-clock.",
            Clock::Virtual => {
                "Times are virtual: 1 ns per emulated instruction, not hardware time."
            }
        }
    }

    /// Explains the marks that `marks` has put on figures.
    pub fn footnotes(&self) -> Vec<&'static str> {
        let notes = [
            "* Partial: that level's kernel does not count the traps that it handles inside the \
             world switch.",
            "! That level could not be switched, and behaved the same in every variant.",
            "~ Not significant: the rounds differ among themselves by as much.",
        ];
        let mut used: String = self.runs().flat_map(|run| &run.levels).map(marks).collect();
        let mut comparisons =
            (self.groups.iter()).flat_map(|group| gather(&group.rows, |row| row.run.depth));
        let has_noise = |rows: Vec<&Row>| {
            rows[1..]
                .iter()
                .any(|row| noise(rows[0].run, row.run).contains(&true))
        };
        used.extend(comparisons.any(has_noise).then_some('~'));
        notes
            .into_iter()
            .filter(|note| used.contains(&note[..1]))
            .collect()
    }
}

pub fn marks(level: &LevelCost) -> String {
    let partial = if level.counts.complete { "" } else { "*" };
    let fixed = if level.switchable { "" } else { "!" };
    format!("{partial}{fixed}")
}

impl<'a> Group<'a> {
    fn of(mut runs: Vec<&'a Run>) -> Self {
        runs.sort_by_key(|run| run.depth);
        let binaries = gather(&runs, |run| (&run.vmm, &run.vmm_binary)).len();
        let has_twins = binaries > gather(&runs, |run| &run.vmm).len();
        let settings = |run| settings(run, has_twins);
        let first = settings(runs[0]);
        let varies: Vec<_> = (0..first.len())
            .map(|index| runs.iter().any(|run| settings(run)[index] != first[index]))
            .collect();
        let row = |run: &&'a Run| {
            let telling = settings(run)
                .into_iter()
                .zip(&varies)
                .filter(|(_, varies)| **varies);
            let label = telling.fold(run.variant.clone(), |label, (word, _)| {
                format!("{label}, {word}")
            });
            Row { label, run }
        };
        Self {
            title: title(runs[0]),
            rows: runs.iter().map(row).collect(),
        }
    }
}

fn title(run: &Run) -> String {
    let workload = run.command.as_ref().unwrap_or(&run.workload);
    let mut options = format!("--fp {}", run.fp);
    if let Some((bytes, depth)) = run.block_size.zip(run.queue_depth) {
        options += &format!(" --block-size {bytes} --queue-depth {depth}");
    }
    format!("{workload}, per operation ({options})")
}

/// With `name_binary`, two builds of one VMM differ.
fn settings(run: &Run, name_binary: bool) -> [String; 6] {
    let binary = run.vmm_binary.as_ref().filter(|_| name_binary);
    [
        binary.map_or(run.vmm.clone(), |path| format!("{}={path}", run.vmm)),
        (run.patch.as_ref()).map_or("unpatched".into(), |names| format!("with {names}")),
        format!("Linux {}", run.kernel),
        format!("virtio-{}", run.transport),
        format!("{} vCPU", run.vcpus),
        run.sve_vl
            .map_or("no SVE".into(), |bits| format!("SVE {bits}")),
    ]
}

/// At least three significant digits.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0]
        .iter()
        .filter(|limit| value.abs() < **limit)
        .count();
    format!("{value:.decimals$}")
}

/// The growth from `before` to `after`, in percent.
pub fn growth(before: f64, after: f64) -> Option<f64> {
    (before > 0.0).then(|| (after / before - 1.0) * 100.0)
}

/// The entries that would not print as zero, most frequent first.
pub fn ranked(rates: &BTreeMap<String, f64>) -> Vec<(&str, f64)> {
    const SMALLEST: f64 = 0.05;
    let entries = rates.iter().map(|(name, rate)| (name.as_str(), *rate));
    let mut entries: Vec<_> = entries.filter(|(_, rate)| *rate >= SMALLEST).collect();
    entries.sort_by(|a, b| b.1.total_cmp(&a.1));
    entries
}
