//! An emulated arm64 machine as the host. It boots a real kernel, whose real KVM runs the stack.

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::{Command, Stdio};

use nestvm_protocol::{
    COMMON_BOOT_ARGS, Caching, El2, FIRST_SHARE_PORT, LevelConfig, NESTED_BOOT_ARG,
};

use super::monitor::{DISK_NODE, LINK_PORT};
use super::reach::{Host, Reach};
use super::startup::{EmulatedMachine, EmulatorClock, Startup};

pub const QEMU: &str = "qemu-system-aarch64";
/// The descriptors that the emulator inherits: its console's input, the way to the network's filter
/// and back, and a socket for each share.
pub const KEYBOARD_FD: RawFd = 3;
pub const FRAMES_FD: RawFd = 4;
pub const FILTERED_FRAMES_FD: RawFd = 5;
pub const FIRST_SHARE_FD: RawFd = 6;
/// The first release with FEAT_NV2.
const OLDEST_MAJOR_VERSION: u32 = 9;

/// The link to the agent is a socket on standard input, or on another machine the standard streams.
/// A machine with disks has its monitor on a socket on standard output.
pub fn command(
    startup: &Startup,
    machine: &EmulatedMachine,
    initrd: &Path,
    console: &Path,
) -> Command {
    let LevelConfig {
        vcpus,
        memory,
        boot_args,
        el2,
        sve_vl,
        ..
    } = &machine.config;
    let mode = if *el2 == El2::E2h0 {
        "kvm-arm.mode=nvhe"
    } else {
        NESTED_BOOT_ARG
    };
    let (keyboard, stub) = match machine.is_debugged {
        true => (
            format!("input-path=/dev/fd/{KEYBOARD_FD},"),
            "kgdboc=ttyAMA0 ",
        ),
        false => (String::new(), ""),
    };
    let serial = ending_in_path(format!("file,id=console,{keyboard}path="), console);
    let ports = FIRST_SHARE_PORT + startup.served.len();
    let link = match startup.reach.remote {
        None => "socket,id=link,fd=0",
        Some(_) => "stdio,id=link,signal=off",
    };

    let (board, clock) = match machine.clock {
        EmulatorClock::Counting { shift } => ("", format!("-icount shift={shift},sleep=on")),
        EmulatorClock::Repeatable => (
            ",dtb-randomness=off",
            "-icount shift=0,sleep=off -seed 1 -rtc base=2026-01-01,clock=vm".into(),
        ),
        EmulatorClock::RealTime => ("", String::new()),
    };

    let mut command = Command::new(QEMU);
    command
        .args([
            "-nodefaults",
            "-no-user-config",
            "-no-reboot",
            "-display",
            "none",
        ])
        .args([
            "-machine",
            &format!("virt,virtualization=on,gic-version=3{board}"),
        ])
        .args(["-cpu", &machine.cpu.with_vectors(*sve_vl)])
        .args(["-smp", &vcpus.to_string(), "-m", &memory.mib.to_string()])
        .args(clock.split_whitespace())
        .args(["-serial", "chardev:console", "-chardev"])
        .arg(serial)
        .args(["-chardev", link])
        // An ioeventfd would hand requests to another thread, at a time that does not repeat.
        .args([
            "-device",
            &format!("virtio-serial-pci,max_ports={ports},ioeventfd=off"),
        ])
        .args([
            "-device",
            &format!("virtserialport,id={LINK_PORT},chardev=link,nr=1"),
        ])
        .arg("-kernel")
        .arg(&machine.kernel)
        .arg("-initrd")
        .arg(initrd)
        .arg("-append")
        .arg(format!(
            "console=ttyAMA0 {COMMON_BOOT_ARGS} {mode} {stub}{boot_args} -- emulated-host"
        ));
    attach(startup, &mut command);
    command
}

