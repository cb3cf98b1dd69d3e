//! Puts the devices of the node that does the work to use.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use nestvm_protocol::{DATA_DIRECTORY, Files, Node, Purpose, Worker};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::shares::mount::mount_all;
use super::shares::writable::Writable;
use super::{data, disks, network, overlay, run_directory};
use crate::init::{self, hand_over};

/// As a kernel argument, and as a file.
const FIRST_FREE_PORT: (&str, &str) = (
    "sysctl.net.ipv4.ip_unprivileged_port_start",
    "/proc/sys/net/ipv4/ip_unprivileged_port_start",
);

/// Afterwards this process is in the node's root, and that root's init runs if it is to.
pub fn set_up(node: &Node, worker: &Worker, files: &Files) -> Result<Writable> {
    if init::owns_level() {
        network::raise_loopback()?;
        // As most distributions' udev does, which an image may lack.
        if_present(fs::set_permissions(
            "/dev/kvm",
            Permissions::from_mode(0o666),
        ))?;
    }
    let net = node.net().map(|(_, net)| net);
    net.map_or(Ok(()), network::join)?;
    let mkfs = worker.application.as_ref().and_then(|it| it.mkfs);
    let data_disk = mkfs
        .and(node.disk_for(Purpose::Blank))
        .map(|disk| &*disk.path);
    if let Some((disk, mkfs)) = data_disk.zip(mkfs) {
        // The initrd's files are out of reach from the new root.
        data::format(disk, &files[mkfs], &[])?;
    }
    let changes = node.disk_for(Purpose::RootChanges);
    match (node.disk_for(Purpose::Root), changes) {
        (Some(base), Some(changes)) => overlay::enter(base, changes, net.map(|it| it.network))?,
        (Some(root), None) => disks::enter_root(root, worker.starts_init)?,
        (None, _) => {}
    }
    if node.disk_for(Purpose::Root).is_some() {
        raise_most_open_files();
    }
    if changes.is_some() && !worker.starts_init && !init::is_boot_arg_set(FIRST_FREE_PORT.0) {
        // As in a container, whose server may be an ordinary user's.
        if_present(fs::write(FIRST_FREE_PORT.1, "0"))?;
    }
    if worker.starts_init {
        run_directory::prepare_init(changes.is_some())?;
    }
    if worker.application.is_some() {
        data::mount_at(DATA_DIRECTORY, data_disk)?;
    }
    let shares = mount_all(node)?;
    if worker.starts_init {
        hand_over::start()?;
    }
    Ok(shares)
}

/// As systemd and Docker do. Only root could raise the kernel's own limit.
fn raise_most_open_files() {
    let limit = Rlimit {
        maximum: Some(512 << 10),
        ..getrlimit(Resource::Nofile)
    };
    // This fails only if the user has lowered `fs.nr_open`.
    let _ = setrlimit(Resource::Nofile, limit);
}

fn if_present(change: io::Result<()>) -> io::Result<()> {
    match change {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
