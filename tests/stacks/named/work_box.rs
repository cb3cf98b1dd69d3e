//! A stack as a machine to work in: users, containers' settings, and saved systems.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use crate::harness::{Invocation, assert_mentions, shell};
use crate::images::samples;
use crate::named::Desk;

/// Makes `app.tar` from the sample directory, as `docker save` would.
const CONTAINER: &str = r#"
    mkdir -p app directory/home/app
    echo app:x:1234:100::/home/app:/bin/sh >directory/etc/passwd
    printf 'users:x:100:\nkvm:x:36:app\n' >directory/etc/group
    echo 'echo $(busybox id -u) $(busybox id -G) $HOME $PWD "$@" >/dev/stdout' >directory/start
    chmod -R a+rX directory
    tar -C directory -cf app/layer.tar .
    cat >app/config.json <<END
{"architecture": "arm64", "os": "linux",
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <app/layer.tar | cut -c-64)"]},
 "config": {"Entrypoint": ["sh", "/start"], "Cmd": ["its", "own"], "User": "app", "WorkingDir": "/in/no/layer"}}
END
    echo '[{"Config": "config.json", "Layers": ["layer.tar"]}]' >app/manifest.json
    tar -C app -cf app.tar manifest.json config.json layer.tar"#;

#[test]
fn a_saved_stack_starts_as_it_was_and_a_container_runs_as_its_image_says() {
    let desk = Desk(samples());
    let here = desk.0.path();
    shell(here, CONTAINER).expect_status(0);
    let run = |words: &str| desk.nestvm(&format!("run --host emulator --timeout 1200 {words}"));

    // An option with which the stack has never come up does not stay.
    let error = desk
        .nestvm("up dev --host emulator --depth 0 --image app.tar --init")
        .error(125);
    assert_mentions(&error, &["--init"]);
    let messages = desk.up("--depth 2 --el2 --image app.tar --env TOKEN=given-secret");
    assert_mentions(&messages, &["drops these options: --init"]);
    let as_in_docker = ": <>/dev/kvm; ulimit -n 65536
        cat /proc/sys/net/ipv4/ip_unprivileged_port_start";
    let mut ordinary = desk.nestvm("exec dev -u 7");
    assert_eq!(ordinary.script(as_in_docker).text(), "0\n");
    let who = |user: &str| desk.nestvm(&format!("exec dev {user} -- sh /start"));
    assert_eq!(who("").text(), "0 0 /root /in/no/layer\n");
    assert_eq!(who("-u 1234:kvm -w /").text(), "1234 36 /home/app /\n");
    assert_eq!(who("-u 7 -e HOME=/h").text(), "7 0 /h /in/no/layer\n");
    assert_mentions(&who("--user absent").error(126), &["no user absent"]);

    desk.exec(
        "echo deleted-secret >/key; busybox sync; busybox rm /key /etc/removed
         echo layer >/var/lib/docker/image; echo 'echo saved \"$@\"' >>/start",
    );
    desk.nestvm("commit dev running.tar").expect_status(0);
    desk.exec("echo 'echo later $(cat /var/lib/docker/image); ls /etc/rem* || true' >/start; busybox sync");
    let saved = here.join("running.tar");
    assert_eq!(saved.metadata().unwrap().permissions().mode() & 0o077, 0);
    assert!(!String::from_utf8_lossy(&fs::read(saved).unwrap()).contains("-secret"));
    assert_eq!(
        run("--depth 0 --as-container --image running.tar").text(),
        "1234 100 36 /home/app /in/no/layer its own\nsaved its own\n"
    );

    let check = "measure --host emulator --depth 1 --image running.tar -- sh -c";
    desk.nestvm(check)
        .arg("test -e /var/lib/docker/image")
        .expect_status(0);

    // The last change is now only in the disk's journal.
    desk.kill_keeper();
    let mut commit = desk.nestvm("commit dev crashed.tar").spawn().unwrap();
    while commit.try_wait().unwrap().is_none() {
        assert_eq!(desk.row()["state"], "crashed");
        thread::sleep(Duration::from_millis(100));
    }
    assert!(commit.wait().unwrap().success());
    desk.nestvm("down --remove dev").expect_status(0);
    shell(here, "gzip -1 crashed.tar").expect_status(0);
    desk.up("--depth 0 --image crashed.tar.gz --user future");
    desk.nestvm("cp app/manifest.json dev:/").expect_status(0);
    assert_eq!(who("-u 0").text(), "later layer\n");
    assert_eq!(
        run("--depth 0 --as-container --image app.tar --user 0 -- other").text(),
        "0 0 / /in/no/layer other\n"
    );
    let error = run("--as-container --image system.raw").error(125);
    assert_mentions(&error, &["no entry point"]);
}

#[test]
fn a_restart_does_not_copy_over_what_the_guest_has_changed_on_its_root_disk() {
    let desk = Desk(samples());
    desk.up("--depth 0 --rootfs system.raw,raw --copy directory/etc/word:/etc/copied");
    desk.exec("echo edited >/etc/copied; busybox sync");
    desk.kill_keeper();
    desk.up("--rootfs ./system.raw");
    assert_eq!(desk.exec("cat /etc/copied"), "edited\n");
}

#[test]
fn a_long_boot_shows_its_progress_and_can_be_watched() {
    let desk = Desk(samples());
    let system = "mkdir folder directory/sbin; cd directory
        printf '#!/bin/sh\\nmkdir -p /run/systemd/private\\nexec sleep 9999\\n' >sbin/init
        printf '#!/bin/sh\\necho a slow job >/dev/console\\n' >bin/systemctl
        echo 'until test -e /folder/go; do sleep 0.5; done' >>bin/systemctl
        chmod +x sbin/init bin/systemctl";
    shell(desk.0.path(), system).expect_status(0);
    let words =
        "up dev --host emulator --timeout 1200 --image directory --init --share folder:/folder";
    let mut up = desk.nestvm(words).stderr(Stdio::piped()).spawn().unwrap();
    let mut messages = BufReader::new(up.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    assert!(messages.any(|line| line.contains("still starting") && line.ends_with("a slow job")));

    let rates = desk.nestvm("top dev --json -n 1 --interval 0.1").json();
    assert_eq!(rates["levels"].as_array().unwrap().len(), 1);
    assert_mentions(&desk.nestvm("exec dev").error(125), &["still starting"]);
    fs::write(desk.0.path().join("folder/go"), "").unwrap();
    assert!(up.wait().unwrap().success());
}
