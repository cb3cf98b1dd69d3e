//! `--host kvm`, with the emulated machine standing in for arm64 hardware.

use std::fs;

use nestvm_images::{Cache, Silent, guest_mkfs, packages_to_install};
use serde_json::{Deserializer, Value};

use crate::harness::{Invocation, arm64_build, assert_mentions, blank_disk, emulated, image};
use crate::measure::rate;

/// Runs `script` on an arm64 host that has nestvm and a kernel, and returns the JSON it prints.
pub fn on_arm64(options: &str, script: &str) -> Vec<Value> {
    let printed = emulated(&format!("run --memory 2G {options}"))
        .copy(arm64_build("nestvm"), "/bin/nestvm")
        .copy(image("kernel"), "Image")
        .script(&format!("export NESTVM_BUSYBOX=/bin/busybox\n{script}"))
        .text();
    values(&printed)
}

fn values(printed: &str) -> Vec<Value> {
    Deserializer::from_str(printed)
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
    assert_mentions(&doctor["notes"].to_string(), &["hugepages-64kB/enabled"]);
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

#[test]
#[ignore = "scripts/test --long runs it"]
fn check_host_reports_each_step_and_a_dead_machine_leaves_what_it_had() {
    let cache = Cache::open(Silent).unwrap();
    // The guest has no mirror, so it needs all that nestvm would fetch.
    let made = [guest_mkfs, packages_to_install].map(|make| make(&cache).unwrap());
    let deb = fs::read_dir(&made[1])
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .file_name();
    let downloads = fs::read_dir(cache.root().join("packages")).unwrap();
    let downloads = downloads.map(|entry| entry.unwrap().path().join("debs"));
    let downloads = Vec::from_iter(downloads.filter(|entry| entry.join(&deb).exists()));
    let here = tempfile::tempdir().unwrap();
    blank_disk(here.path().join("disk"), 8 << 20);
    let host = |script: &str| {
        let mut command = emulated("run --depth 0 --memory 2G --disk disk");
        for entry in downloads.iter().chain(&made) {
            let name = entry.strip_prefix(cache.root()).unwrap().display();
            command.copy(entry, &format!("/root/.cache/nestvm/{name}"));
        }
        command
            .current_dir(&here)
            .copy(arm64_build("nestvm"), "/bin/nestvm")
            .copy(image("kernel"), "Image")
            .script(&format!("export NESTVM_BUSYBOX=/bin/busybox\n{script}"));
        command
    };
    host(
        "mke2fs /dev/vda; mount -t ext4 /dev/vda /mnt; sync
         nestvm check host --rehearse --kernel Image --out /mnt/died.json 2>messages &
         until grep -q 'checking data under load' messages; do kill -0 $!; sleep 0.1; done
         poweroff -nf",
    )
    .expect_status(125);
    let printed = host(
        "mount -t ext4 /dev/vda /mnt; cat /mnt/died.json; cp /mnt/died.json before
         nestvm check host --out /mnt/died.json 2>refusal || status=$?
         cat refusal >&2; test $status = 125; grep -q died.json refusal; cmp before /mnt/died.json
         nestvm check host --rehearse --depth 1 --kernel Image >&2; cat nestvm-host.json
         echo >empty; nestvm check host --kernel empty --out failed.json >&2 || test $? = 1
         cat failed.json",
    )
    .text();
    let [died, passed, failed] = values(&printed).try_into().unwrap();
    let states = |report: &Value| {
        let steps = report["steps"].as_array().unwrap().iter();
        Vec::from_iter(steps.map(|step| step["state"].as_str().unwrap())).join(" ")
    };
    assert_eq!(
        states(&died),
        format!("passed running{}", " not_run".repeat(6))
    );
    assert_eq!(states(&failed), format!("failed{}", " not_run".repeat(7)));
    assert_mentions(
        &failed["steps"][0]["messages"].to_string(),
        &["the kernel empty"],
    );
    assert_eq!(states(&passed), ["passed"; 4].join(" "));
    assert_eq!(
        [&died, &passed, &failed].map(|report| report["passed"] == true),
        [false, true, false]
    );
    let result = &passed["steps"][3]["result"];
    assert_eq!(result["environment"]["clock"], "wall");
    assert_eq!(
        [0, 1].map(|run| &result["runs"][run]["variant"]),
        ["off", "fp"]
    );
}
