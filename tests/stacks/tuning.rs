//! The variant `tuned`, by its trap counts.

use crate::harness::{Invocation, emulated};
use crate::measure::rate;

fn tuned_removes_most_traps(kernel: &str) {
    let variants = "fp,tuned,fp/tuned,tuned/fp,fp+amu_cache";
    let results = emulated(&format!(
        "measure --json --kernel {kernel} --depth 2 --workload mmio --ops 100 --variant {variants}"
    ))
    .json();
    let [fp, tuned, guest_only, host_only, one] = &results["runs"].as_array().unwrap()[..] else {
        panic!("{results}");
    };
    let traps = |run| rate(run, 0, "/traps_per_op");
    assert!(traps(tuned) < traps(fp) / 3.5, "{results}");
    // The guest hypervisor decides how often it traps, and the host how far each trap gets.
    assert!(traps(guest_only) < traps(fp) / 3.5, "{results}");
    assert!(traps(host_only) > traps(fp) - 2.0, "{results}");
    let full_exits = |run| rate(run, 0, "/events/exits");
    assert!(full_exits(host_only) < full_exits(fp) - 6.0, "{results}");

    let id_reads = |run| rate(run, 0, "/by_sysreg/ID_AA64PFR0_EL1");
    assert!(id_reads(fp) > 1.9 && id_reads(one) < 0.1, "{results}");
    assert!(traps(one) > traps(fp) - 4.0, "{results}");
}

#[test]
fn tuned_removes_most_traps_on_7_3() {
    tuned_removes_most_traps("7.3");
}

#[test]
fn tuned_removes_most_traps_on_6_18() {
    tuned_removes_most_traps("6.18");
}
