//! Every workload at L2, under our VMM and under QEMU. Each checks its own data, so what is left to
//! test is that it causes the traps that it is meant to.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::harness::{Invocation, assert_mentions, emulated, noise};
use crate::measure::rate;

fn by_workload(words: &str) -> BTreeMap<String, Value> {
    let results = emulated(&format!("measure --json {words}")).json();
    let runs = results["runs"].as_array().unwrap().iter();
    runs.map(|run| (run["workload"].as_str().unwrap().into(), run.clone()))
        .collect()
}

/// Each has a test that suits it better.
const MEASURED_APART: [&str; 20] = [
    "install",
    "ipi",
    "ipi-sleep",
    "fork",
    "pagefault",
    "boot",
    "restore",
    "restore-uffd",
    "snapshot-diff",
    "sandbox",
    "balloon",
    "reclaim",
    "dirty",
    "fs-read",
    "fs-stat",
    "redis",
    "nginx",
    "postgres",
    "build",
    "debootstrap",
];

/// Every other workload of the table, a new one too.
static AT_L2: LazyLock<BTreeMap<String, Value>> = LazyLock::new(|| {
    let names = nestvm::WORKLOADS.iter().map(|workload| workload.name);
    let names = Vec::from_iter(names.filter(|name| !MEASURED_APART.contains(name)));
    let runs = by_workload(&format!(
        "--depth 2 --ops 100 --repeat 1 --fp sve --workload {}",
        names.join(",")
    ));
    assert_eq!(runs.len(), names.len());
    runs
});

/// Accesses to devices, as the last hypervisor sees them.
fn doorbells(run: &Value) -> f64 {
    let last = run["levels"].as_array().unwrap().len() - 1;
    rate(run, last, "/by_class/DABT_LOW")
}

#[track_caller]
fn assert_doorbells(run: &Value, low: f64, high: f64) {
    assert!((low..=high).contains(&doorbells(run)), "{run}");
}

#[test]
fn device_workloads_ring_their_doorbells() {
    let runs = &*AT_L2;
    assert_doorbells(&runs["blk-write"], 1.9, 2.1);
    assert_doorbells(&runs["blk-seq"], 0.9, 1.1);
    assert_eq!(runs["blk-seq"]["bytes_per_op"], 512 << 10);
    assert_doorbells(&runs["net-rr"], 0.9, 1.1);
    // With vhost, that doorbell never reaches the VMM.
    assert!(rate(&runs["net-rr"], 1, "/events/mmio_exit_user") < 0.1);
    assert!(rate(&runs["vsock"], 1, "/events/mmio_exit_user") < 0.1);
    for name in ["net-stream", "vsock", "vsock-stream"] {
        assert_doorbells(&runs[name], 0.05, 3.0);
    }
}

#[test]
fn workloads_without_devices_trap_only_as_they_must() {
    let runs = &*AT_L2;
    for name in ["syscall", "ctxsw", "messaging"] {
        assert!(
            rate(&runs[name], 1, "/traps_per_op") < 0.2,
            "{}",
            runs[name]
        );
    }
    let timer = &runs["timer"];
    assert!(rate(timer, 0, "/by_class/WFx") > 0.9, "{timer}");
}

#[test]
fn operations_that_end_one_by_one_have_a_latency() {
    for (name, run) in &*AT_L2 {
        let latency = ["p50", "p99", "max"].map(|key| run["latency_ns"][key].as_f64());
        assert!(
            latency.is_sorted() && (latency[0] > Some(0.0)) == (name != "messaging"),
            "{run}"
        );
    }
    // No sleep of 1 ms ends early.
    assert!(AT_L2["timer"]["latency_ns"]["p50"].as_f64() >= Some(1e6));
}

#[test]
fn a_shared_file_is_one_doorbell_away_and_direct_io_skips_the_middle_level() {
    let runs =
        by_workload("--depth 2 --reach host --io direct --ops 500 --workload fs-read,fs-stat");
    for run in runs.values() {
        assert!((1.0..3.0).contains(&rate(run, 0, "/traps_per_op")), "{run}");
        assert_doorbells(run, 0.0, 0.05);
    }
}

#[test]
fn ipi_gets_a_second_processor_to_interrupt() {
    let runs =
        by_workload("--depth 2 --ops 20 --fp none --variant fp --workload ipi,ipi-sleep,fork");
    let ipi = &runs["ipi"];
    assert_eq!(ipi["vcpus"], 2);
    assert!(rate(ipi, 1, "/by_sysreg/ICC_SGI1R_EL1") > 1.0, "{ipi}");
    let slept = &runs["ipi-sleep"];
    assert!(rate(slept, 1, "/events/halt_wakeup") > 0.9, "{slept}");
    assert!(rate(ipi, 1, "/events/halt_wakeup") < 0.5, "{ipi}");
    assert_eq!(runs["fork"]["vcpus"], 2);
}

