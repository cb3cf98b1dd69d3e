//! `--io direct`: the host's VMM serves the deepest guest's disks and network.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::thread;

use serde_json::Value;

use crate::harness::{Invocation, arm64_build, assert_mentions, blank_disk, emulated, noise};
use crate::measure::rate;

const FELL_BACK: &str = "I/O is relayed from";

fn traps(run: &Value, level: usize) -> f64 {
    rate(run, level, "/traps_per_op")
}

#[test]
fn l3_has_the_hosts_disks_and_network_and_cannot_end_a_level_above() {
    let here = tempfile::tempdir().unwrap();
    let data = noise(1 << 20);
    fs::write(here.path().join("source"), &data).unwrap();
    blank_disk(here.path().join("copy"), 1 << 20);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    let server = thread::spawn(move || {
        let (mut client, mut received) = (listener.accept().unwrap().0, vec![0; 1 << 20]);
        client.read_exact(&mut received).unwrap();
        client.write_all(b"received\n").unwrap();
        received
    });

    let words = "run --depth 3 --io direct --disk source,ro --disk copy";
    let output = emulated(&format!("{words} --host-port {port}"))
        .copy(arm64_build("nestvm-test-client"), "/bin/client")
        .current_dir(&here)
        .script(&format!(
            "client access-bar /sys/block/vda/device/../resource0
             cat /sys/block/vda/ro; cat /dev/vda >/dev/vdb; nc 10.0.2.2 {port} </dev/vda"
        ))
        .expect_status(0);
    assert_eq!(output.stdout, b"1\nreceived\n");
    let messages = String::from_utf8(output.stderr).unwrap();
    assert!(!messages.contains(FELL_BACK), "{messages}");
    assert!(fs::read(here.path().join("copy")).unwrap() == data);
    assert!(server.join().unwrap() == data);
}

#[test]
fn no_middle_level_runs_for_a_request_even_if_the_guest_sleeps() {
    let results = emulated(
        "measure --json --cpu neoverse-n2 --depth 3 --reach host --io direct --disk-delay 100us \
         --workload blk-read,net-rr --ops 300 --repeat 1",
    )
    .json();
    let runs = results["runs"].as_array().unwrap();
    assert_eq!(runs.len(), 2);
    for run in runs {
        assert!(run["reach"] == "host" && run["io"] == "direct", "{run}");
        assert!(traps(run, 0) < 8.0, "{run}");
        assert!(traps(run, 1) < 1.0 && traps(run, 2) < 0.5, "{run}");
        assert!(rate(run, 0, "/events/direct_lpi_taken") > 0.9, "{run}");
    }
    assert!(rate(&runs[0], 0, "/events/wfi_held") > 0.9, "{results}");
}

#[test]
fn each_switch_can_be_off_and_relaying_reaches_the_host_too() {
    let results = emulated(
        "measure --json --depth 2 --reach host --io relay,direct --disk-delay 100us \
         --workload blk-read --ops 200 --variant tuned,tuned-wfi_hold,tuned-direct_lpi",
    )
    .json();
    let runs = results["runs"].as_array().unwrap();
    let run = |io: &str, variant: &str| {
        let is_it = |run: &&Value| run["io"] == io && run["variant"] == variant;
        runs.iter().find(is_it).unwrap()
    };
    let (relayed, direct) = (run("relay", "tuned"), run("direct", "tuned"));
    // A cache in L1 would answer without the host's delay.
    assert!(relayed["ns_per_op"].as_f64().unwrap() > 100e3, "{relayed}");
    assert!(traps(direct, 0) < traps(relayed, 0) / 5.0, "{results}");
    for variant in ["tuned-wfi_hold", "tuned-direct_lpi"] {
        let slower = run("direct", variant);
        assert!(traps(slower, 0) > traps(direct, 0) + 3.0, "{results}");
        assert!(traps(slower, 0) < traps(relayed, 0), "{results}");
        assert_eq!(rate(slower, 0, "/events/wfi_held"), 0.0, "{slower}");
    }
    // The VM's lock is for the entries that may offer an interrupt.
    let locks = |variant| rate(run("direct", variant), 0, "/events/direct_lpi_locked");
    assert!(locks("tuned") > 0.9, "{results}");
    assert!(locks("tuned-direct_lpi") < 0.05, "{results}");
}

fn assert_relays(levels: &str, cause: &str) {
    let here = tempfile::tempdir().unwrap();
    let stack = format!("depth = 2\nio = 'direct'\n{levels}");
    fs::write(here.path().join("stack.toml"), stack).unwrap();
    let output =
        emulated("measure --json --stack stack.toml --reach host --workload blk-write --ops 20")
            .current_dir(&here)
            .expect_status(0);
    let messages = String::from_utf8(output.stderr).unwrap();
    assert_mentions(&messages, &[&format!("{FELL_BACK} L1 down"), cause]);
    assert_eq!(messages.matches(FELL_BACK).count(), 1, "{messages}");
    let run = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["runs"][0];
    assert!(run["io"] == "relay" && run["fell_back_at"] == 1, "{run}");
}

#[test]
fn a_level_that_cannot_lend_relays_and_the_result_says_so() {
    assert_relays("[level.2]\ntransport = 'mmio'", "not on PCI");
}

#[test]
fn so_does_one_on_6_18() {
    assert_relays("[level.1]\nkernel = '6.18'", "use --kernel 7.3");
}
