//! Faults of KVM that the series fix. Each check ends with an error if its fault is there.

mod exceptions;
mod interface;
mod machine;
mod shadow;

use anyhow::{Context, Result};

type Check = fn() -> Result<()>;

const CHECKS: [(&str, Check); 13] = [
    ("start-nested", shadow::start_nested),
    ("racing-tlbi", shadow::racing_tlbi),
    ("range-tlbi", shadow::range_tlbi),
    ("unsized-tlbi", shadow::unsized_tlbi),
    ("many-shadows", shadow::many_shadows),
    ("nested-writes", shadow::nested_writes),
    ("aarch32", exceptions::aarch32),
    ("forwarding", exceptions::forwarding),
    ("serror", exceptions::serror),
    ("tables-in-a-bar", exceptions::tables_in_a_bar),
    ("reserved-bits", interface::reserved_bits),
    ("its-offsets", interface::its_offsets),
    ("capabilities", interface::capabilities),
];

pub fn run(name: &str) -> Result<()> {
    let found = CHECKS.iter().find(|(known, _)| *known == name);
    found.context("there is no such check")?.1()
}