#[test]
fn new_memory_faults_once_per_huge_page() {
    let runs = by_workload("--depth 2 --workload pagefault --ops 16384");
    assert_doorbells(&runs["pagefault"], 0.5 / 512.0, 1.5 / 512.0);
}

#[test]
fn packages_are_installed_and_a_guest_is_booted() {
    let runs = by_workload("--depth 2 --workload install,boot --ops 2");
    assert_doorbells(&runs["install"], 10.0, 500.0);
    assert_mentions(
        &runs["install"]["packages"].to_string(),
        &["dash_", "_arm64.deb"],
    );
    let boot = &runs["boot"];
    assert_doorbells(boot, 100.0, 2000.0);
    assert!(
        rate(boot, 0, "/traps_per_op") > 2.0 * doorbells(boot),
        "{boot}"
    );
}

#[test]
fn a_guest_is_restored_and_saved_as_a_diff() {
    let runs = by_workload("--depth 1 --workload restore,restore-uffd,snapshot-diff --ops 2");
    for restored in [&runs["restore"], &runs["restore-uffd"]] {
        // It finds its code again, a few pages at a time.
        assert!(rate(restored, 0, "/by_class/IABT_LOW") > 20.0, "{restored}");
    }
    assert_eq!(rate(&runs["snapshot-diff"], 0, "/traps_per_op"), 0.0);
    let refusal = emulated("measure --workload restore --vmm qemu").error(125);
    assert_mentions(&refusal, &["Firecracker's API"]);
}

#[test]
fn qemu_is_counted_as_fully_as_our_own_vmm() {
    let runs = by_workload(
        "--depth 2 --vmm qemu --ops 50 --repeat 1 --workload mmio,blk-read,net-rr,vsock",
    );
    for run in runs.values() {
        assert_eq!(
            (&run["vmm"], &run["levels"][1]["complete"]),
            (&"qemu".into(), &true.into())
        );
        assert_doorbells(run, 0.9, 2.1);
    }
    assert_mentions(
        &runs["mmio"].to_string(),
        &["QEMU emulator version", "vhost=on"],
    );
}

#[test]
fn a_batch_shares_its_doorbell_and_each_vector_length_gets_a_stack() {
    let results = emulated("measure --json --depth 1 --workload blk-read,blk-write --ops 160")
        .args([
            "--queue-depth=8",
            "--block-size=16k",
            "--sve-vl=128,512",
            "--fp=none",
        ])
        .json();
    let runs = results["runs"].as_array().unwrap();
    let lengths = Value::from_iter(runs.iter().map(|run| run["sve_vl"].clone()));
    assert_eq!(lengths, serde_json::json!([128, 512, 128, 512]));
    assert_doorbells(&runs[0], 0.12, 0.13);
    assert_doorbells(&runs[2], 0.24, 0.26);
    assert_eq!(runs[0]["block_size"], 16 << 10);
}

/// Measures a script that reads 500 blocks, and then runs `ending` with `data` at hand.
fn users_command(here: &Path, data: &[u8], ending: &str) -> Command {
    let script =
        "seq 300; dd if=/dev/vda of=/dev/null bs=4k count=$NESTVM_OPS iflag=direct; eval $1";
    fs::write(here.join("my job.sh"), script).unwrap();
    fs::write(here.join("data"), data).unwrap();
    let mut command = emulated("measure --json --depth 1 --ops 500");
    command.copy(here.join("my job.sh"), "job");
    command.copy(here.join("data"), "data");
    command.args(["--", "sh", "job", ending]);
    command
}

#[test]
fn a_users_command_is_divided_by_its_operations() {
    let here = tempfile::tempdir().unwrap();
    let output = users_command(here.path(), b"", "true").expect_status(0);
    assert_mentions(
        &String::from_utf8_lossy(&output.stderr),
        &["500+0 records out"],
    );
    let run = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["runs"][0];
    assert_eq!(run["command"], "sh job true");
    assert_doorbells(run, 0.99, 1.05);
}

#[test]
fn a_failing_command_is_quoted_and_a_copy_too_large_for_the_initrd_is_streamed() {
    let here = tempfile::tempdir().unwrap();
    let data = noise(17 << 20);
    let digest = format!("{:x}", Sha256::digest(&data));
    assert_mentions(
        &users_command(here.path(), &data, "sha256sum data; exit 3").error(125),
        &["exit status: 3", "are left out", "500+0 records", &digest],
    );
}

#[test]
fn a_short_soak_finds_the_data_intact_and_sizes_the_vmm() {
    let report = emulated("check soak --depth 1 --minutes 0").text();
    assert_mentions(&report, &["3 rounds of mixed I/O at L1"]);
    let size = report
        .split("L0's VMM had ")
        .nth(1)
        .unwrap()
        .split(' ')
        .next();
    assert_ne!(size.unwrap().parse::<u64>().unwrap(), 0);
}
