//! What the program does before it needs KVM.

use std::fs;
use std::path::Path;
use std::process::Command;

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
            "--no-api --config-file c --boot-timer",
            "--boot-timer is not supported",
        ),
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
        ("--snapshot-version", "v1."),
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
