//! The variant `tuned`, by its trap counts, and the kernel series' defaults.

mod debug_kernel;
mod modes;
mod permits;
mod sleeps;
mod switches;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Invocation, emulated};
use crate::measure::rate;

fn traps(run: &Value) -> f64 {
    rate(run, 0, "/traps_per_op")
}

fn tuned_removes_most_traps(kernel: &str) {
    let variants = "fp,tuned,fp/tuned,tuned/fp,fp+amu_cache";
    let results = emulated(&format!(
        "measure --json --kernel {kernel} --depth 2 --workload mmio --ops 100 --variant {variants}"
    ))
    .json();
    let [fp, tuned, guest_only, host_only, one] = &results["runs"].as_array().unwrap()[..] else {
        panic!("{results}");
    };
    assert!(traps(tuned) < traps(fp) / 3.5, "{results}");
    assert!(rate(tuned, 0, "/by_sysreg/CPACR_EL1") < 0.5, "{results}");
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

const WAIT: [u32; 2] = [
    0xd503_207f, // wfi
    0x17ff_ffff, // b .-4
];
const FIRE_TIMER: [u32; 6] = [
    0xd51b_e31f, // msr cntv_tval_el0, xzr
    0xd280_0020, // mov x0, #1
    0xd51b_e320, // msr cntv_ctl_el0, x0
    0xd282_0000, // mov x0, #4096
    0xd100_0400, // sub x0, x0, #1
    0xb5ff_ffe0, // cbnz x0, .-4
];
const ARM_TIMER_AND_POWER_OFF: [u32; 8] = [
    0xd53b_e000, // mrs x0, cntfrq_el0
    0xd344_fc00, // lsr x0, x0, #4
    0xd51b_e300, // msr cntv_tval_el0, x0
    0xd280_0020, // mov x0, #1
    0xd51b_e320, // msr cntv_ctl_el0, x0
    0xd280_0100, // mov x0, #8
    0xf2b0_8000, // movk x0, #0x8400, lsl #16
    0xd400_0002, // hvc #0
];

/// Defines `switches NAME`, which prints the switches that the VM in NAME.json starts with on.
const SWITCHES: &str = r#"
    switches() {
        nestvm-vmm --no-api --config-file $1.json >/dev/null &
        vm=/sys/kernel/debug/kvm/*-*
        until grep -qs '[1-9]' $vm/exits; do kill -0 $!; sleep 0.01; done
        test -f $vm/vcpu0_stats
        (cd $vm/nested_opts; echo $(grep -l Y *))
        kill $!; wait
    }
"#;

/// Gives the deepest level guests of a few instructions, and a NAME.json for each.
fn copy_guests(command: &mut Command) -> TempDir {
    let fired = [&FIRE_TIMER[..], &ARM_TIMER_AND_POWER_OFF].concat();
    let dir = tempfile::tempdir().unwrap();
    for (name, code, el2) in [
        ("plain", &WAIT[..], false),
        ("hypervisor", &WAIT, true),
        ("armed", &ARM_TIMER_AND_POWER_OFF, false),
        ("fired", &fired, false),
    ] {
        let mut header = [0; 16];
        header[0] = 0x1400_0010; // b .+64
        header[4] = 4096;
        header[14] = u32::from_le_bytes(*b"ARM\x64");
        let words = header.iter().chain(code);
        let image: Vec<_> = words.flat_map(|word| word.to_le_bytes()).collect();
        let config = json!({
            "boot-source": {"kernel_image_path": name},
            "drives": [],
            "machine-config": {"vcpu_count": 1, "mem_size_mib": 16},
            "nested": {"el2": el2},
        });
        for (name, content) in [
            (name.into(), image),
            (format!("{name}.json"), config.to_string().into()),
        ] {
            fs::write(dir.path().join(&name), content).unwrap();
            command.copy(dir.path().join(&name), &name);
        }
    }
    dir
}

fn a_plain_host_switches_only_what_its_owner_asks(kernel: &str) {
    let mut command = emulated(&format!("run --depth 0 --kernel {kernel}"));
    let _guests = copy_guests(&mut command);
    let script = format!(
        "{SWITCHES}
         cd /sys/module/kvm_arm/parameters; all=$(ls | sed -n s/^nested_//p); cd - >/dev/null
         set_default() {{ echo $2 >/sys/module/kvm_arm/parameters/nested_$1; }}
         echo $all
         switches plain; switches hypervisor
         set_default eager_fp 1; set_default timer_park 0
         switches plain; switches hypervisor
         set_default eager_fp auto
         switches plain"
    );
    let printed = command.script(&script).text();
    let [all, rest @ ..] = &printed.lines().collect::<Vec<_>>()[..] else {
        panic!("{printed}");
    };
    let all = &all.replace(" wfi_pass", "")[..];
    let all_but_one = all.replace(" timer_park", "");
    let (upstream, one_more) = ("fp_elision", "eager_fp fp_elision");
    assert_eq!(rest, [upstream, all, one_more, &all_but_one, upstream]);
}

#[test]
fn a_plain_host_switches_only_what_its_owner_asks_on_7_3() {
    a_plain_host_switches_only_what_its_owner_asks("7.3");
}

#[test]
fn a_plain_host_switches_only_what_its_owner_asks_on_6_18() {
    a_plain_host_switches_only_what_its_owner_asks("6.18");
}

#[test]
fn the_variant_also_holds_for_the_users_own_guests() {
    let options = "--el2 --boot-args kvm-arm.nested_amu_cache=1 --variant";
    let mut run = emulated(&format!("run {options} off/fp+eager_fp"));
    let _guests = copy_guests(&mut run);
    let printed = run.script(&format!("{SWITCHES} switches plain")).text();
    assert_eq!(printed, "amu_cache eager_fp fp_elision\n");

    let mut measure = emulated(&format!("measure --depth 1 --ops 1 {options} off"));
    let _guests = copy_guests(&mut measure);
    let script = format!(r#"{SWITCHES} test "$(switches plain)" = amu_cache"#);
    measure.script(&script).expect_status(0);
}

/// If L2 left a timer expired, L1 would wake for it again and again, and trap to L0 each time.
fn a_level_sleeps_whatever_its_guest_left_armed(kernel: &str) {
    let mut command = emulated(&format!(
        "measure --json --kernel {kernel} --depth 2 --el2 --ops 1"
    ));
    let _guests = copy_guests(&mut command);
    let script = format!(
        "{SWITCHES}
         switches plain | grep -w timer_park | grep -w wfi_pass
         for guest in armed fired; do nestvm-vmm --no-api --config-file $guest.json; sleep 0.3; done"
    );
    let results = command.script(&script).json();
    assert!(traps(&results["runs"][0]) < 40_000.0, "{results}");
}

#[test]
fn a_level_sleeps_whatever_its_guest_left_armed_on_7_3() {
    a_level_sleeps_whatever_its_guest_left_armed("7.3");
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_level_sleeps_whatever_its_guest_left_armed_on_6_18() {
    a_level_sleeps_whatever_its_guest_left_armed("6.18");
}

/// The patch gives guests a zero in `ID_AA64MMFR4_EL1`, as a real Neoverse does.
#[test]
fn depth_3_is_cheap_on_a_neoverse_that_hides_nv2() {
    let patch = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/patches/examples/hide-mmfr4.patch"
    );
    let images = crate::harness::nestvm("images build --json --patch")
        .arg(patch)
        .json();
    let variants = [
        "tuned",
        "tuned-timer_sync",
        "tuned-cpacr_share",
        "tuned-cpacr_share-cpacr_skip",
        "tuned/tuned/fp",
        "tuned-debug_lazy/tuned-debug_lazy/fp",
    ];
    let results = emulated("measure --json --cpu neoverse-n2 --depth 3 --workload mmio --ops 60")
        .args(["--variant", &variants.join(",")])
        .args(["--kernel", images["kernel"].as_str().unwrap()])
        .json();
    let [
        tuned,
        unsynced,
        unshared,
        unskipped,
        upstream_l2,
        eager_debug,
    ] = &results["runs"].as_array().unwrap()[..]
    else {
        panic!("{results}");
    };
    assert!(traps(tuned) < 22.0, "{results}");
    // Only the data abort and the ERET into L3 take L1 out of its world switch.
    assert!(rate(tuned, 1, "/events/exits") < 3.0, "{results}");
    // L2 accesses MDSCR_EL1, which must not make L1 switch the breakpoints.
    assert!(
        rate(upstream_l2, 1, "/by_sysreg/MDSCR_EL1") > 2.0,
        "{results}"
    );
    let breakpoints = |run| rate(run, 0, "/by_sysreg/DBGBVR0_EL1");
    assert!(breakpoints(upstream_l2) < 1.0, "{results}");
    assert!(breakpoints(eager_debug) > 20.0, "{results}");

    let writes = |run| rate(run, 0, "/by_sysreg/CPACR_EL1");
    assert!(writes(unskipped) > writes(unshared) + 1.0, "{results}");
    // `timer_sync` saves no trap. The median is an exact count of instructions, without ticks.
    let instructions = |run: &Value| run["latency_ns"]["p50"].as_f64().unwrap();
    assert!(
        instructions(unsynced) > instructions(tuned) + 2000.0,
        "{results}"
    );
}
