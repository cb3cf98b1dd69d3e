//! However a stack ends, nestvm names the level, keeps its log and leaves nothing behind.

mod endings;
mod full_disks;
mod hypervisors;
mod inputs;
mod interruptions;
mod lost_writes;
mod stopping;

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Invocation, assert_mentions, emulated, first_line, image, nestvm};
use crate::named::Desk;

/// Reserves all memory, since filling it takes many minutes at depth.
pub const PANIC: &str =
    "cd /proc/sys/vm; echo 1 >panic_on_oom; echo 9999999 >min_free_kbytes; tail /dev/zero";

/// The log that an error message names. Removes it, since it is in the cache.
pub fn take_log(error: &str) -> String {
    let path = Path::new(error.split("console log: ").nth(1).expect(error).trim());
    let log = String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
    fs::remove_dir_all(path.parent().unwrap()).unwrap();
    log
}

/// nestvm, once L1's command is running, and the emulator under it.
fn busy_stack(temporary: &Path) -> (Child, Pid) {
    let mut nestvm = emulated("run --depth 1")
        .script("echo last words >/dev/console; sleep 1; echo ready; sleep 9999")
        .env("TMPDIR", temporary)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    first_line(&mut nestvm);
    let emulator = only_child(&nestvm);
    (nestvm, emulator)
}

fn only_child(nestvm: &Child) -> Pid {
    let threads = fs::read_dir(format!("/proc/{}/task", nestvm.id())).unwrap();
    let children: String = threads
        .filter_map(|thread| fs::read_to_string(thread.unwrap().path().join("children")).ok())
        .collect();
    Pid::from_raw(children.trim().parse().unwrap()).unwrap()
}

fn ending(nestvm: Child, status: i32) -> String {
    let output = nestvm.wait_with_output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{error}");
    error
}

#[test]
fn a_panic_names_its_level() {
    for depth in [0, 3] {
        let error = emulated(&format!("run --depth {depth}"))
            .script(PANIC)
            .error(125);
        assert_mentions(
            &error,
            &[&format!("L{depth} failed: Kernel panic"), "panic_on_oom"],
        );
        assert_mentions(&take_log(&error), &["Kernel panic"]);
    }
}

#[test]
fn a_level_that_cannot_start_is_named_with_its_vmms_reason() {
    let here = tempfile::tempdir().unwrap();
    let mut kernel = fs::read(image("kernel")).unwrap();
    kernel[16..24].copy_from_slice(&(600_u64 << 20).to_le_bytes());
    fs::write(here.path().join("vast"), kernel).unwrap();
    fs::write(here.path().join("stack.toml"), "[level.1]\nkernel = 'vast'").unwrap();
    let error = emulated("run --stack stack.toml")
        .script("true")
        .current_dir(&here)
        .error(125);
    assert_mentions(
        &error,
        &[
            "L0 is up",
            "L1 failed",
            "takes 600 MiB in memory; raise --memory",
        ],
    );
    take_log(&error);
}

#[test]
fn a_hypervisor_that_runs_out_of_memory_is_named_with_the_cure() {
    // Its own files leave L0 too little for all of its guest's RAM.
    let desk = Desk(tempfile::tempdir().unwrap());
    desk.up("--memory 256M");
    let mut fill = desk.nestvm("exec dev --level 0");
    fill.script("fallocate -l 120M /tmp/a; fallocate -l 150M /dev/shm/b")
        .expect_status(0);
    let mut grow = desk.nestvm("exec dev");
    let error = grow
        .script("for file in /tmp/a /dev/shm/b; do dd if=/dev/zero of=$file bs=1M count=100; done")
        .error(125);
    assert_mentions(
        &error,
        &["L0 failed", "L0 ran out of memory with", "[level.0]"],
    );
}

#[test]
fn a_time_out_exits_124_even_if_nobody_reads_the_output() {
    image("kernel");
    let mut nestvm = nestvm("run --host emulator --depth 0 --timeout 15 -- yes")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let _unread = nestvm.stdout.take();
    let error = ending(nestvm, 124);
    assert_mentions(&error, &["timed out after 15 s while L0"]);
    take_log(&error);
}

#[test]
fn ctrl_c_ends_the_stack_and_keeps_the_log() {
    let temporary = tempfile::tempdir().unwrap();
    let (nestvm, emulator) = busy_stack(temporary.path());
    kill_process(Pid::from_child(&nestvm), Signal::INT).unwrap();
    let error = ending(nestvm, 130);
    assert_mentions(&error, &["interrupted while L1 was working"]);
    assert_mentions(&take_log(&error), &["last words"]);
    assert!(rustix::process::test_kill_process(emulator).is_err());
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
}

#[test]
fn a_hang_up_under_nohup_is_no_reason_to_stop() {
    let mut nestvm = Command::new("nohup")
        .arg(env!("CARGO_BIN_EXE_nestvm"))
        .args("run --host emulator --depth 0 --timeout 1200".split(' '))
        .script("echo ready; cat; exit 3")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    first_line(&mut nestvm);
    kill_process(Pid::from_child(&nestvm), Signal::HUP).unwrap();
    ending(nestvm, 3);
}

#[test]
fn the_death_of_the_emulator_is_reported() {
    let temporary = tempfile::tempdir().unwrap();
    let (nestvm, emulator) = busy_stack(temporary.path());
    kill_process(emulator, Signal::KILL).unwrap();
    let error = ending(nestvm, 125);
    assert_mentions(&error, &["L0 failed: the emulator ended", "SIGKILL"]);
    take_log(&error);
}
