//! Small pages, many guests, and the workloads for them.

use serde_json::Value;

use crate::harness::{Invocation, assert_mentions, emulated};
use crate::measure::{self, rate};

fn runs<const N: usize>(words: &str) -> [Value; N] {
    measure::runs(&format!("--cpu neoverse-n2 {words}"))
}

fn traps(run: &Value) -> f64 {
    rate(run, 0, "/traps_per_op")
}

#[test]
fn on_small_pages_every_touch_is_a_first_one_under_any_vmm() {
    let words = "--depth 1 --workload pagefault --ops 320 --memory 128 --variant fp";
    let [huge, small] = runs(&format!("{words} --pages huge,small"));
    let [qemu] = runs(&format!("{words} --pages small --vmm qemu"));
    assert_eq!([&huge["pages"], &small["pages"]], ["huge", "small"]);
    let faults = [huge, small, qemu].map(|run| rate(&run, 0, "/by_class/DABT_LOW"));
    assert!(
        faults[0] < 0.01 && faults[1] >= 1.0 && faults[2] >= 1.0,
        "{faults:?}"
    );
}

#[test]
fn one_fault_maps_sixteen_pages_at_each_level_that_is_tuned() {
    let words = "--depth 2 --workload pagefault --ops 1600 --memory 128 --pages small";
    let [only_l1, both] = runs(&format!("{words} --variant fp/tuned,tuned"));
    assert!((1.0..1.5).contains(&traps(&only_l1)), "{only_l1}");
    assert!(traps(&both) < 0.5, "{both}");
}

#[test]
fn sandboxes_live_side_by_side() {
    let [run] = runs("--depth 2 --workload sandbox --guests 2");
    assert_eq!([&run["guests"], &run["ops"]], [2, 1]);
    assert!((3_000.0..14_000.0).contains(&traps(&run)), "{run}");
    let figure = |name: &str| run[name].as_f64().unwrap();
    assert!(figure("slowest_ns_per_op") >= figure("ns_per_op") && figure("ns_per_op") > 0.5e9);
    assert!(
        (16.0..56.0).contains(&(figure("resident_kib") / 1024.0)),
        "{run}"
    );
}

#[test]
fn every_guest_gets_its_own_devices_and_does_all_the_work() {
    let [read, network, vsock] = runs(
        "--depth 1 --workload blk-read,net-rr,vsock --guests 3 --memory 96 --ops 50 --repeat 1",
    );
    for run in [read, network, vsock] {
        assert_eq!([&run["guests"], &run["ops"]], [3, 50]);
        assert!(
            (0.9..1.2).contains(&rate(&run, 0, "/by_class/DABT_LOW")),
            "{run}"
        );
    }
    let [clones] = runs("--depth 1 --workload restore-uffd --guests 2 --memory 96 --ops 2");
    assert_eq!([&clones["guests"], &clones["ops"]], [2, 2]);
    let refusal = emulated("measure --workload blk-read --reach host --guests 2").error(125);
    assert_mentions(
        &refusal,
        &["cannot share the host's devices", "--reach above"],
    );
    let refusal = emulated("measure --workload sandbox,pagefault --memory 64").error(125);
    assert_mentions(&refusal, &["no page to touch", "raise --memory"]);
    let here = tempfile::tempdir().unwrap();
    let stack = here.path().join("stack.toml");
    std::fs::write(&stack, "[level.1]\nmemory = '1G'\n[level.2]").unwrap();
    let words = format!(
        "measure --workload mmio --guests 8 --stack {}",
        stack.display()
    );
    assert_mentions(
        &emulated(&words).error(125),
        &["L1 has 1024 MiB", "for 8 guests"],
    );
}

#[test]
fn a_guest_keeps_its_shadow_when_the_host_takes_other_memory() {
    const WORKING_SET_PAGES: f64 = 8192.0;
    let dropped = |run: &Value| rate(run, 0, "/events/shadow_pages_dropped");
    let [without, with] =
        runs("--depth 2 --workload reclaim --ops 1 --variant tuned-shadow_rmap,tuned");
    assert!(dropped(&without) >= WORKING_SET_PAGES, "{without}");
    assert!(dropped(&with) < WORKING_SET_PAGES / 8.0, "{with}");
}

#[test]
fn a_balloon_is_used_and_a_dirty_log_is_cleared() {
    let [balloon, dirty] = runs("--depth 1 --workload balloon,dirty --ops 2");
    // Each way, it rings a doorbell and writes its size.
    assert!(rate(&balloon, 0, "/by_class/DABT_LOW") >= 4.0, "{balloon}");
    // One in 100 of 8192 pages.
    assert!(
        (81.0..400.0).contains(&rate(&dirty, 0, "/by_class/DABT_LOW")),
        "{dirty}"
    );
}

#[test]
fn a_short_soak_of_clones_checks_the_shadows() {
    let report = emulated("check soak --work memory --minutes 0").text();
    assert_mentions(
        &report,
        &["3 rounds of clones", "entries of its shadow page tables"],
    );
}
