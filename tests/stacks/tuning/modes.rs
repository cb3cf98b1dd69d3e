//! A guest hypervisor's own work, and its guests' exits, in each of KVM's modes.

use std::fs;

use serde_json::Value;

use crate::harness::{Invocation, arm64_build, assert_mentions, emulated, nestvm};
use crate::measure::rate;

const ALL: &str = "/traps_per_op";

/// The runs of `measure` on the Neoverse. `stack` is more of a stack file.
fn measure(options: &str, stack: &str) -> Vec<Value> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("boot_args = 'panic_on_warn=1'\n{stack}")).unwrap();
    let mut command = emulated(&format!("measure --json --cpu neoverse-n2 {options}"));
    let results = command.arg("--stack").arg(file.path()).json();
    results["runs"].as_array().unwrap().clone()
}

/// Each switch, with a counter of L0's and what it saves of that in an exit of an L2 without SVE.
const UNDER_HVHE: [(&str, &str, f64); 13] = [
    ("hyp_vbar", "/by_sysreg/VBAR_EL2", 2.0),
    ("hyp_vgic", "/by_class/HVC64", 2.0),
    ("hyp_timer", "/by_class/HVC64", 2.0),
    ("hyp_cntkctl", "/by_sysreg/CNTKCTL_EL12", 2.0),
    ("hyp_cntkctl-cntkctl_cache", "/by_sysreg/CNTKCTL_EL12", 4.0),
    ("hyp_park", ALL, 6.0),
    ("mdscr_cache", "/by_sysreg/MDSCR_EL1", 4.0),
    ("mdcr_cache", "/by_sysreg/MDCR_EL2", 3.0),
    ("cnthctl_cache", "/by_sysreg/CNTHCTL_EL2", 4.0),
    ("cpacr_share", "/by_sysreg/CPACR_EL1", 2.0),
    ("misr_skip", "/by_sysreg/ICH_MISR_EL2", 1.0),
    ("timer_irq_cache", "/by_class/DABT_LOW", 1.0),
    ("eager_fp", "/by_class/FP_ASIMD", 1.0),
];

#[test]
fn each_switch_lowers_its_counter_under_hvhe() {
    let variants = String::from_iter(UNDER_HVHE.map(|it| format!(",fp/tuned-{}", it.0)));
    let runs = measure(
        &format!("--kvm-mode hvhe --workload mmio --ops 200 --variant fp/tuned{variants}"),
        "[level.2]\nsve_vl = 'off'",
    );
    let (tuned, others) = runs.split_first().unwrap();
    assert!(rate(tuned, 0, ALL) < 6.0, "{tuned}");
    assert_eq!(others.len(), UNDER_HVHE.len());
    for ((switch, counter, expected), without) in UNDER_HVHE.iter().zip(others) {
        let saved = rate(without, 0, counter) - rate(tuned, 0, counter);
        assert!(saved > expected - 0.6, "{switch} saves {saved:.2}");
    }
}

#[test]
fn an_exit_under_vhe_costs_no_more_without_sve() {
    let runs = measure(
        "--workload mmio --ops 200 --variant tuned,tuned-sve_park",
        "[level.2]\nsve_vl = 'off'",
    );
    let writes = Vec::from_iter(runs.iter().map(|it| rate(it, 0, "/by_sysreg/CPACR_EL1")));
    assert!(writes[0] < 0.2 && writes[1] > 1.9, "{writes:?}");

    // L1 must still change the register once each way between L2 and L3.
    let runs = measure("--workload mmio --ops 200", "[level.3]\nsve_vl = 'off'");
    assert!(rate(&runs[0], 0, "/by_sysreg/CPACR_EL1") < 2.6, "{runs:?}");
}

fn invalidations(run: &Value) -> f64 {
    let by_name = run["levels"][0]["by_sysreg"].as_object().unwrap().iter();
    let counts = by_name.filter(|(name, _)| name.contains("TLBI"));
    counts.map(|(_, count)| count.as_f64().unwrap()).sum()
}

#[test]
fn a_hypervisors_own_forks_trap_little_under_vhe_and_hardly_ever_under_hvhe() {
    let fork = "--depth 1 --vcpus 1 --workload fork --ops 100";
    let runs = measure(
        &format!("{fork} --el2 vhe,hvhe --variant tuned-tlbi_pass,tuned"),
        "",
    );
    let [trapped, passed, _, hvhe] = &runs[..] else {
        panic!("{runs:?}");
    };
    assert!(invalidations(trapped) > 30.0, "{trapped}");
    assert!(invalidations(passed) < 10.0, "{passed}");
    assert!(rate(hvhe, 0, ALL) < 1.0, "{hvhe}");

    let uncopied = measure(
        &format!("{fork} --el2"),
        "[level.1]\nboot_args = 'kvm-arm.nested_cpacr_copy=0'",
    );
    let accesses = |run| rate(run, 0, "/by_sysreg/CPACR_EL1");
    assert!(accesses(&uncopied[0]) > accesses(passed) + 4.0, "{passed}");
}

/// The emulator hides a missed invalidation, but L0 warns if it enters a shadow while any may be.
#[test]
fn guests_start_and_stop_beside_untrapped_invalidations() {
    let script = "forks() { for i in $(seq $1); do /bin/true; done; }
        (while test ! -e /done; do forks 10; done) &
        for round in 1 2 3; do forks 60; client kvm remote-enable; done
        touch /done; wait";
    let results = emulated("measure --json --depth 1 --el2 --vcpus 2 --boot-args panic_on_warn=1")
        .copy(arm64_build("nestvm-test-client"), "/bin/client")
        .script(script)
        .json();
    let run = &results["runs"][0];
    // Each round has trapped them again, and they stopped well before its forks did.
    let trapped = invalidations(run);
    assert!((1500.0..9000.0).contains(&trapped), "{run}");
}

#[test]
fn an_hvhe_kernel_keeps_its_memory_when_l0_takes_a_little() {
    let runs = measure(
        "--depth 2 --kvm-mode hvhe --workload reclaim --ops 2 \
         --variant tuned-shadow_rmap,tuned-shadow_rmap-identity_shadow",
        "",
    );
    let dropped = |run| rate(run, 0, "/events/shadow_pages_dropped");
    assert!(2.0 * dropped(&runs[0]) < dropped(&runs[1]), "{runs:?}");
}

/// These checks count every timer and SGI of a guest on bare KVM.
fn no_interrupt_is_lost(options: &str) {
    emulated(&format!(
        "run --vcpus 2 --boot-args panic_on_warn=1 {options}"
    ))
    .copy(arm64_build("nestvm-test-client"), "/bin/client")
    .script(
        "for check in timers masking migration two-vms remote-enable; do client kvm $check; done",
    )
    .expect_status(0);
}

#[test]
fn no_interrupt_is_lost_under_hvhe() {
    no_interrupt_is_lost("--el2 hvhe --cpu neoverse-n2");
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn no_interrupt_is_lost_in_the_other_modes() {
    for options in ["hvhe", "e2h0", "pkvm", "pkvm --cpu neoverse-n2"] {
        no_interrupt_is_lost(&format!("--el2 {options}"));
    }
}

#[test]
fn a_middle_level_must_have_vhe() {
    let error = nestvm("run --depth 2 --el2 --kvm-mode pkvm -- true").error(125);
    assert_mentions(&error, &["L1 cannot hold L2", "under pkvm"]);
}
