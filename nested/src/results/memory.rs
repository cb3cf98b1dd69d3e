//! What guests cost in memory, and in the work of mapping it.

use nestvm_protocol::Pages;

use super::numbers::{figure, microseconds};
use super::run::Run;
use crate::plan::workloads::{Need, Workload};

/// L0's statistics, each with its column. The emulator's clock hardly sees the first.
const EVENTS: [(&str, &str); 3] = [
    ("vmid_tlb_flush", "L0 flushes"),
    ("shadow_pages_dropped", "dropped pages"),
    ("shadow_recycled", "recycled"),
];

/// Whether a run is about memory or about many guests.
pub fn is_of_interest(Run { key, .. }: &Run) -> bool {
    key.pages == Pages::Small.to_string()
        || key.guests.is_some()
        || Workload::named(&key.workload).is_some_and(|it| it.needs(Need::SandboxByDefault))
}

pub fn header(time_unit: &str) -> Vec<String> {
    let own = [format!("slowest guest, {time_unit}"), "resident MiB".into()];
    own.into_iter()
        .chain(EVENTS.map(|(_, column)| column.into()))
        .collect()
}

pub fn cells(run: &Run) -> Vec<String> {
    let counts = run.l0();
    let rate = |(name, _)| match counts.complete {
        true => figure(counts.events.get(name).copied().unwrap_or(0.0)),
        false => "?".into(),
    };
    let own = [
        microseconds(run.slowest_ns()),
        (run.resident_kib).map_or("?".into(), |kib| figure(kib / 1024.0)),
    ];
    own.into_iter().chain(EVENTS.map(rate)).collect()
}