/// Whether QEMU can go to sleep for good while the machine is idle.
///
/// It may time its sleep by the timer that passes the turn between processors, and then delete that
/// timer. It wakes, finds nothing due, and times no further sleep.
pub fn may_oversleep(machine: &EmulatedMachine) -> bool {
    machine.config.vcpus.0 > 1 && matches!(machine.clock, EmulatorClock::Counting { .. })
}

fn attach(startup: &Startup, command: &mut Command) {
    let attachments = &startup.plan.attachments;
    if !attachments.disks.is_empty() {
        command.args(["-chardev", "socket,id=monitor,fd=1"]);
        command.args(["-qmp", "chardev:monitor"]);
    }
    for (index, disk) in attachments.disks.iter().enumerate() {
        let is_device = disk.path.metadata().is_ok_and(|found| !found.is_file());
        let driver = if is_device { "host_device" } else { "file" };
        let read_only = if disk.read_only { "on" } else { "off" };
        let direct = if disk.caching == Caching::Nowhere {
            "cache.direct=on,"
        } else {
            ""
        };
        let option = format!(
            "{driver},node-name={DISK_NODE}{index},read-only={read_only},{direct}filename="
        );
        command
            .arg("-blockdev")
            .arg(ending_in_path(option, &disk.path));
        // By default QEMU pauses when the host's disk is full, and the stack would hang.
        command.args([
            "-device",
            &format!("virtio-blk-pci,drive={DISK_NODE}{index},werror=report"),
        ]);
    }
    for (fd, port) in (FIRST_SHARE_FD..)
        .zip(FIRST_SHARE_PORT..)
        .take(startup.served.len())
    {
        command.args(["-chardev", &format!("socket,id=share{port},fd={fd}")]);
        command.args([
            "-device",
            &format!("virtserialport,chardev=share{port},nr={port}"),
        ]);
    }
}

/// In QEMU's options, two commas stand for one.
fn ending_in_path(options: String, path: &Path) -> OsString {
    let pieces: Vec<_> = path
        .as_os_str()
        .as_bytes()
        .split(|byte| *byte == b',')
        .collect();
    OsString::from_vec([options.into_bytes(), pieces.join(&b",,"[..])].concat())
}

pub fn reach() -> Reach {
    let output = Command::new(QEMU)
        .arg("--version")
        .stdin(Stdio::null())
        .output();
    assess(
        output
            .ok()
            .map(|output| String::from_utf8_lossy(&output.stdout).into_owned()),
    )
}

pub fn assess(banner: Option<String>) -> Reach {
    let unusable = |description: &str, cause: &str| {
        let cure =
            "install QEMU 9.0 or later (Debian: qemu-system-arm, from backports on Debian 12)";
        Reach::limited(Host::Emulator, description, None, cause, cure)
    };
    let version = banner.as_deref().and_then(|banner| {
        let version = banner
            .split_whitespace()
            .skip_while(|word| *word != "version")
            .nth(1)?;
        Some((version, version.split('.').next()?.parse::<u32>().ok()?))
    });
    let Some((version, major)) = version else {
        return unusable("QEMU", &format!("no working {QEMU} is on the PATH"));
    };
    let description = format!("QEMU {version}");
    if major < OLDEST_MAJOR_VERSION {
        return unusable(
            &description,
            &format!("{description} is too old to emulate FEAT_NV2"),
        );
    }
    Reach::unlimited(Host::Emulator, &description)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_recent_qemu_is_usable() {
        let with = |version| assess(Some(format!("QEMU emulator version {version} (Debian)\n")));
        assert_eq!(with("10.0.2").max_depth, Some(3));
        assert_eq!(with("9.0.0").description, "QEMU 9.0.0");
        let old = with("7.2.19").admit(0).unwrap_err().to_string();
        assert!(
            old.contains("7.2.19 is too old") && old.contains("install QEMU 9.0"),
            "{old}"
        );
        assert!(assess(None).cause.contains("PATH"));
    }
}
