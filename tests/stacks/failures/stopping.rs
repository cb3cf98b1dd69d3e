//! Work that nestvm ends early gets to clean up, and its writes are kept.

use std::fs;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{ending, take_log};
use crate::harness::{
    Invocation, assert_mentions, blank_disk, emulated, eventually, first_line, pseudo_terminal,
};

/// An open descriptor keeps the data in the guest's cache.
const UNFLUSHED: &str = "exec 3</dev/vda; echo kept >/dev/vda";

fn with_disk(words: &str) -> (TempDir, Command) {
    let here = tempfile::tempdir().unwrap();
    blank_disk(here.path().join("disk"), 1 << 20);
    let mut command = emulated(&format!("{words} --disk disk"));
    command
        .current_dir(&here)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    (here, command)
}

fn holds(here: &TempDir, text: &str) -> bool {
    let disk = fs::read(here.path().join("disk")).unwrap();
    String::from_utf8_lossy(&disk).contains(text)
}

fn signal(nestvm: &Child, signal: Signal) {
    kill_process(Pid::from_child(nestvm), signal).unwrap();
}

#[test]
fn a_signal_reaches_a_command_that_reads_none_of_its_endless_input() {
    let (here, mut command) = with_disk("run --depth 1 --copy-out report:.");
    let script = format!(
        "trap 'echo cleaned >report; exit' TERM; {UNFLUSHED}; sleep 2; echo; sleep 9999 & wait"
    );
    let input = fs::File::open("/dev/zero").unwrap();
    let mut nestvm = command.script(&script).stdin(input).spawn().unwrap();
    first_line(&mut nestvm);
    signal(&nestvm, Signal::TERM);
    take_log(&ending(nestvm, 143));
    assert!(holds(&here, "kept\n"));
    assert_eq!(fs::read(here.path().join("report")).unwrap(), b"cleaned\n");
}

#[test]
fn a_command_that_stays_is_killed_and_flushed_even_if_its_output_is_stuck_or_closed() {
    for is_closed in [false, true] {
        let (here, mut command) = with_disk("run --depth 0 --quiet");
        let script = format!("trap '' INT TERM; {UNFLUSHED}; setsid sleep 9999 & yes");
        let mut nestvm = command.script(&script).spawn().unwrap();
        first_line(&mut nestvm);
        let unread = nestvm.stdout.take().filter(|_| !is_closed);
        if unread.is_some() {
            signal(&nestvm, Signal::INT);
            take_log(&ending(nestvm, 130));
        } else {
            assert_eq!(ending(nestvm, 141), "");
        }
        assert!(holds(&here, "kept\n"));
    }
}

#[test]
fn a_command_on_a_terminal_gets_its_time_too() {
    let (here, mut command) = with_disk("run --depth 0 --tty");
    let (_keyboard, terminal) = pseudo_terminal();
    let script = "trap 'sleep 0.3; echo kept >/dev/vda; exit' TERM; echo; sleep 9999 & wait";
    let mut nestvm = command.script(script).stdin(terminal).spawn().unwrap();
    first_line(&mut nestvm);
    signal(&nestvm, Signal::TERM);
    take_log(&ending(nestvm, 143));
    assert!(holds(&here, "kept\n"));
}

#[test]
fn a_second_signal_ends_it_at_once_and_says_what_that_costs() {
    let (here, mut command) = with_disk("run --depth 0");
    let script = format!("trap 'echo; sleep 9999' TERM; {UNFLUSHED}; echo; sleep 9999 & wait");
    let mut nestvm = command.script(&script).spawn().unwrap();
    for _ in 0..2 {
        first_line(&mut nestvm);
        signal(&nestvm, Signal::TERM);
    }
    let error = ending(nestvm, 143);
    assert_mentions(&error, &["before it had flushed"]);
    take_log(&error);
    assert!(!holds(&here, "kept\n"));
}

#[test]
fn an_interrupted_measurement_keeps_what_its_command_wrote() {
    for words in ["measure --depth 1", "profile --depth 1"] {
        let (here, mut command) = with_disk(words);
        // The command's own shell dies at once, and leaves the other in its handler.
        let script = "(trap 'sleep 0.3; echo kept >/dev/vda; sleep 1' TERM; exec 3</dev/vda
                       echo begun | dd of=/dev/vda seek=64 conv=fsync; sleep 9999 & wait); true";
        let nestvm = command.script(script).spawn().unwrap();
        eventually(|| holds(&here, "begun"));
        signal(&nestvm, Signal::TERM);
        ending(nestvm, 143);
        assert!(holds(&here, "kept\n"), "{words}");
    }
}
