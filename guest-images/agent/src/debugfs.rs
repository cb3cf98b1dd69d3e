//! Where KVM shows a VM to processes other than its VMM.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

const KVM_DEBUGFS: &str = "/sys/kernel/debug/kvm";
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

/// KVM's directory for the VM in process `pid`. The error says why there is none, and the cure.
pub fn vm_directory(pid: u32) -> Result<PathBuf> {
    let vms = match fs::read_dir(KVM_DEBUGFS) {
        Ok(vms) => vms,
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            bail!("it may not open {KVM_DEBUGFS}; run nestvm as root")
        }
        Err(error) => bail!("it cannot read {KVM_DEBUGFS} ({error}); mount debugfs"),
    };
    // KVM names each directory by the number of the creating thread, in the initial namespace.
    let namespace = fs::metadata("/proc/self/ns/pid").map(|file| file.ino());
    ensure!(
        namespace.unwrap_or(INITIAL_PID_NAMESPACE) == INITIAL_PID_NAMESPACE,
        "a container cannot tell its VM from others; share the host's PID namespace"
    );
    let is_ours = |vm: &fs::DirEntry| {
        let name = vm.file_name().to_string_lossy().into_owned();
        name.split_once('-')
            .is_some_and(|(thread, _)| Path::new(&format!("/proc/{pid}/task/{thread}")).exists())
    };
    let vm = vms.flatten().find(is_ours);
    Ok(vm.context("its debugfs does not show the VM")?.path())
}
