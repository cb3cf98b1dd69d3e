//! Checks of the series on bare KVM. Each ends with an error if a fix or an optimisation is missing
//! or wrong.

mod around;
mod counts;
mod cpus;
mod delivery;
mod exceptions;
mod gic;
mod held_page;
mod interface;
mod its;
mod linked;
mod machine;
mod neighbours;
mod owner;
mod permits;
mod pool;
mod registers;
mod scripted;
mod shadow;
mod unmap;
mod waiter;

use anyhow::{Context, Result};

type Check = fn() -> Result<()>;

const CHECKS: &[(&str, Check)] = &[
    ("start-nested", shadow::start_nested),
    ("racing-tlbi", shadow::racing_tlbi),
    ("range-tlbi", shadow::range_tlbi),
    ("unsized-tlbi", shadow::unsized_tlbi),
    ("many-shadows", shadow::many_shadows),
    ("nested-writes", shadow::nested_writes),
    ("stale-permissions", shadow::stale_permissions),
    ("stale-blocks", shadow::stale_blocks),
    ("bad-vtcr", shadow::bad_vtcr),
    ("missing-tlbi", shadow::missing_tlbi),
    ("around-resident", around::resident),
    ("around-logged", around::logged),
    ("around-slots", around::slots),
    ("around-descriptors", around::descriptors),
    ("around-resume", around::resume),
    ("around-racing-tlbi", around::racing_tlbi),
    ("exact-tlbi", unmap::exact_tlbi),
    ("removed-block", unmap::removed_block),
    ("one-page", unmap::one_page),
    ("aliases", unmap::aliases),
    ("pool-grows", pool::grows),
    ("pool-at-its-limit", pool::at_its_limit),
    ("aarch32", exceptions::aarch32),
    ("forwarding", exceptions::forwarding),
    ("serror", exceptions::serror),
    ("tables-in-a-bar", exceptions::tables_in_a_bar),
    ("reserved-bits", interface::reserved_bits),
    ("its-offsets", interface::its_offsets),
    ("capabilities", interface::capabilities),
    ("ping-pong", delivery::ping_pong),
    ("timers", delivery::timers),
    ("bursts", delivery::bursts),
    ("masking", delivery::masking),
    ("remote-enable", delivery::remote_enable),
    ("linked-spi", linked::spi_of_another_vcpu),
    ("migration", delivery::migration),
    ("two-vms", neighbours::two_vms),
    ("other-threads", neighbours::other_threads),
    ("permit-honoured", permits::honoured),
    ("permit-exceeded", permits::exceeded),
    ("permit-targets", permits::targets),
    ("permit-timer", permits::timer),
    ("permit-paused", permits::paused),
    ("permit-crowded", permits::crowded),
    ("permit-random", permits::random),
];

pub fn run(name: &str) -> Result<()> {
    let found = CHECKS.iter().find(|(known, _)| *known == name);
    found.context("there is no such check")?.1()
}
