//! What the program does before it needs KVM.

use std::fs;
use std::path::Path;
use std::process::Command;

use nestvm_vmm::Ending;
use serde_json::json;

/// The exit code and standard error.
fn run(dir: &Path, words: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nestvm-vmm"));
    let output = command
        .args(words.split_whitespace())
        .current_dir(dir)
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn bad_arguments_exit_153() {
    for (words, expected) in [
        ("--no-api", "--config-file"),
        (
            "--no-api --config-file c --start-time-us x",
            "invalid digit",
        ),
        ("--no-api --config-file c --no-api", "multiple times"),
        ("--no-api --config-file c --id a_b", "hyphens"),
        (
            "--no-api --config-file c --no-seccomp --seccomp-filter f",
            "cannot be used with",
        ),
        ("--seccomp-level=0", "use --no-seccomp"),
    ] {
        let (code, message) = run(Path::new("/"), words);
        assert!(
            code == 153 && message.contains(expected),
            "{words}: {code} {message}"
        );
    }
}

#[test]
fn a_bad_log_level_exits_152() {
    let (code, message) = run(Path::new("/"), "--no-api --config-file c --level loud");
    assert!(code == 152 && message.contains("`loud`"), "{message}");
}

#[test]
fn a_file_in_the_place_of_the_api_socket_is_fatal_and_survives() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("api"), "mine").unwrap();
    let (code, message) = run(dir.path(), "--api-sock api");
    assert!(code == 1 && message.contains("exists already"), "{message}");
    assert_eq!(fs::read(dir.path().join("api")).unwrap(), b"mine");
}

#[test]
fn versions_are_printed_as_clients_parse_them() {
    for (flag, start) in [
        ("--version", "Firecracker v1."),
        ("--snapshot-version", "v2."),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_nestvm-vmm"));
        let output = command.arg(flag).output().unwrap();
        assert!(output.status.success() && output.stdout.starts_with(start.as_bytes()));
    }
}

#[test]
fn a_bad_configuration_exits_1_with_one_line() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("cut"), r#"{"boot-source": "#).unwrap();
    fs::write(
        dir.path().join("self"),
        r#"{"boot-source": {"kernel_image_path": "self"}}"#,
    )
    .unwrap();
    for (file, expected) in [
        ("absent", "absent: No such file"),
        ("cut", "line 1"),
        ("self", "kernel self: this is"),
        ("/dev/zero", "at most 1 MiB"),
    ] {
        let (code, message) = run(
            dir.path(),
            &format!("--no-api --config-file {file} -- --ignored"),
        );
        assert!(
            code == 1 && message.contains(expected),
            "{file}: {code} {message}"
        );
        assert_eq!(message.lines().count(), 1);
    }
}

#[test]
fn the_end_report_tells_the_wrong_size_of_memory_from_other_failures() {
    let dir = tempfile::tempdir().unwrap();
    let mut kernel = [0; 4096];
    kernel[16..24].copy_from_slice(&(4_u64 << 20).to_le_bytes());
    kernel[56..60].copy_from_slice(b"ARM\x64");
    fs::write(dir.path().join("Image"), kernel).unwrap();
    fs::write(dir.path().join("initrd"), vec![1; 4 << 20]).unwrap();
    let end = |mib: u64, balloon_mib: u32, flags: &str| {
        let config = json!({
            "boot-source": {"kernel_image_path": "Image", "initrd_path": "initrd"},
            "machine-config": {"vcpu_count": 1, "mem_size_mib": mib},
            "balloon": {"amount_mib": balloon_mib, "deflate_on_oom": true},
        });
        fs::write(dir.path().join("vm"), config.to_string()).unwrap();
        let words = format!("--no-api --config-file vm --end-report end {flags}");
        let (_, message) = run(dir.path(), &words);
        let report = fs::read(dir.path().join("end")).unwrap();
        (serde_json::from_slice::<Ending>(&report).unwrap(), message)
    };

    for (mib, balloon_mib, cause) in [
        (0, 0, "vm: a VM needs more than 0 MiB of RAM"),
        (4, 0, "kernel Image: it takes 4 MiB in memory"),
        (8, 0, "initrd initrd: it and the kernel fill 11 MiB"),
        (64, 65, "vm: the balloon asks for 65 MiB of the VM's 64"),
    ] {
        let (ending, message) = end(mib, balloon_mib, "");
        assert!(
            message.contains(&format!("{cause}; raise mem_size_mib")),
            "{message}"
        );
        assert_eq!(
            ending,
            Ending::TooLittleMemory {
                cause: cause.into()
            }
        );
    }
    for mib in [1 << 42, u64::MAX] {
        let (Ending::TooMuchMemory { cause }, message) = end(mib, 0, "") else {
            panic!("{mib} MiB are not too much");
        };
        assert_eq!(
            message,
            format!("nestvm-vmm: {cause}; lower mem_size_mib\n")
        );
    }
    let (Ending::Failed { cause }, message) = end(64, 0, "--level loud") else {
        panic!("a bad level is no plain failure");
    };
    assert_eq!(message, format!("nestvm-vmm: {cause}\n"));
}

#[test]
fn the_variable_for_el2_may_be_empty_but_not_mistyped() {
    for (value, code) in [("", 0), ("1", 0), ("Off", 0), ("disabled", 153)] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_nestvm-vmm"));
        let output = command.arg("--version").env("NESTVM_ENABLE_NV2", value);
        assert_eq!(
            output.output().unwrap().status.code(),
            Some(code),
            "{value}"
        );
    }
}
