//! The switches that make a nested guest's sleeps and timers cheaper.

use serde_json::Value;

use crate::harness::{Invocation, emulated};
use crate::measure::{self, rate};

fn runs<const N: usize>(words: &str) -> [Value; N] {
    measure::runs(&format!("--depth 2 {words}"))
}

fn assert_passes_short_sleeps(without: &Value, with: &Value) {
    assert!(rate(without, 1, "/by_class/WFx") > 0.9, "{without}");
    assert!(rate(with, 1, "/by_class/WFx") < 0.2, "{with}");
    assert!(rate(with, 0, "/by_class/WFx") > 0.9, "{with}");
}

#[test]
fn short_sleeps_skip_their_traps_on_7_3() {
    let [halting, tuned] = runs("--workload timer --ops 200 --variant tuned-wfi_pass,tuned");
    assert_passes_short_sleeps(&halting, &tuned);
}

#[test]
fn deactivations_stop_trapping_after_an_interrupt_from_the_console() {
    let results =
        emulated("measure --json --depth 1 --el2 --ops 200 --variant tuned-dir_untrap,tuned")
            .script("echo hello >/dev/console; for i in $(seq 200); do usleep 2000; done")
            .json();
    let deactivations = |run: usize| rate(&results["runs"][run], 0, "/by_sysreg/ICC_DIR_EL1");
    assert!(
        deactivations(0) > 0.9 && deactivations(1) < 0.3,
        "{results}"
    );
}

#[test]
fn short_sleeps_skip_their_traps_on_6_18() {
    let [halting, tuned] =
        runs("--kernel 6.18 --workload timer --ops 200 --variant tuned-wfi_pass,tuned");
    assert_passes_short_sleeps(&halting, &tuned);
}

#[test]
fn polling_keeps_the_shortest_sleeps_and_a_long_one_is_not_passed() {
    // A vCPU that was passing `WFI` goes on for up to 64 interrupts, which the warm-up outlasts.
    let [ipi] = runs("--workload ipi --ops 1000");
    assert!(rate(&ipi, 1, "/by_class/WFx") > 1.8, "{ipi}");
    let idle = emulated("measure --json --depth 2")
        .script("sleep 2")
        .json();
    assert!(
        rate(&idle["runs"][0], 1, "/events/wfi_pass_entries") < 10.0,
        "{idle}"
    );
}
