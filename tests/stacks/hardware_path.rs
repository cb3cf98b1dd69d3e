//! `--host kvm`, with the emulated machine standing in for arm64 hardware.

use serde_json::{Deserializer, Value};

use crate::harness::{Invocation, arm64_build, assert_mentions, emulated, image};
use crate::measure::rate;

/// Runs `script` on an arm64 host that has nestvm and a kernel, and returns the JSON it prints.
fn on_arm64(options: &str, script: &str) -> Vec<Value> {
    let printed = emulated(&format!("run --memory 2G {options}"))
        .copy(arm64_build("nestvm"), "/bin/nestvm")
        .copy(image("kernel"), "Image")
        .script(&format!("export NESTVM_BUSYBOX=/bin/busybox\n{script}"))
        .text();
    Deserializer::from_str(&printed)
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

#[test]
fn the_arm64_build_runs_stacks_on_its_own_kvm_and_leaves_no_trace() {
    let [doctor, served, status, results] = on_arm64(
        "--depth 0",
        "nestvm doctor --json
         mkfifo ready
         (read line <ready; until nc 127.0.0.1 8080; do sleep 1; done) </dev/null &
         nestvm run --host kvm --kernel Image --publish 8080:80 \\
             -- sh -c 'echo up; nc -l -p 80 -e echo 42; exit 7' </dev/null >ready || status=$?
         wait; echo $status
         nestvm measure --kernel Image --depth 2 --workload mmio --variant fp,off --ops 100 \\
             --repeat 1 --json
         test $(cat /sys/module/kvm_arm/parameters/nested_fp_elision) = Y
         left=$(ls /tmp; pidof nestvm-vmm || true); echo \"$left\" >&2; test -z \"$left\"",
    )
    .try_into()
    .unwrap();
    assert_eq!(
        (&doctor["host"], &doctor["max_depth"]),
        (&"kvm".into(), &3.into())
    );
    assert_eq!((served, status), (42.into(), 7.into()));
    assert_eq!(results["environment"]["host"], "kvm");
    assert_eq!(results["environment"]["clock"], "wall");
    let skipped = |run: usize| rate(&results["runs"][run], 0, "/events/fp_save_skipped");
    assert!(skipped(0) >= 1.0 && skipped(1) == 0.0, "{results}");
}

#[test]
fn a_host_without_kvm_or_qemu_is_told_both_cures() {
    let [doctor] = on_arm64(
        "--depth 0 --boot-args kvm-arm.mode=none",
        "nestvm doctor --json || true",
    )
    .try_into()
    .unwrap();
    assert_eq!(doctor["hosts"][0]["max_depth"], 0);
    assert_mentions(
        &doctor.to_string(),
        &["/dev/kvm does not exist", "install QEMU"],
    );
}
