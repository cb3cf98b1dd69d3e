//! A level delivers SGIs and timers for the one below it. `tests/client/src/kvm/` has the checks.

use std::collections::BTreeMap;
use std::fs;

use crate::harness::{Invocation, arm64_build, emulated};

/// These hold on any KVM. Each prints what its guest did, and what that cost the guest's owner.
const DELIVERY: &str = "ping-pong timers bursts masking migration two-vms other-threads";
/// In these the client is the owner, and the kernel that it runs on must honour permits.
const HAND_MADE: &str = "permit-honoured permit-exceeded permit-targets permit-timer \
    permit-paused permit-crowded permit-random";

const EVERY_LEVEL: &str = "boot_args = 'panic_on_warn=1 loglevel=5'\n";
const FORCED: &str = "boot_args = 'panic_on_warn=1 loglevel=5 kvm-arm.permit_force_exits=1'";
const STOCK: &str = "kernel = '7.3-stock'";

/// What each check has printed, by its name.
#[derive(Debug)]
struct Reports(BTreeMap<String, String>);

impl Reports {
    #[track_caller]
    fn count(&self, check: &str, name: &str) -> u32 {
        let value = |word: &str| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok();
        let found = self.0[check].split(' ').find_map(value);
        found.unwrap_or_else(|| panic!("{check} gives no {name}: {self:#?}"))
    }

    /// Most of the SGIs and timers have bypassed the owner.
    #[track_caller]
    fn assert_granted(&self) {
        for (check, operations, traps, most_percent) in [
            ("ping-pong", "sgis", "ICC_SGI1R_EL1", 25),
            ("timers", "timers", "IRQ", 25),
            ("bursts", "sgis", "ICC_SGI1R_EL1", 95),
            ("masking", "sgis", "ICC_SGI1R_EL1", 50),
            ("migration", "sgis", "ICC_SGI1R_EL1", 90),
            ("two-vms", "sgis", "ICC_SGI1R_EL1", 50),
        ] {
            let is_few =
                100 * self.count(check, traps) < most_percent * self.count(check, operations);
            assert!(is_few, "{check} traps too often: {self:#?}");
        }
        assert!(
            self.count("other-threads", "wfi_pass_entries") > 10,
            "{self:#?}"
        );
        assert!(self.count("migration", "permit_adopted") > 0, "{self:#?}");
    }

    /// The owner has had to finish many interrupts that it did not start.
    #[track_caller]
    fn assert_adopted(&self) {
        for (check, operations) in [
            ("ping-pong", "sgis"),
            ("timers", "timers"),
            ("masking", "sgis"),
            ("two-vms", "sgis"),
        ] {
            let is_many = 4 * self.count(check, "permit_adopted") > self.count(check, operations);
            assert!(is_many, "{check} adopts too little: {self:#?}");
        }
    }
}

/// `levels` has the settings of each level from L0 down, and the checks run in the last.
fn run(options: &str, levels: &[&str], checks: &[&str]) -> Reports {
    let here = tempfile::tempdir().unwrap();
    let stack = here.path().join("stack.toml");
    let tables = levels.iter().enumerate();
    let tables = tables.map(|(level, settings)| format!("[level.{level}]\n{settings}\n"));
    fs::write(&stack, EVERY_LEVEL.to_owned() + &String::from_iter(tables)).unwrap();
    let script = format!(
        "for check in {}; do
             report=$(timeout 60 client kvm $check 2>&1) || status=1
             echo \"$check $report\"
         done
         exit ${{status:-0}}",
        checks.join(" ")
    );
    let printed = emulated(&format!("run --el2 --vcpus 2 {options}"))
        .arg("--stack")
        .arg(stack)
        .copy(arm64_build("nestvm-test-client"), "/bin/client")
        .script(&script)
        .text();
    let split = |line: &str| line.split_once(' ').map(|(a, b)| (a.into(), b.into()));
    Reports(printed.lines().filter_map(split).collect())
}

#[test]
fn l0_delivers_to_l2_and_l1_honours_permits_too() {
    run("", &["", ""], &[DELIVERY, HAND_MADE]).assert_granted();
}

#[test]
fn l1_adopts_what_is_unfinished() {
    run("", &[FORCED, ""], &[DELIVERY, HAND_MADE]).assert_adopted();
}

#[test]
fn l0_delivers_to_l3() {
    run("", &["", "", ""], &[DELIVERY]).assert_granted();
}

#[test]
fn l1_and_l2_adopt_what_is_unfinished() {
    run("", &[FORCED, FORCED, ""], &[DELIVERY]).assert_adopted();
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn permits_stop_at_a_stock_level() {
    // A stock L1 takes seconds to recycle a shadow stage 2, as it must for L2's fourth VM.
    let three_vms = "ping-pong timers masking";
    for (levels, checks) in [(&[STOCK, ""][..], DELIVERY), (&["", STOCK, ""], three_vms)] {
        let reports = run("", levels, &[checks]);
        let count = |name| reports.count("ping-pong", name);
        assert_eq!(count("ICC_SGI1R_EL1"), count("sgis"), "{levels:?}");
    }
    // L1 still grants what L0 will not.
    run("", &[STOCK, "", ""], &[DELIVERY]).assert_granted();
    run("", &["", STOCK], &[DELIVERY]);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn no_level_warns_on_the_debug_kernel() {
    let debug = "--kconfig debug";
    run(debug, &[""], &[HAND_MADE, "linked-spi"]);
    run(debug, &[FORCED, ""], &[DELIVERY, HAND_MADE]).assert_adopted();
    run(debug, &["", "", ""], &["ping-pong timers bursts masking"]);
}
