//! Where KVM shows a VM to processes other than its VMM.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::counters::TrapCounters;
use crate::statistics::Statistics;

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

/// The files `vcpu0_KIND`, `vcpu1_KIND` and so on, which only a kernel with the series has.
pub fn vcpu_files(directory: &Path, kind: &str) -> Result<Vec<File>> {
    let paths = (0..).map(|vcpu| directory.join(format!("vcpu{vcpu}_{kind}")));
    let open = |path: PathBuf| {
        File::open(&path).with_context(|| format!("cannot open {}", path.display()))
    };
    paths.take_while(|path| path.exists()).map(open).collect()
}

/// Under any VMM. A kernel without the series shows only its count of exits.
pub fn counters(pid: u32) -> Result<TrapCounters> {
    let directory = vm_directory(pid)?;
    let mut files = vcpu_files(&directory, "stats")?;
    if !files.is_empty() {
        // An older series lacks it.
        files.extend(File::open(directory.join("vm_stats")));
        return Ok(Statistics::new(files)?.read()?);
    }
    Ok(TrapCounters {
        traps: fs::read_to_string(directory.join("exits"))?
            .trim()
            .parse()?,
        ..Default::default()
    })
}
