//! The series under lockdep, the checks for sleeping in atomic context, and KASAN.

use std::fs;
use std::path::PathBuf;

use crate::harness::{Invocation, arm64_build, assert_mentions, emulated, image, nestvm};

/// A run without a warning proves nothing unless the kernel has the checks.
fn debug_kernel() -> PathBuf {
    let images = nestvm("images build --kconfig debug --json").json();
    let kernel = PathBuf::from(images["kernel"].as_str().unwrap());
    let config = fs::read_to_string(kernel.with_file_name("config")).unwrap();
    for option in ["PROVE_LOCKING", "DEBUG_ATOMIC_SLEEP", "KASAN_GENERIC"] {
        assert!(config.contains(&format!("\nCONFIG_{option}=y")), "{option}");
    }
    kernel
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn no_level_warns_in_a_soak_with_direct_io_and_two_vcpus() {
    debug_kernel();
    let output = emulated("check soak --kconfig debug --io direct --vcpus 2 --minutes 0 --ops 100")
        .expect_status(0);
    let [report, messages] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(!messages.contains("I/O is relayed"), "{messages}");
    assert_mentions(
        &report,
        &[
            "no kernel warning",
            "Lockdep was on to the end at L0, L1, L2.",
        ],
    );
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn no_shadow_entry_is_wrong_among_clones_balloons_and_compaction() {
    debug_kernel();
    // The clones are no hypervisors, and would need several times the memory with KASAN.
    let stack = tempfile::NamedTempFile::new().unwrap();
    let clones = format!(
        "[level.2]\nmemory = 64\nkernel = '{}'",
        image("kernel").display()
    );
    fs::write(&stack, clones).unwrap();
    // Under KASAN, a check takes longer than its usual interval.
    let report = emulated("check soak --work memory --kconfig debug --minutes 0")
        .args(["--boot-args", "kvm-arm.shadow_check_ms=5000", "--stack"])
        .arg(stack.path())
        .text();
    let expected = [
        "Lockdep was on to the end at L0, L1.",
        "entries of its shadow page tables",
    ];
    assert_mentions(&report, &expected);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn no_level_warns_when_a_guest_hypervisor_is_saved_and_restored() {
    let scripts = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/stacks/snapshot");
    let script = [
        include_str!("../snapshot/host.sh"),
        include_str!("debug_kernel.sh"),
    ];
    let printed = emulated("run --depth 0 --kconfig debug --memory 3G --vcpus 2")
        .copy(arm64_build("nestvm-test-client"), "/bin/client")
        .copy(debug_kernel(), "debug")
        .copy(image("kernel"), "ordinary")
        .copy(image("initramfs"), "initramfs")
        .copy(format!("{scripts}/guest.sh"), "guest.sh")
        .copy(format!("{scripts}/lender.sh"), "lender.sh")
        .script(&script.concat())
        .text();
    let well = |(level, taint, locks)| {
        format!("L{level} has 0 warnings, taint {taint}, debug_locks {locks}")
    };
    // VFIO without an IOMMU sets TAINT_USER in the lender.
    let levels = [(2, 0, "none"), (1, 64, "1"), (0, 0, "1")];
    assert_eq!(Vec::from_iter(printed.lines()), levels.map(well));
}
