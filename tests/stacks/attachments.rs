//! The user's disks, through every level.

use std::fs;

use crate::harness::{Invocation, assert_mentions, blank_disk, emulated, noise};

#[test]
fn a_root_disk_boots_and_unflushed_writes_arrive() {
    let here = tempfile::tempdir().unwrap();
    let at = |name: &str| here.path().join(name);
    let data = noise(2 << 20);
    blank_disk(at("my root.img"), 16 << 20);
    blank_disk(at("a,b.img"), 2 << 20);
    fs::write(at("source.img"), &data).unwrap();

    // Nothing here unmounts or syncs.
    emulated("run --depth 0")
        .args(["--disk", "my root.img"])
        .current_dir(&here)
        .script(
            r"mke2fs /dev/vda; mount /dev/vda /mnt; cd /mnt; mkdir bin sbin
              cp /bin/busybox bin; for name in sh cat sleep; do ln -s busybox bin/$name; done
              printf '#!/bin/sh\necho init is $$ >/started\nsleep 9999\n' >sbin/init
              chmod +x sbin/init",
        )
        .expect_status(0);

    let printed = emulated("run --depth 2 --init --disk source.img,ro --disk a,b.img")
        .args(["--rootfs", "my root.img"])
        .current_dir(&here)
        .script(
            "until test -s /started; do sleep 0.1; done; cat /started /sys/block/vdb/ro
             exec 3</dev/vdc; sleep 9999 >/dev/null 2>&1 & cat /dev/vdb >/dev/vdc",
        )
        .text();
    assert_eq!(printed, "init is 1\n1\n");
    assert!(fs::read(at("a,b.img")).unwrap() == data);

    let printed = emulated("run --depth 1 --transport mmio")
        .args(["--rootfs", "my root.img,ro"])
        .current_dir(&here)
        .script("cat /started; ! echo >/started")
        .text();
    assert_eq!(printed, "init is 1\n");
}

#[test]
fn a_disk_that_cannot_serve_is_refused_by_name() {
    let here = tempfile::tempdir().unwrap();
    fs::write(here.path().join("empty"), "").unwrap();
    fs::write(here.path().join("ragged"), [1; 513]).unwrap();
    fs::write(here.path().join("blank"), [0; 4096]).unwrap();
    fs::write(here.path().join("image"), b"QFI\xfb".repeat(128)).unwrap();
    for (words, expected) in [
        ("--disk empty", "it is empty"),
        ("--disk ragged", "whole number of sectors"),
        ("--rootfs image", "qcow2"),
        ("--rootfs blank --disk ./blank", "attached twice"),
        (
            "--rootfs blank --depth 0 --logs .",
            "L0 failed: the root disk holds no file system",
        ),
    ] {
        let error = emulated(&format!("run {words}"))
            .current_dir(&here)
            .error(125);
        assert_mentions(&error, &[expected]);
    }
}

#[test]
fn a_measured_command_is_repeated_on_the_users_disk_and_its_writes_outlive_a_failure() {
    let here = tempfile::tempdir().unwrap();
    blank_disk(here.path().join("disk"), 1 << 20);
    // Each round adds an x, and the second fails. Its open file keeps the write in the cache.
    let error = emulated("measure --depth 1 --repeat 2 --disk disk")
        .current_dir(&here)
        .script(
            r#"exec 3</dev/vda; sleep 9999 & found=$(head -c 8 /dev/vda | tr -d '\0')
               printf ${found}x >/dev/vda; test -z "$found""#,
        )
        .error(125);
    assert_mentions(&error, &["exit status: 1"]);
    let disk = fs::read(here.path().join("disk")).unwrap();
    assert_eq!(&disk[..3], b"xx\0");
}
