//! What fleets need of the VMM. The emulated machine has no network device, so a request for
//! metadata that the VMM failed to answer could reach nothing but the test's own decoy.

use crate::harness::{Invocation, arm64_build, assert_mentions, emulated, image, nestvm};

const SYSTEM: &str = "--kernel 7.3-system";

fn at_l0(vcpus: u8, script: &str) -> String {
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/stacks");
    let images = nestvm(&format!("images path --json {SYSTEM}")).json();
    let helpers = [
        include_str!("snapshot/host.sh"),
        include_str!("fleet/host.sh"),
    ];
    emulated(&format!(
        "run --depth 0 --vcpus {vcpus} --memory 4G {SYSTEM}"
    ))
    .copy(arm64_build("nestvm-test-client"), "/bin/client")
    .copy(images["kernel"].as_str().unwrap(), "Image")
    .copy(image("kernel"), "small-Image")
    .copy(image("initramfs"), "initramfs")
    .copy(format!("{tests}/snapshot/guest.sh"), "guest.sh")
    .copy(format!("{tests}/fleet/shell.sh"), "shell.sh")
    .script(&(helpers.concat() + script))
    .text()
}

#[test]
fn metadata_is_served_with_and_without_vhost_and_each_clone_has_its_own() {
    assert_mentions(
        &at_l0(1, include_str!("fleet/metadata.sh")),
        &["The guest's checks have passed", "Guest-boot-time = "],
    );
}

#[test]
fn a_cloud_guest_has_its_processors_caches_balloon_and_async_drive() {
    assert_mentions(
        &at_l0(2, include_str!("fleet/machine.sh")),
        &["fc_vcpu 0\nfc_vcpu 1\n", "lacks capability 9999"],
    );
}

#[test]
fn a_hypervisor_is_saved_as_a_base_and_two_diffs_and_goes_on_through_a_fault_handler() {
    assert_mentions(
        &at_l0(1, &format!("depth=2\n{}", include_str!("fleet/diffs.sh"))),
        &[
            "merge the base",
            "the page-fault handler at pager has ended",
        ],
    );
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn diffs_hold_what_a_guest_three_levels_down_writes() {
    assert_mentions(
        &at_l0(1, &format!("depth=3\n{}", include_str!("fleet/diffs.sh"))),
        &["the page-fault handler at pager has ended"],
    );
}
