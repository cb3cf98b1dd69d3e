//! The series' fixes, and its handling of memory, on bare KVM. `tests/client/src/kvm/` has the checks.

use crate::harness::{Invocation, arm64_build, assert_mentions, emulated};

const AT_THE_HOST: &str = "start-nested range-tlbi unsized-tlbi many-shadows aarch32 \
                           forwarding serror tables-in-a-bar reserved-bits its-offsets \
                           stale-permissions bad-vtcr exact-tlbi around-resident around-logged \
                           around-slots aliases stale-blocks remote-enable";

const ONLY_ON_7_3: &str = "racing-tlbi capabilities around-descriptors around-resume \
                           around-racing-tlbi one-page pool-grows pool-at-its-limit linked-spi";

/// Each with a check that fails without it, and what that says.
pub const SWITCHES: [(&str, &str, &str); 6] = [
    ("more_mmus", "many-shadows", "was emptied"),
    ("exact_tlbi", "exact-tlbi", "an unused page takes 1 flushes"),
    (
        "fault_around",
        "around-resident",
        "0 pages were mapped ahead",
    ),
    ("shadow_around", "around-resume", "a second time"),
    ("shadow_rmap", "one-page", "pages and flushes"),
    ("shadow_pool", "pool-grows", "were recycled"),
];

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
    // The races take a userfaultfd.
    let checks = format!("{AT_THE_HOST} {ONLY_ON_7_3}");
    assert_fixed("--kernel 7.3-system --depth 0 --vcpus 2", &checks);
    assert_fixed("--depth 1 --el2", "nested-writes");
}

#[test]
fn on_6_18() {
    assert_fixed("--kernel 6.18 --depth 0 --vcpus 2", AT_THE_HOST);
    assert_fixed("--kernel 6.18 --depth 1 --el2", "nested-writes");
}

#[test]
fn a_block_is_invalidated_whole_for_a_host_that_lacks_the_fixes() {
    let here = tempfile::tempdir().unwrap();
    let stack = here.path().join("stack.toml");
    let text =
        "pages = 'small'\nmemory = 128\n[level.0]\nkernel = '7.3-stock'\n[level.1]\nel2 = true";
    std::fs::write(&stack, text).unwrap();
    assert_fixed(&format!("--stack {}", stack.display()), "removed-block");
}

#[test]
fn each_check_fails_without_its_switch_and_a_stale_shadow_is_noticed() {
    let mut script = "cd /sys/module/kvm_arm/parameters\n".to_owned();
    for (switch, check, _) in SWITCHES {
        let file = format!("nested_{switch}");
        script += &format!("echo 0 >{file}; client kvm {check} 2>&1 || true; echo auto >{file}\n");
    }
    script += "echo 1 >shadow_check_ms; client kvm missing-tlbi; dmesg | grep 'shadow entry'";
    let printed = run("--depth 0", &script);
    let expected = SWITCHES.iter().map(|it| it.2).chain(["for 0x80200000"]);
    assert_eq!(printed.lines().count(), SWITCHES.len() + 1, "{printed}");
    (printed.lines().zip(expected)).for_each(|(line, words)| assert_mentions(line, &[words]));
}
