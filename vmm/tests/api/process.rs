//! The log, signals and exit codes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;

use nestvm_vmm::Ending;

use crate::harness::Vmm;

#[test]
fn the_log_follows_its_flags_and_then_its_route() {
    let vmm = Vmm::start("--id vm-1 --level warning --start-time-us 1 --start-time-cpu-us 1");
    vmm.accepts("PUT /entropy", "{}");
    vmm.refuses("GET /a", "", "no route");
    let stdout = vmm.read("stdout");
    let (time, text) = stdout.split_once(' ').unwrap();
    assert_eq!(time.len(), "2026-01-01T00:00:00.000000000".len());
    assert_eq!(text, "[vm-1:main] GET /a: there is no route /a\n");

    fs::write(vmm.path("log"), "kept\n").unwrap();
    let settings = r#"{"log_path": "log", "show_level": true, "show_log_origin": true}"#;
    vmm.accepts("PUT /logger", settings);
    vmm.refuses("PUT /logger", r#"{"log_path": "no/log"}"#, "no/log");
    vmm.accepts("PUT /logger", r#"{"module": "other"}"#);
    vmm.refuses("GET /b", "", "no route");
    let log = vmm.read("log");
    assert!(
        log.starts_with("kept\n") && log.lines().count() == 2,
        "{log}"
    );
    assert!(log.contains(" [vm-1:main:ERROR:vmm/src/api/"), "{log}");
    assert_eq!(vmm.read("stdout"), stdout);
}

#[test]
fn the_log_has_the_lines_that_firecrackers_tests_wait_for() {
    let vmm = Vmm::start("--log-path log");
    vmm.get("/");
    let log = vmm.read("log");
    for line in ["] Running Firecracker v", "] API server started.\n"] {
        assert!(log.contains(line), "{log}");
    }
}

#[test]
fn files_and_sockets_are_for_their_owner_alone() {
    let vmm = Vmm::start("--log-path log --metrics-path metrics --end-report end");
    vmm.accepts("PUT /serial", r#"{"serial_out_path": "console"}"#);
    vmm.accepts("PUT /vsock", r#"{"guest_cid": 3, "uds_path": "vsock"}"#);
    for name in ["log", "metrics", "end", "console", "api", "vsock"] {
        let mode = vmm.path(name).metadata().unwrap().mode();
        assert_eq!(mode & 0o777, 0o600, "{name}");
    }
}

#[test]
fn metrics_are_set_up_once() {
    let vmm = Vmm::start("--metrics-path first");
    vmm.refuses("PUT /metrics", r#"{"metrics_path": "second"}"#, "only once");
    assert!(vmm.path("first").exists() && !vmm.path("second").exists());
}

#[test]
fn a_failed_restore_is_answered_and_then_fatal() {
    let mut vmm = Vmm::start("--log-path log");
    let body = r#"{"snapshot_path": "absent", "mem_file_path": "data.img"}"#;
    vmm.refuses("PUT /snapshot/load", body, "absent");
    assert_eq!(vmm.wait().code(), Some(1));
    assert!(vmm.read("stderr").contains("absent") && vmm.path("api").exists());
}

#[test]
fn signals_end_the_process_as_they_end_firecracker() {
    for (signal, code) in [
        (libc::SIGSYS, Some(148)),
        (libc::SIGBUS, Some(149)),
        (libc::SIGSEGV, Some(150)),
        (libc::SIGXFSZ, Some(151)),
        (libc::SIGXCPU, Some(154)),
        (libc::SIGILL, Some(157)),
        (libc::SIGTERM, None),
    ] {
        let mut vmm = Vmm::start("--end-report end");
        for signal in [libc::SIGPIPE, signal] {
            vmm.get("/");
            // SAFETY: the process is our child, and has not been waited for.
            unsafe { libc::kill(vmm.child.id().cast_signed(), signal) };
        }
        let status = vmm.wait();
        assert_eq!(status.code(), code);
        assert_eq!(status.signal(), code.is_none().then_some(signal));
        let ending = serde_json::from_str(&vmm.read("end")).unwrap();
        assert!(matches!(ending, Ending::Failed { cause } if cause.contains("ended by SIG")));
    }
}

#[test]
fn a_log_that_cannot_be_written_is_reported_once() {
    let vmm = Vmm::start("--log-path /dev/full");
    for _ in 0..2 {
        vmm.accepts("PUT /entropy", "{}");
    }
    let warnings = vmm.read("stderr");
    assert!(
        warnings.contains("the log is losing lines: No space left"),
        "{warnings}"
    );
    assert_eq!(warnings.lines().count(), 1);
}
