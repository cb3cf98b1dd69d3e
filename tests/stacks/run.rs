//! `nestvm run`

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use crate::harness::{Invocation, assert_mentions, emulated, noise};

#[test]
fn depth_3_returns_binary_input_and_the_exit_status() {
    let input = noise(200_000);
    let output = emulated("run --depth 3")
        .script("cat; exit 7")
        .input(&input)
        .expect_status(7);
    assert!(output.stdout == input);
    let progress = String::from_utf8(output.stderr).unwrap();
    assert_mentions(
        &progress,
        &[
            "host: emulator",
            "L0 is up",
            "L1 is up",
            "L2 is up",
            "L3 is up",
        ],
    );
}

#[test]
fn streams_stay_apart_and_exceed_every_buffer() {
    let input = noise(6 << 20);
    let output = emulated("run --depth 1 --quiet")
        .script(r"cat; printf 'a\r\n\377' >&2; kill -TERM $$")
        .input(&input)
        .expect_status(128 + 15);
    assert!(output.stdout == input);
    assert_eq!(output.stderr, b"a\r\n\xff");
}

#[test]
fn arguments_arrive_as_they_are_and_unread_input_is_no_obstacle() {
    let words = ["two words", "", "$HOME", "é\n*"];
    let printed = emulated("run --depth 0")
        .args(["--", "printf", "[%s]"])
        .args(words)
        .stdin(File::open("/dev/zero").unwrap())
        .text();
    assert_eq!(printed, "[two words][][$HOME][é\n*]");
}

#[test]
fn a_missing_command_exits_as_in_a_shell() {
    let error = emulated("run --depth 0").args(["--", "nothing"]).error(127);
    assert_mentions(&error, &["cannot run nothing"]);
}

#[test]
fn files_go_in_and_come_out_even_if_one_is_missing() {
    let here = tempfile::tempdir().unwrap();
    let at = |path: &str| here.path().join(path);
    fs::create_dir_all(at("my tree/é")).unwrap();
    fs::write(at("my tree/é/data"), noise(1 << 20)).unwrap();
    fs::write(at("12:30.txt"), "noon").unwrap();

    let error =
        emulated("run --depth 2 --copy-out /absent:a --copy-out result:out/ --copy-out /b/c:d")
            .current_dir(&here)
            .copy("my tree", "/tmp")
            .copy("12:30.txt", "/b/c")
            .script("mv '/tmp/my tree' result; exit 3")
            .error(125);
    assert_mentions(&error, &["exited 3", "/absent: No such file"]);
    assert!(fs::read(at("out/result/é/data")).unwrap() == noise(1 << 20));
    assert_eq!(fs::read_to_string(at("d")).unwrap(), "noon");
    assert_eq!(fs::read_dir(&here).unwrap().count(), 4);
}

#[test]
fn a_shell_gets_the_terminal_and_gives_it_back() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut keyboard = File::from(openpt(flags).unwrap());
    unlockpt(&keyboard).unwrap();
    let terminal = ioctl_tiocgptpeer(&keyboard, flags).unwrap();
    let size = Winsize {
        ws_row: 31,
        ws_col: 97,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    tcsetwinsize(&terminal, size).unwrap();
    let modes = || tcgetattr(&terminal).unwrap().local_modes;
    let original = modes();

    let mut nestvm = emulated("run --depth 1 --quiet")
        .stdin(terminal.try_clone().unwrap())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut screen = BufReader::new(nestvm.stdout.take().unwrap());
    screen.skip_until(b'#').unwrap();
    assert_ne!(modes(), original);
    keyboard
        .write_all(b"sleep 9999 & stty size; exit 5\r")
        .unwrap();
    let mut shown = String::new();
    screen.read_to_string(&mut shown).unwrap();

    assert_mentions(&shown, &["31 97"]);
    assert_eq!(nestvm.wait().unwrap().code(), Some(5));
    assert_eq!(modes(), original);
}
