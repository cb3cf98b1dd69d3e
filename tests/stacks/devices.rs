//! Every virtio device, as a Linux guest uses it before and after a snapshot.

use std::fs;
use std::path::Path;

use crate::harness::{Invocation, arm64_build, assert_mentions, emulated, image, noise};
use crate::pages::debians_16k_kernel;

/// The files in which the guest sends the data back.
const RETURNED: [&str; 2] = ["by_vsock", "by_network"];

/// What `devices/host.sh` prints.
struct Facts(String);

impl Facts {
    /// Also checks the data that has been to the guest and back.
    fn gather(host_kernel: &Path, vmm_flags: &str) -> Self {
        let (scratch, data) = (tempfile::tempdir().unwrap(), noise(16 << 20));
        fs::write(scratch.path().join("data"), &data).unwrap();
        let here = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/stacks/devices");
        // The script's servers outlive it, and would hold a pipe open.
        let script = format!(
            "trap 'cat facts; cat log >&2' EXIT
             sh host.sh {vmm_flags} >facts 2>log"
        );
        let printed = emulated("run --depth 0 --memory 1G")
            .arg("--kernel")
            .arg(host_kernel)
            .copy(arm64_build("nestvm-test-client"), "/bin/client")
            .copy(image("kernel"), "Image")
            .copy(image("initramfs"), "initramfs")
            .current_dir(&scratch)
            .copy("data", "data")
            .args(RETURNED.map(|name| format!("--copy-out={name}:{name}")))
            .copy(here.join("guest.sh"), "/guest.sh")
            .copy(here.join("vm.json"), "vm.json")
            .copy(here.join("host.sh"), "host.sh")
            .script(&script)
            .text();
        println!("{printed}");
        for name in RETURNED {
            let returned = fs::read(scratch.path().join(name)).unwrap();
            assert!(returned == data, "the data came back changed {name}");
        }
        Self(printed)
    }

    fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        let lines = self.0.lines().filter_map(|line| line.split_once(' '));
        lines.filter_map(move |(key, value)| (key == name).then_some(value.trim()))
    }

    fn text(&self, name: &str) -> &str {
        self.all(name).next().unwrap_or_else(|| panic!("no {name}"))
    }

    fn number(&self, name: &str) -> u64 {
        self.text(name).parse().unwrap()
    }

    fn assert_drives_work(&self) {
        assert_mentions(self.text("command_line"), &["root=/dev/vda rw"]);
        assert_eq!(self.text("vda"), "root 0 write back");
        assert_eq!(self.text("vdb"), "fixed 1 write through");
        assert_eq!(self.text("root_holds"), "written");
        assert!(self.number("flushes") > 0);
        assert_eq!(self.text("new_root_holds"), "replaced");
    }

    fn assert_network_works(&self) {
        assert_eq!(self.text("link"), "06:00:0a:00:01:02 1400");
        assert_eq!(Vec::from_iter(self.all("vhost")), ["intact"; 2]);
        assert_eq!(self.number("restored_download"), 1 << 20);
        for name in [
            "frame_to_guest",
            "frame_from_guest",
            "restored_frame_to_guest",
        ] {
            assert!(self.number(name) > 1514, "{name} shows no offload");
        }
    }

    /// The script itself fails unless memory is freed, and the balloon reaches its targets.
    fn assert_balloon_works(&self) {
        assert_eq!(self.text("out_of_memory"), "survived");
        assert!((1..80).contains(&self.number("left_in_balloon")));
        assert_eq!(self.text("restored_balloon"), self.text("left_in_balloon"));
    }

    /// Each bucket holds one second's tokens. A busy machine can make an idle guest's clock leap,
    /// which only lowers a rate: so no round may be too fast, and one must be fast enough.
    fn assert_rate(&self, load: &str, per_second: f64) {
        let share = |round: &str| {
            let (tokens, centiseconds) = round.split_once(' ').unwrap();
            let refilled = tokens.parse::<f64>().unwrap() - per_second;
            refilled / per_second / (centiseconds.parse::<f64>().unwrap() / 100.0)
        };
        let shares: Vec<_> = self.all(load).map(share).collect();
        let fastest = shares.iter().copied().fold(0.0, f64::max);
        assert_eq!(shares.len(), 3, "{load}");
        assert!((0.9..=1.1).contains(&fastest), "{load}: {shares:?}");
    }
}

fn assert_devices_work(host_kernel: &Path, vmm_flags: &str, bus: &str) {
    let facts = Facts::gather(host_kernel, vmm_flags);
    assert_mentions(facts.text("transport"), &[bus]);
    // Balloon, drives, interfaces, vsock, entropy.
    assert_eq!(
        facts.text("kinds"),
        "0x0005 0x0002 0x0002 0x0002 0x0001 0x0001 0x0001 0x0013 0x0004"
    );
    assert!(facts.number("random") > 4096, "entropy can be compressed");
    facts.assert_drives_work();
    facts.assert_network_works();
    facts.assert_balloon_works();
    for load in ["drive_bytes", "receive", "transmit"] {
        facts.assert_rate(load, 262_144.0);
    }
    facts.assert_rate("drive_requests", 100.0);
    facts.assert_rate("entropy", 8192.0);
}

#[test]
fn every_device_works_on_mmio() {
    assert_devices_work(&image("kernel"), "", "virtio_mmio");
}

#[test]
fn every_device_works_on_pci() {
    assert_devices_work(&image("kernel"), "--enable-pci", "pci0000:00");
}

#[test]
fn every_device_works_on_a_host_with_larger_pages_than_its_guest() {
    assert_devices_work(&debians_16k_kernel(), "--enable-pci", "pci0000:00");
}

#[test]
fn vhost_fails_a_malformed_ring_leaves_one_that_is_off_and_follows_loans() {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/stacks");
    let script = [
        include_str!("snapshot/host.sh"),
        include_str!("fleet/host.sh"),
        include_str!("devices/vhost.sh"),
    ];
    let printed = emulated("run --depth 0 --memory 1G")
        .copy(arm64_build("nestvm-test-client"), "/bin/client")
        .copy(image("kernel"), "Image")
        .copy(image("initramfs"), "initramfs")
        .copy(tests.join("snapshot/guest.sh"), "guest.sh")
        .copy(tests.join("fleet/shell.sh"), "shell.sh")
        .copy(tests.join("devices/driver.sh"), "driver.sh")
        .script(&script.concat())
        .text();
    // The status is f while the device runs, and 4f when it needs a reset.
    let expected = [
        "a writable frame: 4f 0",
        "a frame after a reset: f 1",
        "a frame under a loan: f 1",
        // No dirty log can reach it.
        "under a loan at a high address: 4f 0",
        "under the next loan: f 1",
        "a packet: f 1",
        "a packet on a ring that is off: f 0",
        "a writable packet: 4f 0",
        "lines of metrics that count frames: 0",
        "warnings: 3",
    ];
    assert_eq!(Vec::from_iter(printed.lines()), expected);
}
