//! Snapshots of guests that keep checking their registers, their disk and their clock.

use serde_json::{Deserializer, Value};

use crate::harness::{Invocation, arm64_build, assert_mentions, emulated, image};

/// KVM's IDs for CNTVCT_EL0 and CNTPCT_EL0.
const COUNTERS: [u64; 2] = [0x6030_0000_0013_df1a, 0x6030_0000_0013_df01];
/// KVM's IDs for CNTP_CTL_EL0, CNTV_CTL_EL0, CNTHP_CTL_EL2 and CNTHV_CTL_EL2.
const TIMER_CONTROLS: [u64; 4] = [
    0x6030_0000_0013_df11,
    0x6030_0000_0013_df19,
    0x6030_0000_0013_e711,
    0x6030_0000_0013_e719,
];
/// ISTATUS is read-only. KVM drops it on a write, and derives it again once the vCPU runs.
const TIMER_HAS_FIRED: u64 = 1 << 2;
const ICH_HCR_EL2: u64 = 0xe658;

fn at_l0(cpus: u8, script: &str) -> String {
    let scripts = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/stacks/snapshot");
    emulated(&format!("run --depth 0 --memory 2G --vcpus {cpus}"))
        .copy(arm64_build("nestvm-test-client"), "/bin/client")
        .copy(image("kernel"), "Image")
        .copy(image("initramfs"), "initramfs")
        .copy(format!("{scripts}/guest.sh"), "guest.sh")
        .copy(format!("{scripts}/lender.sh"), "lender.sh")
        .script(&[include_str!("snapshot/host.sh"), script].concat())
        .text()
}

#[test]
fn a_hypervisor_caught_running_its_guest_goes_on_in_a_new_process() {
    let printed = at_l0(1, include_str!("snapshot/nested.sh"));
    let states = Deserializer::from_str(&printed).into_iter::<Value>();
    let machines = states.map(|state| state.unwrap()["machine"].take());
    let [saved, restored] = machines.collect::<Vec<_>>().try_into().unwrap();

    let interface = saved["gic"]["cpu_interfaces"].as_array().unwrap();
    let control = interface.iter().find(|each| each[0] == ICH_HCR_EL2);
    let is_enabled = control.unwrap()[1].as_u64().unwrap() & 1 == 1;
    assert!(is_enabled, "L1 was not giving L2 interrupts");
    assert_eq!(saved["gic"], restored["gic"]);
    assert_eq!(saved["devices"], restored["devices"]);

    let [saved, restored] =
        [&saved, &restored].map(|each| each["vcpus"][0]["registers"].as_array().unwrap());
    assert_eq!(saved.len(), restored.len());
    for (before, after) in saved.iter().zip(restored) {
        if TIMER_CONTROLS.iter().any(|id| before[0] == *id) {
            let settings = |register: &Value| register[1][0].as_u64().unwrap() & !TIMER_HAS_FIRED;
            assert_eq!((&before[0], settings(before)), (&after[0], settings(after)));
        } else if !COUNTERS.iter().any(|id| before[0] == *id) {
            assert_eq!(before, after);
        }
    }
}

#[test]
fn a_guest_with_two_vcpus_on_mmio_survives_clones_and_snapshots_of_snapshots() {
    assert_mentions(
        &at_l0(2, include_str!("snapshot/plain.sh")),
        &[
            "the VM is not paused",
            "cannot resume before PATCH /drives/d names a copy",
            "the listener survived",
            "No space left on device",
            "v2.0.0\nv2.0.0\n",
        ],
    );
}

#[test]
fn lent_drives_keep_their_limits_across_a_snapshot_and_stop_when_their_lender_dies() {
    at_l0(1, include_str!("snapshot/lent.sh"));
}

/// Only hardware keeps the TLB entry through which a nested guest would write unlogged.
#[test]
fn a_diff_empties_the_shadow_stage_2_tables_and_its_files_are_private() {
    let printed = at_l0(1, include_str!("snapshot/log.sh"));
    assert_eq!(printed, "0\n1\n1\n600\n600\n600\n");
}

#[test]
fn a_nested_guest_resumes_in_its_own_memory_on_a_kernel_without_the_series() {
    let script = include_str!("snapshot/undisturbed.sh");
    emulated("run --depth 0 --kernel 7.3-stock")
        .copy(arm64_build("nestvm-test-client"), "/bin/client")
        .script(&[include_str!("snapshot/host.sh"), script].concat())
        .text();
}

/// It was taken where KVM still offered LPA2 to a guest with EL2.
#[test]
fn the_stored_sample_of_format_2_runs() {
    let samples = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../tests/samples/snapshots-format-2"
    );
    let script =
        "truncate -s 1M disk; for part in state memory; do gunzip <full.$part.gz >$part; done
        start_vmm; load . '\"resume_vm\": true,'; client api api GET /; kill_vmm";
    let printed = emulated("run --depth 0 --kernel 7.3-system")
        .copy(arm64_build("nestvm-test-client"), "/bin/client")
        .copy(format!("{samples}/full.state.gz"), ".")
        .copy(format!("{samples}/full.memory.gz"), ".")
        .script(&[include_str!("snapshot/host.sh"), script].concat())
        .text();
    assert_mentions(&printed, &["Running"]);
}
