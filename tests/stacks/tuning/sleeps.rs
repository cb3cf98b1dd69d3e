//! The switches that make a nested guest's sleeps and timers cheaper.

use serde_json::Value;

use crate::harness::{Invocation, emulated};
use crate::measure::{self, rate};

/// Each of the variants has one switch more than the one before.
fn short_sleeps_skip_their_traps(kernel: &str, more_variants: &str) -> Vec<Value> {
    let results = emulated(&format!(
        "measure --json --kernel {kernel} --depth 2 --workload timer --ops 200 \
         --variant fp,fp+readback_skip,fp+readback_skip+wfi_pass{more_variants}"
    ))
    .json();
    let runs = results["runs"].as_array().unwrap().clone();
    let [reading, halting, passing] = [&runs[0], &runs[1], &runs[2]];
    let accesses = |run| rate(run, 0, "/by_class/DABT_LOW");
    assert!(accesses(reading) - accesses(halting) > 0.9, "{results}");
    assert!(rate(halting, 1, "/by_class/WFx") > 0.9, "{halting}");
    assert!(rate(passing, 1, "/by_class/WFx") < 0.2, "{passing}");
    assert!(rate(passing, 0, "/by_class/WFx") > 0.9, "{passing}");
    runs
}

#[test]
fn short_sleeps_skip_their_traps_on_7_3() {
    let runs = short_sleeps_skip_their_traps("7.3", ",tuned-timer_permit,tuned");
    let interrupts = |run: usize| rate(&runs[run], 1, "/by_class/IRQ");
    assert!(interrupts(3) > 0.9 && interrupts(4) < 0.2, "{runs:?}");
    assert!(rate(&runs[4], 0, "/events/permit_timers") > 0.9, "{runs:?}");
}

#[test]
fn an_ipi_at_l3_skips_each_level_that_has_its_switch() {
    let [unpermitted, unrelayed, tuned] = measure::runs(
        "--depth 3 --workload ipi --ops 200 --variant tuned-sgi_permit,tuned-permit_relay,tuned",
    );
    let seen_by = |run| [1, 2].map(|level| rate(run, level, "/by_sysreg/ICC_SGI1R_EL1") > 0.5);
    assert_eq!(
        [&unpermitted, &unrelayed, &tuned].map(seen_by),
        [[true, true], [true, false], [false, false]]
    );
    assert!(rate(&tuned, 0, "/events/permit_sgis") > 1.5, "{tuned}");
}

#[test]
fn deactivations_stop_trapping_after_an_interrupt_from_the_console() {
    let results =
        emulated("measure --json --depth 1 --el2 --ops 200 --variant tuned,tuned-dir_untrap")
            .script(
                "[ -e /said ] || echo hello | tee /said >/dev/console
                 for i in $(seq 200); do usleep 2000; done",
            )
            .json();
    // The trap must come back with the switch off, or other variants would gain too.
    let deactivations = |run: usize| rate(&results["runs"][run], 0, "/by_sysreg/ICC_DIR_EL1");
    assert!(
        deactivations(0) < 0.3 && deactivations(1) > 0.9,
        "{results}"
    );
}

#[test]
fn short_sleeps_skip_their_traps_on_6_18() {
    short_sleeps_skip_their_traps("6.18", "");
}

#[test]
fn polling_keeps_the_shortest_sleeps_and_a_long_one_is_not_passed() {
    // A vCPU that was passing `WFI` goes on for up to 64 interrupts, which the warm-up outlasts.
    let [ipi] = measure::runs("--depth 2 --workload ipi --ops 1000 --variant tuned-sgi_permit");
    assert!(rate(&ipi, 1, "/by_class/WFx") > 1.8, "{ipi}");
    let idle = emulated("measure --json --depth 2")
        .script("sleep 2")
        .json();
    assert!(
        rate(&idle["runs"][0], 1, "/events/wfi_pass_entries") < 10.0,
        "{idle}"
    );
}
