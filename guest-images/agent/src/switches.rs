//! The kernel series' switches. They belong to one VM and vanish with it, so no host is ever left
//! changed.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use nestvm_protocol::Switches;

const KVM_DEBUGFS: &str = "/sys/kernel/debug/kvm";
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

#[derive(Default)]
pub struct Switchboard {
    files: Vec<(String, PathBuf)>,
}

impl Switchboard {
    /// The switches of the VM in process `pid`. The error says why there are none, and the cure.
    pub fn of_vm(pid: u32) -> Result<Self> {
        let vms = match fs::read_dir(KVM_DEBUGFS) {
            Ok(vms) => vms,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!("it may not open {KVM_DEBUGFS}; run nestvm as root")
            }
            Err(error) => bail!("it cannot read {KVM_DEBUGFS} ({error}); mount debugfs"),
        };
        // KVM names each directory by the process's number in the initial namespace.
        let namespace = fs::metadata("/proc/self/ns/pid").map(|file| file.ino());
        ensure!(
            namespace.unwrap_or(INITIAL_PID_NAMESPACE) == INITIAL_PID_NAMESPACE,
            "a container cannot tell its VM from others; share the host's PID namespace"
        );
        let prefix = format!("{pid}-");
        let options = vms
            .flatten()
            .find(|vm| vm.file_name().to_string_lossy().starts_with(&prefix))
            .and_then(|vm| fs::read_dir(vm.path().join("nested_opts")).ok())
            .context("its kernel lacks the nestvm series")?;
        let files: Vec<(_, PathBuf)> = options
            .flatten()
            .map(|file| (file.file_name().to_string_lossy().into_owned(), file.path()))
            .collect();
        for (_, path) in &files {
            let opened = fs::File::options().write(true).open(path);
            opened.context("it may not write to debugfs; turn kernel lockdown off")?;
        }
        Ok(Self { files })
    }

    pub fn names(&self) -> Switches {
        self.files.iter().map(|(name, _)| name.clone()).collect()
    }

    /// Turns the switches in `on` on, and all others off.
    pub fn set(&self, on: &Switches) -> Result<()> {
        self.files.iter().try_for_each(|(name, path)| {
            fs::write(path, if on.contains(name) { "Y" } else { "N" })
                .with_context(|| format!("cannot set {}", path.display()))
        })
    }
}
