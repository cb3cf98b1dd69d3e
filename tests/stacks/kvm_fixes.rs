//! Faults of KVM that the series fix, on bare KVM. `tests/client/src/kvm/` has the checks.

use crate::harness::{Invocation, arm64_build, assert_mentions, emulated};

const AT_THE_HOST: &str = "start-nested range-tlbi unsized-tlbi many-shadows aarch32 \
                           forwarding serror tables-in-a-bar reserved-bits its-offsets";

fn run(options: &str, script: &str) -> String {
    emulated(&format!("run {options}"))
        .copy(arm64_build("nestvm-test-client"), "/bin/client")
        .script(script)
        .text()
}

fn assert_fixed(options: &str, checks: &str) {
    let script = format!(
        "for check in {checks}; do timeout 20 client kvm $check 2>&1 || echo $check failed; done
         dmesg | grep -A 20 -E 'WARNING|BUG' || true"
    );
    assert_eq!(run(options, &script), "", "{options}");
}

#[test]
fn on_7_3() {
    // The race takes a userfaultfd.
    let checks = format!("{AT_THE_HOST} racing-tlbi capabilities");
    assert_fixed("--kernel 7.3-system --depth 0", &checks);
    assert_fixed("--depth 1 --el2", "nested-writes");
}

#[test]
fn on_6_18() {
    assert_fixed("--kernel 6.18 --depth 0", AT_THE_HOST);
    assert_fixed("--kernel 6.18 --depth 1 --el2", "nested-writes");
}

#[test]
fn it_is_the_switch_more_mmus_that_keeps_many_shadows() {
    let script = "echo 0 >/sys/module/kvm_arm/parameters/nested_more_mmus
                  client kvm many-shadows 2>&1 || true";
    assert_mentions(&run("--depth 0", script), &["was emptied"]);
}
